"""Commands that work on a bundle's files."""

from pathlib import Path

import click

from tandem.bundle.folder import LIBRARY, create_bundle, update_library
from tandem.cli.flags import FOLDER


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--update", is_flag=True, help="Replace an existing bundle's copy of Tandem, and nothing else.")
def init(folder: Path, update: bool) -> None:
    """Make a bundle to edit in DIR."""
    if update:
        update_library(folder)
        click.echo(f"Replaced {folder / LIBRARY}.")
    else:
        create_bundle(folder)
        click.echo(
            f"Made a bundle in {folder}. Edit serving.properties and code/model.py, then run `tandem serve` there."
        )
