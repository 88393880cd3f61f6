"""Asking an endpoint for text. Nothing is ever sent twice."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from urllib3.exceptions import HTTPError

from tandem.aws.cloud import Cloud, translated
from tandem.bundle.secrets import printable
from tandem.errors import TandemError, quote
from tandem.schemas.call import JSON

_CUT_SHORT = "the stream ended before its last token; SageMaker ends one after 8 minutes"


def ask(cloud: Cloud, name: str, prompt: str, parameters: Mapping[str, Any]) -> bytes:
    answer = cloud.call("sagemaker-runtime", "InvokeEndpoint", **_request(name, prompt, parameters, False))
    with translated():
        return bytes(answer["Body"].read())


def generate(cloud: Cloud, name: str, prompt: str, parameters: Mapping[str, Any]) -> str:
    record = _record(ask(cloud, name, prompt, parameters))
    if not isinstance(text := record.get("generated_text"), str):
        raise TandemError(f"the endpoint's answer has no generated_text: {quote(record)}")
    return text


def stream(cloud: Cloud, name: str, prompt: str, parameters: Mapping[str, Any]) -> Iterator[str]:
    request = _request(name, prompt, parameters, True)
    events = cloud.call("sagemaker-runtime", "InvokeEndpointWithResponseStream", **request)["Body"]
    try:
        with translated():
            yield from read_tokens(event["PayloadPart"]["Bytes"] for event in events if "PayloadPart" in event)
    except HTTPError:
        raise TandemError(_CUT_SHORT) from None


def read_tokens(parts: Iterable[bytes]) -> Iterator[str]:
    for record in read_records(parts):
        token = record.get("token")
        yield str(token.get("text", "") if isinstance(token, dict) else record.get("generated_text") or "")


def read_records(parts: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """From JSON lines or server-sent events, however they are cut. Each comes before the next part is asked for."""
    is_whole = False
    for line in _lines(parts):
        if line := line.removeprefix(b"data:").strip():
            record = _record(line)
            is_whole = record.get("generated_text") is not None
            yield record
    if not is_whole:  # botocore takes half a frame for a clean end
        raise TandemError(_CUT_SHORT)


def _lines(parts: Iterable[bytes]) -> Iterator[bytes]:
    unread = b""
    for part in parts:
        *lines, unread = (unread + part).split(b"\n")
        yield from lines
    if unread.rstrip().endswith((b"}", b"]")):  # an error, or a whole answer, has no newline
        yield unread


def _request(name: str, prompt: str, parameters: Mapping[str, Any], is_stream: bool) -> dict[str, Any]:
    body = json.dumps({"inputs": prompt, "parameters": parameters, "stream": is_stream})
    return {"EndpointName": name, "ContentType": JSON, "Body": body.encode()}


def _record(raw: bytes) -> dict[str, Any]:
    try:
        record = json.loads(raw)
    except ValueError:
        record = None
    record = record[0] if isinstance(record, list) and record else record  # as TGI answers
    if not isinstance(record, dict):
        raise TandemError(f"the endpoint's answer is not a JSON object: {quote(raw)}")
    if "error" in record:
        raise TandemError(printable(f"the endpoint failed: {record['error']}"))
    return record
