"""Where and how an endpoint runs, and the requests that say so. Nothing here calls AWS."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tandem.aws import images, instances, rules
from tandem.bundle.cache import fingerprint
from tandem.errors import TandemError, quote

OWNER_TAG = "tandem:endpoint"
VARIANT = "AllTraffic"
TIMEOUT_S = 1800  # for the download, and again for the first healthy ping
Request = dict[str, Any]


@dataclass(frozen=True)
class Target:
    name: str
    role: str
    bucket: str
    instance_type: str = instances.DEFAULT
    instances: int = 1
    max_instances: int | None = None
    target_concurrency: int | None = None
    routing: str = "least-outstanding-requests"
    subnets: tuple[str, ...] = ()
    security_groups: tuple[str, ...] = ()
    network_isolation: bool = False
    volume_kms_key: str | None = None
    s3_kms_key: str | None = None
    image: str | None = None
    registry_credentials: str | None = None
    ami: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)

    def check(self, region: str) -> None:
        rules.check_name(self.name)
        rules.check_environment(self.environment)
        if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/.+", self.role):
            raise TandemError(f"--role takes an ARN, as in arn:aws:iam::ACCOUNT:role/NAME (got {quote(self.role)})")
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", self.bucket):
            raise TandemError(f"--bucket takes a bucket's name, without a path (got {quote(self.bucket)})")
        if bool(self.subnets) != bool(self.security_groups):
            raise TandemError("a VPC needs both --subnet and --security-group")
        if (self.max_instances or self.instances) < self.instances:
            raise TandemError(f"--max-instances {self.max_instances} is below --instances {self.instances}")
        if self.target_concurrency and not self.max_instances:
            raise TandemError("--target-concurrency is for autoscaling, which --max-instances turns on")
        if images.is_in_ecr(images.image_uri(self.image, region)):
            if self.registry_credentials:
                raise TandemError("--registry-credentials is for an --image outside ECR")
        elif not self.subnets:
            raise TandemError("SageMaker reaches a registry other than ECR only through a VPC: add --subnet")
        if reserved := [key for key in self.tags if key.lower().startswith(("aws:", "tandem:"))]:
            raise TandemError(f"--tag {quote(reserved[0])}: keys that start with aws: or tandem: are reserved")
        version = self.version(region, "0")
        rules.check_call("sagemaker", "CreateModel", version.model)
        rules.check_call("sagemaker", "CreateEndpointConfig", version.config)

    @property
    def all_tags(self) -> list[dict[str, str]]:
        return [{"Key": key, "Value": value} for key, value in sorted({**self.tags, OWNER_TAG: self.name}.items())]

    def version(self, region: str, digest: str) -> "Version":
        """`digest` identifies the package. A change to it or to the requests gives another name."""
        prefix = f"{folder_of(self.name)}{fingerprint([digest, self.s3_kms_key])[:16]}/"
        uri = images.image_uri(self.image, region)
        source = {"S3Uri": f"s3://{self.bucket}/{prefix}", "S3DataType": "S3Prefix", "CompressionType": "None"}
        container: Request = {"Image": uri, "ModelDataSource": {"S3DataSource": source}}
        container["Environment"] = dict(self.environment)
        if not images.is_in_ecr(uri):
            container["ImageConfig"] = {"RepositoryAccessMode": "Vpc"}
            if self.registry_credentials:
                provider = {"RepositoryCredentialsProviderArn": self.registry_credentials}
                container["ImageConfig"]["RepositoryAuthConfig"] = provider
        model: Request = {"ExecutionRoleArn": self.role, "PrimaryContainer": container}
        model["EnableNetworkIsolation"] = self.network_isolation
        if self.subnets:
            model["VpcConfig"] = {"Subnets": sorted(self.subnets), "SecurityGroupIds": sorted(self.security_groups)}
        variant = {
            "VariantName": VARIANT,
            "InstanceType": self.instance_type,
            "InitialInstanceCount": self.instances,
            "InferenceAmiVersion": self.ami or images.ami_for(uri),
            "RoutingConfig": {"RoutingStrategy": self.routing.upper().replace("-", "_")},
            "ModelDataDownloadTimeoutInSeconds": TIMEOUT_S,
            "ContainerStartupHealthCheckTimeoutInSeconds": TIMEOUT_S,
        }
        config: Request = {"KmsKeyId": self.volume_kms_key} if self.volume_kms_key else {}

        name = stem_of(self.name) + fingerprint([model, variant, config])[:12]
        config |= {"ProductionVariants": [{**variant, "ModelName": name}], "Tags": self.all_tags}
        return Version(
            name, prefix, {"ModelName": name, **model, "Tags": self.all_tags}, {"EndpointConfigName": name, **config}
        )

    def cost(self) -> str:
        instance = instances.INSTANCES.get(self.instance_type)
        counts = sorted({self.instances, self.max_instances or self.instances})
        fleet = f"{' to '.join(map(str, counts))} x {self.instance_type}"
        if not instance or not instance.usd_per_hour:
            return f"{fleet}, billed by the hour at a price that Tandem does not know"
        prices = " to ".join(f"${count * instance.usd_per_hour:.2f}" for count in counts)
        return f"{fleet}, about {prices} an hour (an estimate for us-east-1)"


@dataclass(frozen=True)
class Version:
    """A model and an endpoint configuration, which share a name, and the package that they serve."""

    name: str
    prefix: str
    model: Request
    config: Request


def stem_of(endpoint: str) -> str:
    """What the names of an endpoint's versions start with. A name has 63 characters at most."""
    return f"{endpoint[:50]}-"


def folder_of(endpoint: str) -> str:
    return f"tandem/{endpoint}/"
