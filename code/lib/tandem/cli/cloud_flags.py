"""Flags that the commands for SageMaker share."""

import click

from tandem.cli.flags import Command

with_region = click.option("--region", help="The AWS region. Else the profile's, or AWS_DEFAULT_REGION.")
with_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def as_mapping(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise click.BadParameter("it takes KEY=VALUE")  # the value, which may be a secret, is not repeated
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in pairs)}


def with_trial(command: Command) -> Command:
    """How the package is tried on this machine."""
    for option in (
        click.option("--boot/--no-boot", "boots", default=True, help="Start the package here, and send it --prompt."),
        click.option("--prompt", default="Hello world!", help="A prompt that the bundle's hooks accept."),
        click.option(
            "--env",
            "environment",
            metavar="KEY=VALUE",
            multiple=True,
            callback=as_mapping,
            help="A variable for the container. Repeatable.",
        ),
    ):
        command = option(command)
    return command


def confirm(question: str, is_agreed: bool) -> None:
    try:
        if is_agreed or click.confirm(question, err=True):
            return
    except click.Abort:  # as when there is no terminal
        click.echo(err=True)
    raise click.ClickException("nothing was changed. To go ahead without the question, add --yes")
