"""From the bytes of a body to the schema that reads it."""

import codecs
import json
import re
from collections.abc import Mapping

from tandem.errors import BadRequest, quote
from tandem.schemas import lmi, plain
from tandem.schemas.call import JSON, Call
from tandem.settings import Settings

_CHARSET = re.compile(r';\s*charset\s*=\s*"?([^";\s]+)')
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined"}  # Python's other codecs
_FORM = "application/x-www-form-urlencoded"


def parse_body(body: bytes, headers: Mapping[str, str], settings: Settings) -> Call:
    """`headers` has lower-case names. With neither a JSON nor a text type, the first character decides."""
    content_type = headers.get("content-type", "").lower()
    media_type = content_type.partition(";")[0].strip()
    text = decode_text(body, content_type)
    if not text:
        hint = f"; DJL discards a JSON body that is sent as a form, so set Content-Type: {JSON}" * (media_type == _FORM)
        raise BadRequest(f"inputs: the body is empty, and a prompt needs at least 1 token{hint}")

    is_json = media_type == JSON or media_type.endswith("+json")
    opening = "" if media_type.startswith("text/") else text.lstrip()[:1]
    if is_json or opening in ("{", '"'):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            if is_json or opening == "{":
                cause = error if isinstance(error, json.JSONDecodeError) else "it nests too deep, or has a huge number"
                raise BadRequest(f"the body is not valid JSON: {cause}") from None
        else:
            if isinstance(value, dict):
                return lmi.parse(value, headers, settings)
            if isinstance(value, str):
                return plain.parse(value, headers, settings)
            raise BadRequest(f"the body should be a JSON object with inputs, or a JSON string (got {quote(value)})")
    return plain.parse(text.replace("\r\n", "\n"), headers, settings)


def decode_text(body: bytes, content_type: str = "") -> str:
    """A byte-order mark beats a stated charset, which beats UTF-8."""
    named = _CHARSET.search(content_type)
    charset = named[1] if named else "utf-8"
    if body.startswith(codecs.BOM_UTF8):
        charset = "utf-8"
    elif body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and charset != "utf-32":
        charset = "utf-16"
    try:
        if codecs.lookup(charset).name in _NOT_CHARSETS:
            raise LookupError
        return body.decode(charset).removeprefix("\ufeff")
    except UnicodeError as error:
        raise BadRequest(f"the body is not valid {charset} text, at byte {getattr(error, 'start', 0)}") from None
    except (LookupError, ValueError):
        raise BadRequest(f"Content-Type: the charset {quote(charset)} is not known; use utf-8") from None
