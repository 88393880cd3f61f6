"""Brings an endpoint to a version. Each step looks before it acts, so a run that was cut short can be repeated."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Literal, NoReturn

from tandem.aws import scaling, storage
from tandem.aws.cloud import Cloud, Refused
from tandem.aws.endpoint import BUSY, Endpoint, State
from tandem.aws.logs import Tail, streams_of
from tandem.aws.scaling import Scaling
from tandem.aws.storage import Place
from tandem.aws.target import Target
from tandem.bundle.contents import MANIFEST, File
from tandem.bundle.secrets import printable
from tandem.errors import TandemError

log = logging.getLogger(__name__)

Outcome = Literal["created", "updated", "unchanged"]
_CLOCK_ERROR_S = 300


class SmokeFailed(TandemError):
    """The container answered the first request wrongly."""


class Rollout:
    def __init__(
        self, cloud: Cloud, target: Target, contents: Mapping[str, File], concurrency: int, smoke: Callable[[], None]
    ) -> None:
        """`concurrency` is how many requests an instance runs at once."""
        self._cloud, self._target, self._contents, self._smoke = cloud, target, contents, smoke
        self._endpoint = Endpoint(cloud, target.name)
        self._version = target.version(cloud.region, contents[MANIFEST].digest)
        self._package = Place(target.bucket, self._version.prefix)
        load = target.target_concurrency or max(1, concurrency // 2)
        self._scaling = Scaling(target.instances, target.max_instances, load) if target.max_instances else None
        self._tail = Tail(cloud, target.name, time.time() - _CLOCK_ERROR_S)
        self._paused_scaling: Scaling | None = None

    def is_current(self) -> bool:
        """Whether there are no instances to start."""
        state = self._endpoint.own_state()
        return bool(state and state["EndpointStatus"] != "Failed" and self._is_ours(state))

    def run(self) -> Outcome:
        state = self._endpoint.own_state()
        was_busy = bool(state and state["EndpointStatus"] in BUSY and not self._cloud.is_dry_run)
        is_resumed = bool(state and was_busy and self._is_ours(state) and state["EndpointStatus"] != "Deleting")
        is_new = not state or state["EndpointStatus"] == "Creating"
        previous = state["EndpointConfigName"] if state and not is_new else None
        if was_busy:
            log.info("Waiting for the change that is under way.")
            state = self._endpoint.wait(self._tail)
        if not is_resumed:
            if state and state["EndpointStatus"] == "Failed":  # it can only be deleted
                log.info("Removing the failed endpoint: %s", printable(state.get("FailureReason", "")))
                self._endpoint.remove()
                state = None
            is_new, previous = not state, state["EndpointConfigName"] if state else None

        is_moving = is_resumed or previous != self._version.name
        if is_moving and not is_resumed:
            state = self._start(previous)
        if not self._cloud.is_dry_run:
            self._verify(state, previous, is_moving)
        is_adjusted = self._adjust(None if is_new else state)
        self._endpoint.prune([self._version.name], [self._target.bucket], [self._package])
        return "created" if is_new else "updated" if is_moving or is_adjusted else "unchanged"

    def _is_ours(self, state: State) -> bool:
        pending = state.get("PendingDeploymentSummary", {}).get("EndpointConfigName")
        return bool((pending or state["EndpointConfigName"]) == self._version.name)

    def _start(self, previous: str | None) -> State | None:
        cloud, target, version = self._cloud, self._target, self._version
        with contextlib.suppress(Refused):  # the running instances' lines would bury the new ones'
            self._tail = Tail(cloud, target.name, time.time() - _CLOCK_ERROR_S, streams_of(cloud, target.name))
        names = {"EndpointName": target.name, "EndpointConfigName": version.name}
        try:
            earlier = self._endpoint.package_of(previous)
            storage.upload(cloud, self._contents, self._package, target.s3_kms_key, earlier)
            if not self._endpoint.container_of(version.name):
                cloud.change("sagemaker", "CreateModel", **version.model)
            if not self._endpoint.variant_of(version.name):
                cloud.change("sagemaker", "CreateEndpointConfig", **version.config)
            if previous:
                keeps_count = self._make_way(previous)
                cloud.change("sagemaker", "UpdateEndpoint", **names, RetainAllVariantProperties=keeps_count)
            else:
                cloud.change("sagemaker", "CreateEndpoint", **names, Tags=target.all_tags)
        except Refused as error:
            self._fail(str(error), previous)
        return self._endpoint.state() if cloud.is_dry_run else self._endpoint.wait(self._tail)

    def _make_way(self, previous: str) -> bool:
        """SageMaker changes no instance type under autoscaling. Says whether to keep the number of instances."""
        current = scaling.current_scaling(self._cloud, self._target.name)
        if current and self._endpoint.variant_of(previous).get("InstanceType") != self._target.instance_type:
            scaling.set_scaling(self._cloud, self._target.name, None)
            self._paused_scaling = current
        return bool(self._scaling) if current else scaling.is_scaled(self._cloud, self._target.name)

    def _verify(self, state: State | None, previous: str | None, is_moving: bool) -> None:
        if not state or state["EndpointStatus"] != "InService" or state["EndpointConfigName"] != self._version.name:
            reason = (state or {}).get("FailureReason") or f"it is {state['EndpointStatus'] if state else 'deleted'}"
            self._fail(f"{self._target.name} did not start: {printable(reason)}", previous)
        try:
            self._smoke()
        except SmokeFailed as error:
            if not is_moving:  # it is no work of this run's to undo
                raise
            with contextlib.suppress(Refused):
                list(self._tail.news())
            self._fail(f"the first request failed: {error}", previous)

    def _adjust(self, state: State | None) -> bool:
        """What changes without new instances."""
        current = scaling.current_scaling(self._cloud, self._target.name) if state else None
        current = None if self._paused_scaling else current
        if is_changed := current != self._scaling:
            scaling.set_scaling(self._cloud, self._target.name, self._scaling)
        if state and not self._target.tags.items() <= self._endpoint.tags(state["EndpointArn"]).items():
            self._cloud.change("sagemaker", "AddTags", ResourceArn=state["EndpointArn"], Tags=self._target.all_tags)
            is_changed = True
        return is_changed

    def _fail(self, reason: str, previous: str | None) -> NoReturn:
        lines = [f"  | {line}" for line in self._tail.last_lines]
        try:
            ending = self._undo(previous)
        except TandemError as error:
            ending = f"Cleaning up failed too ({error}): see `tandem status {self._target.name}`."
        raise TandemError("\n".join([reason, *["The container's last lines:"] * bool(lines), *lines, ending]))

    def _undo(self, previous: str | None) -> str:
        endpoint, name = self._endpoint, self._target.name
        state = endpoint.own_state()
        if state and state["EndpointStatus"] not in ("InService", "Failed"):
            raise TandemError(f"the endpoint is {state['EndpointStatus']}")
        if state and state["EndpointConfigName"] not in (previous, self._version.name):
            raise TandemError("another deployment has changed the endpoint")
        if not state or not previous or state["EndpointStatus"] == "Failed":
            if state:
                endpoint.remove()
            endpoint.prune((), [self._target.bucket])
            return "Nothing is left running or stored."
        if state["EndpointConfigName"] != previous:
            log.info("Going back to %s.", previous)
            self._cloud.change("sagemaker", "UpdateEndpoint", EndpointName=name, EndpointConfigName=previous)
            if (endpoint.wait() or {}).get("EndpointConfigName") != previous:
                raise TandemError(f"it did not go back to {previous}")
        if self._paused_scaling:
            scaling.set_scaling(self._cloud, name, self._paused_scaling)
        endpoint.prune([previous], [self._target.bucket])
        return f"The earlier version, {previous}, is still serving."
