"""Autoscaling on the requests in flight, which unlike invocations a minute allows for how long each runs."""

from typing import NamedTuple

from tandem.aws.cloud import Cloud
from tandem.aws.target import VARIANT

_SERVICE = "application-autoscaling"
_POLICY = "tandem"


class Scaling(NamedTuple):
    min_instances: int
    max_instances: int
    concurrency: float  # for each instance


def current_scaling(cloud: Cloud, endpoint: str) -> Scaling | None:
    """Tandem's own. What someone set up by hand is left alone."""
    policies = cloud.each(_SERVICE, "DescribeScalingPolicies", "ScalingPolicies", **_variant(endpoint))
    for policy in policies:
        if policy["PolicyName"] == _POLICY and (target := _target(cloud, endpoint)):
            return Scaling(*target, policy["TargetTrackingScalingPolicyConfiguration"]["TargetValue"])
    return None


def is_scaled(cloud: Cloud, endpoint: str) -> bool:
    return _target(cloud, endpoint) is not None


def set_scaling(cloud: Cloud, endpoint: str, scaling: Scaling | None) -> None:
    variant = _variant(endpoint)
    if scaling is None:
        cloud.change(_SERVICE, "DeregisterScalableTarget", **variant)  # which deletes its policies
        return
    limits = {"MinCapacity": scaling.min_instances, "MaxCapacity": scaling.max_instances}
    cloud.change(_SERVICE, "RegisterScalableTarget", **variant, **limits)
    tracking = {
        "TargetValue": float(scaling.concurrency),
        "PredefinedMetricSpecification": {
            "PredefinedMetricType": "SageMakerVariantConcurrentRequestsPerModelHighResolution"
        },
        "ScaleOutCooldown": 300,  # a new instance takes minutes to load
        "ScaleInCooldown": 600,
    }
    policy = {"PolicyType": "TargetTrackingScaling", "TargetTrackingScalingPolicyConfiguration": tracking}
    cloud.change(_SERVICE, "PutScalingPolicy", PolicyName=_POLICY, **variant, **policy)


def _variant(endpoint: str) -> dict[str, str]:
    return {
        "ServiceNamespace": "sagemaker",
        "ResourceId": f"endpoint/{endpoint}/variant/{VARIANT}",
        "ScalableDimension": "sagemaker:variant:DesiredInstanceCount",
    }


def _target(cloud: Cloud, endpoint: str) -> tuple[int, int] | None:
    ids = [_variant(endpoint)["ResourceId"]]
    found = cloud.each(
        _SERVICE, "DescribeScalableTargets", "ScalableTargets", ServiceNamespace="sagemaker", ResourceIds=ids
    )
    return next(((target["MinCapacity"], target["MaxCapacity"]) for target in found), None)
