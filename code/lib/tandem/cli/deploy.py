"""Commands that choose an instance, and put a bundle on it."""

import json
from typing import Any

import click

from tandem.aws import instances
from tandem.bundle.folder import Bundle
from tandem.cli.cloud_flags import as_mapping, confirm, with_region, with_trial, with_yes
from tandem.cli.flags import FOLDER, with_bundle

_COUNT = click.IntRange(1)
_COLUMNS = {
    "instance_type": "instance",
    "gpus": "GPUs",
    "dtype": "dtype",
    "degree": "degree",
    "full_requests": "full requests",
    "tokens_per_s": "tokens/s",
    "usd_per_hour": "USD/h",
    "obstacle": "",
}


@click.command()
@click.argument("bundle", type=FOLDER, required=False)
@click.option("--instance-type", metavar="TYPE", help="Only this one, and fail if the model does not fit it.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
@with_bundle
def plan(bundle: Bundle, instance_type: str | None, as_json: bool) -> None:
    """Table the instance types that fit the model, from its config.json alone."""
    from tandem.aws.fit import best_fit
    from tandem.aws.prepare import fit_on, open_model, shape_of
    from tandem.bundle.package import settings_of

    settings = settings_of(bundle.shipped, bundle.folder)
    shape = shape_of(open_model(settings))
    if instance_type:
        fits = list(filter(None, [fit_on(instance_type, shape, settings)]))
    else:
        dtypes = ("fp16", "fp32") if settings.dtype == "auto" and not settings.quantize else (settings.dtype,)
        choices = [settings.model_copy(update={"dtype": dtype}) for dtype in dtypes]
        fits = [best_fit(shape, choice, instance) for choice in choices for instance in instances.USUAL]
        if all(fit.obstacle for fit in fits):
            fit_on(max(instances.USUAL, key=lambda each: each.num_gpus).name, shape, settings)  # raises the nearest
    rows = [fit.row() for fit in fits]
    if as_json:
        click.echo(json.dumps(rows, indent=1))
        return
    context = settings.max_model_len or shape.num_positions
    click.echo(f"{shape.kind}: {shape.num_parameters / 1e9:.2f} billion parameters, {context} tokens of context\n")
    table = [list(_COLUMNS.values())]
    table += [[str(row[key] or ("" if key == "obstacle" else "-")) for key in _COLUMNS] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        click.echo("  ".join(map(str.ljust, cells, widths)).rstrip())
    click.echo(
        "\nAll are estimates. Full requests: how many of that context the cache holds. Tokens/s: the most that"
        "\nmemory bandwidth allows one request. USD/h: for us-east-1, where Tandem knows it."
    )


@click.command()
@click.argument("bundle", type=FOLDER, required=False)
@click.option("--name", required=True, help="The endpoint's name.")
@click.option("--role", metavar="ARN", required=True, help="The role that SageMaker runs the container as.")
@click.option("--bucket", required=True, help="An S3 bucket in the region, for the package.")
@with_region
@click.option("--instance-type", metavar="TYPE", default=instances.DEFAULT, help="`tandem plan` lists them.")
@click.option("--instances", type=_COUNT, default=1, help="How many; with autoscaling, the fewest.")
@click.option("--max-instances", type=_COUNT, help="Scale automatically, up to this many.")
@click.option("--target-concurrency", type=_COUNT, help="Requests an instance at which to scale. Else half its batch.")
@click.option(
    "--routing",
    type=click.Choice(["least-outstanding-requests", "random"], case_sensitive=False),
    default="least-outstanding-requests",
)
@click.option("--subnet", "subnets", metavar="ID", multiple=True, help="Run in a VPC. Repeatable.")
@click.option("--security-group", "security_groups", metavar="ID", multiple=True, help="Repeatable.")
@click.option("--network-isolation", is_flag=True, help="Give the container no network. Implies --with-weights.")
@click.option("--s3-kms-key", metavar="KEY", help="Encrypt the package with this key.")
@click.option("--volume-kms-key", metavar="KEY", help="Encrypt the instances' storage volumes with this key.")
@click.option("--image", metavar="URI_OR_TAG", help="Your own image, or another tag of LMI.")
@click.option("--registry-credentials", metavar="ARN", help="A Lambda function that logs in to a private registry.")
@click.option("--ami", help="An InferenceAmiVersion. Else the one for the CUDA in the image's tag.")
@click.option("--tag", "tags", metavar="KEY=VALUE", multiple=True, callback=as_mapping, help="Repeatable.")
@click.option("--with-weights", is_flag=True, help="Upload a Hub model, instead of having each instance download it.")
@with_trial
@click.option("--dry-run", is_flag=True, help="Print the calls that would change AWS, as JSON lines, and make none.")
@with_yes
@with_bundle
def deploy(
    bundle: Bundle,
    region: str | None,
    with_weights: bool,
    prompt: str,
    boots: bool,
    dry_run: bool,
    yes: bool,
    **fields: Any,
) -> None:
    """Check a bundle, and create or update a SageMaker endpoint with it.

    The flags describe the whole endpoint, so repeat them all when you update it.
    """
    from tandem.aws.cloud import Cloud
    from tandem.aws.deploy import deploy
    from tandem.aws.target import Target

    target = Target(**fields | {"bucket": fields["bucket"].removeprefix("s3://").rstrip("/")})
    try:
        outcome = deploy(
            bundle,
            target,
            Cloud(region, dry_run),
            with_weights=with_weights,
            prompt=prompt,
            boots=boots,
            confirm=lambda: confirm("Deploy?", yes),
        )
    except KeyboardInterrupt:
        click.echo(
            "\nInterrupted. SageMaker goes on with what it began, and bills for it. Run the same command to pick up,"
            f" or `tandem delete {target.name} --bucket {target.bucket}` to remove everything.",
            err=True,
        )
        raise SystemExit(130) from None
    if outcome == "unchanged":
        click.echo(f"Nothing changed: {target.name} runs this version already.", err=dry_run)
    elif dry_run:
        click.echo(f"This was a dry run: {target.name} would be {outcome}.", err=True)
    else:
        click.echo(f"{outcome.capitalize()} {target.name}. Try `tandem invoke {target.name} 'Hello'`.")
