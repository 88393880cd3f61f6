"""`tandem deploy`, from a bundle to an endpoint that has answered."""

import logging
from collections.abc import Callable
from functools import partial

from tandem.aws.account import check_account
from tandem.aws.cloud import Cloud, Refused
from tandem.aws.endpoint import Endpoint
from tandem.aws.invoke import ask
from tandem.aws.prepare import prepare
from tandem.aws.rollout import Outcome, Rollout, SmokeFailed
from tandem.aws.target import Target
from tandem.bundle.folder import Bundle
from tandem.bundle.package import Draft
from tandem.bundle.weights import is_on_hub
from tandem.errors import TandemError, quote

log = logging.getLogger(__name__)


def deploy(
    bundle: Bundle,
    target: Target,
    cloud: Cloud,
    *,
    with_weights: bool,
    prompt: str,
    boots: bool,
    confirm: Callable[[], None],
) -> Outcome:
    """`confirm` is called before anything is paid for, and raises to stop."""
    draft = Draft.review(bundle)

    def check_target() -> None:
        target.check(cloud.region)
        check_account(cloud, target.role, target.bucket)
        Endpoint(cloud, target.name).own_state()

    with_weights = with_weights or target.network_isolation  # the container could not download them
    if target.subnets and not with_weights and is_on_hub(draft.settings):
        log.warning("Warning: the container must reach the Hub from the VPC. Without a NAT, add --with-weights.")
    prepared = prepare(
        draft,
        bundle.flagged,
        cloud,
        instance_type=target.instance_type,
        environment=target.environment,
        with_weights=with_weights,
        prompt=prompt if boots else None,
        before_work=check_target,
    )
    smoke = partial(send_smoke_request, cloud, target.name, prompt)
    rollout = Rollout(cloud, target, prepared.contents, prepared.concurrency, smoke)
    log.info("%s in %s: %s.", target.name, cloud.region, target.cost())
    if not cloud.is_dry_run and not rollout.is_current():
        confirm()
    return rollout.run()


def send_smoke_request(cloud: Cloud, name: str, prompt: str) -> None:
    try:
        answer = ask(cloud, name, prompt, {"max_new_tokens": 8})
    except TandemError as error:
        if isinstance(error, Refused) and error.code == "ModelError":
            raise SmokeFailed(str(error)) from None
        raise TandemError(f"{name} is in service, and billed, but could not be asked: {error}") from None
    log.info("%s was answered with %s", quote(prompt), quote(answer.decode(errors="replace")))
