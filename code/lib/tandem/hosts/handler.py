"""What `code/model.py` calls."""

from typing import Any

from tandem.errors import TandemError
from tandem.hosts.djl import Service
from tandem.hosts.exchange import Hooks, Postprocess, Preprocess
from tandem.settings import Settings

_service: Service | None = None  # DJL gives each model its own process


def handle(inputs: Any, preprocess: Preprocess | None = None, postprocess: Postprocess | None = None) -> Any:
    """Answer one of DJL's calls. The first, which is empty, carries the settings and loads the model."""
    global _service
    if _service is None:
        if not inputs.is_empty():  # a request's properties are its client's headers, and must configure nothing
            raise TandemError("the model is not loaded: the first call must be DJL's empty warm-up")
        _service = Service(Settings.from_options(inputs.get_properties()))
        return None
    return _service.answer(inputs, Hooks(preprocess, postprocess))
