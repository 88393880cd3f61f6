"""A body for a task that takes texts and no parameters."""

from collections.abc import Mapping

from tandem.engine.request import Request
from tandem.errors import BadRequest, quote
from tandem.schemas.body import read_body
from tandem.schemas.lmi import read_prompts


def parse_texts(body: bytes, headers: Mapping[str, str]) -> list[Request]:
    """A bare text, or LMI's `inputs`."""
    value = read_body(body, headers)
    fields = value if isinstance(value, dict) else {"inputs": value}
    if fields.get("parameters"):  # ignoring them would be a wrong answer
        raise BadRequest(f"parameters: this task takes none (got {quote(fields['parameters'])})")
    return [Request(text, headers=headers) for text in read_prompts(fields.get("inputs"))]
