"""A moto server on loopback, with stubs for what it lacks.

moto has no UpdateEndpoint, refuses newer instance types, never fails or takes time, answers every invocation, and
keeps the policies of a deregistered scaling target. The stubs follow the API reference. Nothing else is replaced.
"""

import contextlib
import functools
import json
import logging
import os
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import pytest

REGION, BUCKET = "us-east-1", "packages"
ACCOUNT = "123456789012"
ROLE = f"arn:aws:iam::{ACCOUNT}:role/serving"
IAM = Path(__file__).resolve().parents[2] / "deploy" / "iam"


class FakeAws:
    def __init__(self, url):
        self.url = url
        self.calls = []  # (service, operation, parameters) of each call that Tandem makes in this process
        self._clients = {}

    def reset(self):
        httpx.post(f"{self.url}/moto-api/reset", trust_env=False).raise_for_status()
        self.polls = 1  # how many times an endpoint is seen busy
        self.failure = None  # why the next instances do not start
        self.container_log = ["the model is ready"]
        self.model_error = None  # what the container answers with status 500
        self.refusals = {}  # by operation: the error's code and message
        self.before_call = lambda operation: None
        self.changes = {}  # by endpoint: what is under way
        self.calls.clear()
        self.client("s3").create_bucket(Bucket=BUCKET)
        self.client("iam").create_role(RoleName="serving", AssumeRolePolicyDocument=(IAM / "trust.json").read_text())

    def client(self, service):
        import boto3

        key = (service, os.environ.get("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME"))
        if key not in self._clients:
            self._clients[key] = boto3.Session().client(service)
        return self._clients[key]

    def keys(self, bucket=BUCKET):
        pages = self.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def resources(self):
        sagemaker, scaling = self.client("sagemaker"), self.client("application-autoscaling")
        targets = scaling.describe_scalable_targets(ServiceNamespace="sagemaker")["ScalableTargets"]
        found = {
            "endpoints": {
                each["EndpointName"]: sagemaker.describe_endpoint(EndpointName=each["EndpointName"])[
                    "EndpointConfigName"
                ]
                for each in sagemaker.list_endpoints()["Endpoints"]
            },
            "configs": {each["EndpointConfigName"] for each in sagemaker.list_endpoint_configs()["EndpointConfigs"]},
            "models": {each["ModelName"] for each in sagemaker.list_models()["Models"]},
            "packages": {"/".join(key.split("/")[:3]) for key in self.keys()},
            "uploads": [
                each["Key"] for each in self.client("s3").list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
            ],
            "scaling": {each["ResourceId"]: (each["MinCapacity"], each["MaxCapacity"]) for each in targets},
        }
        return {kind: names for kind, names in found.items() if names}

    def serving(self, name):
        """The endpoint's configuration and model."""
        sagemaker = self.client("sagemaker")
        version = sagemaker.describe_endpoint(EndpointName=name)["EndpointConfigName"]
        config = sagemaker.describe_endpoint_config(EndpointConfigName=version)
        return config, sagemaker.describe_model(ModelName=config["ProductionVariants"][0]["ModelName"])

    def package_uri(self, name):
        return self.serving(name)[1]["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"]

    def download(self, name, folder):
        """What SageMaker would put in /opt/ml/model."""
        s3, (bucket, prefix) = self.client("s3"), self.package_uri(name).removeprefix("s3://").split("/", 1)
        for key in self.keys(bucket):
            if key.startswith(prefix):
                (path := folder / key.removeprefix(prefix)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(s3.get_object(Bucket=bucket, Key=key)["Body"].read())
        return folder

    def made(self, *operations):
        return [parameters for _, operation, parameters in self.calls if operation in operations]

    def changes_made(self):
        reads = ("Describe", "List", "Get", "Head", "Filter", "Invoke")
        return [call for call in self.calls if not call[1].startswith(reads)]

    def log(self, endpoint, lines):
        from moto.logs.models import logs_backends

        backend, group = logs_backends[ACCOUNT][REGION], f"/aws/sagemaker/Endpoints/{endpoint}"
        backend.ensure_log_group(group)
        backend.create_log_stream(group, stream := f"AllTraffic/i-{uuid.uuid4().hex[:17]}")
        backend.put_log_events(group, stream, [{"timestamp": int(time.time() * 1000), "message": m} for m in lines])


def _stub_endpoints(aws, patch):
    from moto.applicationautoscaling.models import ApplicationAutoscalingBackend, applicationautoscaling_backends
    from moto.sagemaker.exceptions import ValidationError
    from moto.sagemaker.models import FakeEndpointConfig
    from moto.sagemaker.responses import SageMakerResponse as Api

    create, describe, delete = Api.create_endpoint, Api.describe_endpoint, Api.delete_endpoint
    deregister = ApplicationAutoscalingBackend.deregister_scalable_target

    def endpoint_of(api):
        return api.sagemaker_backend.endpoints.get(api._get_param("EndpointName"))

    def require(endpoint, *statuses):
        if endpoint and endpoint.endpoint_status not in statuses:
            raise ValidationError(message=f"Cannot change an endpoint that is {endpoint.endpoint_status}")

    def begin(api, status):
        endpoint, version = endpoint_of(api), api._get_param("EndpointConfigName")
        config = api.sagemaker_backend.describe_endpoint_config(version)
        api.sagemaker_backend.describe_model(config["ProductionVariants"][0]["ModelName"])
        endpoint.endpoint_status, endpoint.failure_reason = status, None
        endpoint.pending_deployment_summary = {"EndpointConfigName": version} if status == "Updating" else None
        aws.changes[endpoint.endpoint_name] = {"polls": 0, "version": version, "failure": aws.failure}
        aws.failure = None
        aws.log(endpoint.endpoint_name, aws.container_log)

    def create_endpoint(api):
        require(endpoint_of(api))
        result = create(api)
        begin(api, "Creating")
        return result

    def update_endpoint(api):
        endpoint, configs = endpoint_of(api), api.sagemaker_backend.endpoint_configs
        require(endpoint, "InService")
        versions = (endpoint.endpoint_config_name, api._get_param("EndpointConfigName"))
        types = {configs[version].production_variants[0]["InstanceType"] for version in versions}
        is_scaled = applicationautoscaling_backends[ACCOUNT][REGION].describe_scalable_targets("sagemaker", None, None)
        if len(set(versions)) == 1 or (len(types) > 1 and is_scaled):
            raise ValidationError(message="The configuration is in use, or changes a scalable target's instance type")
        begin(api, "Updating")
        return json.dumps({"EndpointArn": endpoint.arn})

    def describe_endpoint(api):
        endpoint = endpoint_of(api)
        if endpoint and (change := aws.changes.get(endpoint.endpoint_name)):
            change["polls"] += 1
            if change["polls"] > aws.polls:
                del aws.changes[endpoint.endpoint_name]
                is_lost = change["failure"] and endpoint.endpoint_status == "Creating"  # an update is rolled back
                endpoint.endpoint_status = "Failed" if is_lost else "InService"
                endpoint.failure_reason, endpoint.pending_deployment_summary = change["failure"], None
                if not change["failure"]:
                    endpoint.endpoint_config_name = change["version"]
        return describe(api)

    def delete_endpoint(api):
        require(endpoint_of(api), "InService", "Failed")
        return delete(api)

    def deregister_scalable_target(backend, namespace, resource, dimension):
        deregister(backend, namespace, resource, dimension)
        backend.policies = {key: each for key, each in backend.policies.items() if each.resource_id != resource}

    for stub in (create_endpoint, update_endpoint, describe_endpoint, delete_endpoint):
        patch.setattr(Api, stub.__name__, stub, raising=False)
    patch.setattr(ApplicationAutoscalingBackend, "deregister_scalable_target", deregister_scalable_target)
    patch.setattr(FakeEndpointConfig, "validate_instance_type", lambda *_: None)


def _watch_calls(aws, patch):
    """botocore checks each call's names and types, and this its lengths, ranges, patterns and choices."""
    from botocore.client import BaseClient
    from botocore.exceptions import ClientError

    from tandem.aws.rules import check_call

    send = BaseClient._make_api_call

    def watched(client, operation, parameters):
        if not client.meta.endpoint_url.startswith("http://127.0.0.1:"):
            pytest.fail(f"{operation} would go to {client.meta.endpoint_url}")
        if "tandem/" in (client.meta.config.user_agent_extra or ""):
            service = client.meta.service_model.service_name
            try:
                check_call(service, operation, {key: each for key, each in parameters.items() if key != "CopySource"})
            except Exception as error:
                pytest.fail(str(error))
            aws.before_call(operation)
            aws.calls.append((service, operation, dict(parameters)))
            if operation in aws.refusals:
                raise ClientError(
                    {"Error": dict(zip(("Code", "Message"), aws.refusals[operation], strict=True))}, operation
                )
            if operation == "InvokeEndpoint" and aws.model_error:
                details = {"OriginalStatusCode": 500, "OriginalMessage": aws.model_error}
                raise ClientError({"Error": {"Code": "ModelError"}, **details}, operation)
        return send(client, operation, parameters)

    patch.setattr(BaseClient, "_make_api_call", watched)


@functools.cache
def _one_loader(create_loader):
    """Or each command would parse the services' models again."""
    return functools.cache(create_loader)


@contextlib.contextmanager
def fake_aws():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch) / "sdk.yaml").write_text(
            "{SchemaVersion: '1.0', SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}}"
        )
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "NO_PROXY": ",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY")])),
            "SAGEMAKER_USER_CONFIG_OVERRIDE": str(config),
            "SAGEMAKER_SUPPRESS_V2_WARNING": "1",
        }.items():
            patch.setenv(name, value)
        import botocore.session
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        try:
            aws = FakeAws(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
            patch.setenv("AWS_ENDPOINT_URL", aws.url)
            patch.setattr("tandem.aws.endpoint.POLL_S", 0)
            patch.setattr(botocore.session, "create_loader", _one_loader(botocore.session.create_loader))
            _stub_endpoints(aws, patch)
            _watch_calls(aws, patch)
            yield aws
        finally:
            server.stop()
