"""Flags that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tandem.bundle.folder import Bundle

FOLDER = click.Path(file_okay=False, path_type=Path)
Command = Callable[..., None]


def with_model_flags(command: Command) -> Command:
    for option in (
        click.option(
            "-o", "pairs", metavar="KEY=VALUE", multiple=True, help="A line of serving.properties. Repeatable."
        ),
        click.option("--tensor-parallel", metavar="N", help="How many ranks share the model, or 'max'."),
        click.option("--model", metavar="ID_OR_DIR", help="A Hub id or a folder, in place of the bundle's model."),
    ):
        command = option(command)
    return command


def with_bundle(command: Command) -> Command:
    """Adds the model flags, and turns them and the command's `bundle` parameter into a `Bundle`."""

    @with_model_flags
    @functools.wraps(command)
    def opened(
        bundle: Path | None, model: str | None, tensor_parallel: str | None, pairs: list[str], **rest: Any
    ) -> None:
        command(Bundle.open(bundle, model, tensor_parallel, pairs), **rest)

    return opened
