"""The errors that Tandem words for its users."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

_MOST_QUOTED = 60


class TandemError(Exception):
    """A failure whose message names the cause, so that no traceback is needed."""


class BadRequest(TandemError, ValueError):
    """The client's mistake, answered with status 400."""

    status = 400


class TooLarge(BadRequest):
    status = 413


def quote(value: object) -> str:
    """A user's value, short and on one line, for a message or a log."""
    text = repr(value[: 2 * _MOST_QUOTED] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= _MOST_QUOTED else text[:_MOST_QUOTED] + "..."


def one_line(error: BaseException) -> str:
    """Any exception as a sentence. Foreign ones keep their type, which is often all they say."""
    text = " ".join(str(error).split())
    return text if isinstance(error, TandemError) else f"{type(error).__name__}: {text}"


def explain(error: "ValidationError", spell: Callable[[str], str]) -> str:
    """pydantic's complaints, each with its field as `spell` writes it, the limit and the value received."""
    faults = []
    for fault in error.errors()[:5]:
        name, *within = fault["loc"]
        where = spell(str(name)) + "".join(f"[{part}]" for part in within if isinstance(part, int))
        if fault["type"] in ("extra_forbidden", "no_such_attribute"):
            faults.append(f"{where} is not known")
            continue
        rule = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
        faults.append(f"{where}: {rule[0].lower()}{rule[1:]} (got {quote(fault['input'])})")
    return "; ".join(faults)
