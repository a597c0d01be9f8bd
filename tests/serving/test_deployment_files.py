"""The files in serving/."""

import re

import kubernetes.client
import pytest
import yaml
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
)

from tests.support.runs import CHECKOUT
from tfx_convoy.serving import launch

SERVING = CHECKOUT / "serving"
COMPOSE = yaml.safe_load((SERVING / "compose.yaml").read_text())["services"]["serving"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((SERVING / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]

# tensorflow-serving-api lacks the message, so the fields that the file uses are declared here.
MESSAGES = {
    "PrometheusConfig": {"enable": "TYPE_BOOL", "path": "TYPE_STRING"},
    "MonitoringConfig": {"prometheus_config": ".PrometheusConfig"},
}


def parse(message, file):
    declared = descriptor_pb2.FileDescriptorProto(name="config")
    for name, fields in MESSAGES.items():
        made = declared.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            made.field.add(
                name=field, number=number, **{"type_name" if "." in kind else "type": kind}
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(declared)
    empty = message_factory.GetMessageClass(pool.FindMessageTypeByName(message))()
    return text_format.Parse((SERVING / "config" / file).read_text(), empty)


def test_the_configs_parse():
    prometheus = parse("MonitoringConfig", "monitoring.config").prometheus_config
    assert prometheus.enable
    assert prometheus.path == POD["metadata"]["annotations"]["prometheus.io/path"]


@pytest.mark.parametrize("container", [COMPOSE, *POD["spec"]["containers"]], ids=["compose", "pod"])
def test_the_server_starts_as_serve_would_start_it(container):
    flags = dict(flag.split("=", 1) for flag in container.get("args", container["command"]))
    serving = launch.Serving("/m", "taxi", flags["--model_config_file"], "", 8500, 8501)
    assert container["image"] == launch.IMAGE
    assert set(launch.docker_command(serving, "")[-5:]) <= set(map("=".join, flags.items()))
    assert (SERVING / (file := flags["--monitoring_config_file"].removeprefix("/"))).exists()
    assert f"- {file}" in (SERVING / "kustomization.yaml").read_text()
    # In a batch, one client's bad request fails the others', and an omitted input is refused.
    assert "--enable_batching" not in flags


def assert_fits(value, type_name):
    if inner := re.fullmatch(r"list\[(.+)\]", type_name):
        for item in value:
            assert_fits(item, inner[1])
    elif model := getattr(kubernetes.client, type_name, None):
        attributes = {key: attribute for attribute, key in model.attribute_map.items()}
        model(**{attributes[key]: item for key, item in value.items()})  # checks required fields
        for key, item in value.items():
            assert_fits(item, model.openapi_types[attributes[key]])
    elif type_name != "object":
        assert type(value).__name__ == type_name.partition("(")[0]


def test_the_manifests_fit_the_kubernetes_api_and_each_other():
    assert_fits(DEPLOYMENT, "V1Deployment")
    assert_fits(SERVICE, "V1Service")
    (container,) = POD["spec"]["containers"]
    ports = {port["name"] for port in container["ports"]}
    assert SERVICE["spec"]["selector"] == POD["metadata"]["labels"]
    assert {port["targetPort"] for port in SERVICE["spec"]["ports"]} == ports
    for probe in (container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
        assert (probe.get("httpGet") or probe["tcpSocket"])["port"] in ports
