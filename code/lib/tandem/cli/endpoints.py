"""Commands that work with a deployed endpoint."""

import json
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from tandem.cli.cloud_flags import confirm, with_region, with_yes
from tandem.errors import BadRequest

if TYPE_CHECKING:
    from tandem.aws.endpoint import Endpoint

_FOLLOW_EVERY_S = 2


def _open(name: str, region: str | None) -> "Endpoint":
    from tandem.aws.cloud import Cloud
    from tandem.aws.endpoint import Endpoint

    return Endpoint(Cloud(region), name)


@click.command()
@click.argument("name")
@click.argument("prompt", default="-")
@click.option("--max-new-tokens", type=int, default=64)
@click.option("--temperature", type=float, help="This, --top-k or --top-p turns sampling on.")
@click.option("--top-k", type=int)
@click.option("--top-p", type=float)
@click.option("--repetition-penalty", type=float)
@click.option("--seed", type=int)
@click.option("--stop", "stop_sequences", metavar="TEXT", multiple=True, help="Stop before this. Repeatable.")
@click.option("--stream/--no-stream", default=True, help="Print tokens as they come, or what postprocess returns.")
@with_region
def invoke(name: str, prompt: str, stream: bool, region: str | None, **given: Any) -> None:
    """Have the endpoint NAME continue PROMPT. With none, or -, it is read from standard input."""
    from tandem.aws import invoke
    from tandem.engine.request import Parameters
    from tandem.schemas.body import decode_text

    parameters = {key: value for key, value in given.items() if value not in (None, ())}
    Parameters.parse(parameters)
    if prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read()).replace("\r\n", "\n")
    if not prompt:
        raise BadRequest("the prompt is empty")
    request = (_open(name, region).cloud, name, prompt, parameters)
    for text in invoke.stream(*request) if stream else [invoke.generate(*request)]:
        print(text, end="", flush=True)
    print()


@click.command()
@click.argument("name")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@with_region
def status(name: str, as_json: bool, region: str | None) -> None:
    """Show what the endpoint NAME runs, and how it is. The exit status is 1 if it has failed."""
    from tandem.bundle.secrets import printable

    summary = _open(name, region).summary()
    lines = [f"{key.replace('_', ' '):15}{value}" for key, value in summary.items() if value is not None]
    click.echo(json.dumps(summary, indent=1) if as_json else printable("\n".join(lines)))
    if summary["status"].endswith("Failed"):
        raise SystemExit(1)


@click.command()
@click.argument("name")
@click.option("--since", metavar="MINUTES", type=click.IntRange(0), default=60, help="How far back to start.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines, until Ctrl-C.")
@with_region
def logs(name: str, since: int, follow: bool, region: str | None) -> None:
    """Print the container log of the endpoint NAME, which outlives the endpoint."""
    from tandem.aws.logs import Tail

    endpoint = _open(name, region)
    tail = Tail(endpoint.cloud, name, time.time() - 60 * since)
    try:
        while True:
            for line in tail.news():
                click.echo(line)
            if not follow:
                break
            time.sleep(_FOLLOW_EVERY_S)
    except KeyboardInterrupt:
        return
    if not tail.last_lines:
        endpoint.required_state()
        click.echo(f"{name} has logged nothing in the last {since} minutes.", err=True)


@click.command()
@click.argument("name")
@click.option("--bucket", help="Look here too, for an upload that was interrupted before it had a model.")
@with_region
@with_yes
def delete(name: str, bucket: str | None, region: str | None, yes: bool) -> None:
    """Remove the endpoint NAME, with the models, configurations and packages that Tandem made for it."""
    endpoint = _open(name, region)
    endpoint.own_state()
    confirm(f"Delete {name} in {endpoint.cloud.region}, and its packages?", yes)
    removed = endpoint.delete([bucket.removeprefix("s3://").rstrip("/")] if bucket else [])
    click.echo("\n".join(f"Deleted {each}" for each in removed) or f"Tandem has nothing for {name} in this region.")
