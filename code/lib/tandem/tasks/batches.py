"""What the tasks that take whole batches have in common."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

_Input = TypeVar("_Input")
_Result = TypeVar("_Result")


class TextTask(Protocol):
    max_texts: int  # in one request
    batch_size: int  # texts computed together

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Raises `BadRequest` for a text that cannot be served."""

    def run(self, inputs: Sequence[list[int]]) -> Sequence[Any]:
        """One result a text, which does not depend on the others."""

    def render(self, result: Any) -> object:
        """The result, as a JSON value."""


def each_or_alone(
    run: Callable[[list[_Input]], Sequence[_Result]], requests: Sequence[Sequence[_Input]]
) -> list[list[_Result] | Exception]:
    """Run the requests' inputs as one batch. If that fails, run each request alone, so that only the culprit fails."""
    if not requests:
        return []
    try:
        results = iter(run([item for request in requests for item in request]))
        return [list(islice(results, len(request))) for request in requests]
    except Exception as error:
        if len(requests) == 1:
            return [error]
    return [each_or_alone(run, [request])[0] for request in requests]
