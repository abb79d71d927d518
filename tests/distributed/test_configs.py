"""The cluster config files, validated against Ray's and Kubernetes' schemas. No package has KubeRay's schemas."""

import shlex
from importlib.metadata import version

import kubernetes_validate
import pytest
import typer
import yaml
from ray.autoscaler._private.util import validate_config
from ray.serve.schema import ServeDeploySchema

from kgc_ray.cli.main import app
from kgc_ray.serve.settings import ServeSettings
from tests.helpers import CHECKOUT

CLUSTER, JOB, SERVICE = (
    yaml.safe_load((CHECKOUT / name).read_text())
    for name in ("cluster.yaml", "kuberay/job.yaml", "kuberay/service.yaml")
)


def test_cluster_yaml_is_valid_and_opens_no_port():
    validate_config(CLUSTER)
    with pytest.raises(Exception, match="auth_mode"):
        validate_config(CLUSTER | {"auth_mode": "password"})
    assert CLUSTER["auth_mode"] == "token"
    assert "security_group" not in CLUSTER["provider"]
    assert "--dashboard-host=127.0.0.1" in CLUSTER["head_start_ray_commands"][-1]


@pytest.mark.parametrize("cluster", [JOB["spec"]["rayClusterSpec"], SERVICE["spec"]["rayClusterConfig"]])
def test_pod_templates_are_valid(cluster):
    assert f"\nray=={cluster['rayVersion']}\n" in (CHECKOUT / "constraints.txt").read_text()
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "any"}} | group["template"]
        kubernetes_validate.validate(pod, ".".join(version("kubernetes-validate").split(".")[:2]), strict=True)


def test_job_entrypoint_and_serve_config_are_valid():
    _, script, *arguments = shlex.split(JOB["spec"]["entrypoint"])
    assert (CHECKOUT / script.removeprefix("/kgc-ray/")).is_file()
    assert typer.main.get_command(app).commands["train"].make_context("train", arguments).params["workers"] == 4
    [application] = ServeDeploySchema(**yaml.safe_load(SERVICE["spec"]["serveConfigV2"])).applications
    assert ServeSettings.parse(application.args).allowed_hosts == (f"{SERVICE['metadata']['name']}-serve-svc",)
