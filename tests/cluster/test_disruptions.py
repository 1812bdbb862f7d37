"""What a cluster does to a swarm while requests keep coming. None may fail, or get another answer.

Each of two servers has room for half of the model, so every block starts with a single copy.
"""

import json
import re
import time
from pathlib import Path

import pytest

from blockswarm import Swarm
from blockswarm_operator.kube.pods import GPU
from tests.cluster.cluster import PATIENCE, wait_for
from tests.cluster.stage import installed

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def stage(cluster, images, tmp_path_factory):
    from tests.support.models import tiny_checkpoint

    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=32)  # it fits a ConfigMap
    with installed(cluster, images) as stage:
        template = stage.upload(folder, "model")
        template["spec"]["containers"][0]["env"].append({"name": "OMP_NUM_THREADS", "value": "1"})  # pods share cores
        servers = {"replicas": 2, "device": "cpu", "maxBlocks": 3, "template": template}
        spec = {"model": {"name": "/model"}, "dtype": "float32", "engine": {"tuned": False}, "servers": servers}
        gateway = {"template": stage.template("gateway", image=images.server)}
        stage.apply(stage.manifest("tiny", spec | {"gateway": gateway}))
        stage.wait_until_settled("tiny")
        stage.apply(traffic_pod(stage))
        stage.kubectl("wait", "pod/traffic", "--for=condition=Ready", f"--timeout={PATIENCE}s")
        yield stage


def traffic_pod(stage):
    script = Path(__file__).with_name("traffic.py").read_text()
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec = stage.template("traffic", image=stage.images.server, command=["python", "-c", script])["spec"]
    spec["containers"][0]["securityContext"] = confined
    spec["containers"][0]["env"] += [
        {"name": "SWARM", "value": "tiny"},
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "tiny-access", "key": "token"}}},
    ]
    spec["securityContext"] = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec["terminationGracePeriodSeconds"] = 0
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "traffic"}, "spec": spec}


def outcomes(stage):
    return [json.loads(line) for line in stage.kubectl("logs", "traffic").splitlines()]


def await_requests(stage):
    seen = len(outcomes(stage))
    wait_for(lambda: len(outcomes(stage)) >= seen + 2)


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods.values()}


@pytest.fixture
def settle(stage):
    """Gives a function that waits for the swarm to settle, and checks every request since the test began."""
    await_requests(stage)
    since = len(outcomes(stage))

    def settle():
        stage.wait_until_settled("tiny")
        await_requests(stage)
        results = outcomes(stage)
        assert results[0]["text"]
        assert [result for result in results[since:] if result != results[0]] == []

    return settle


def test_a_steady_swarm_costs_no_writes(stage):
    def writes():
        lines = stage.kubectl("get", "--raw=/metrics").splitlines()
        resources = "pods|secrets|services|deployments|poddisruptionbudgets|networkpolicies"
        pattern = (
            rf'apiserver_request_total.*resource="({resources})".*subresource="".*verb="(POST|PATCH|APPLY|DELETE)"'
        )
        return [line for line in lines if re.match(pattern, line)]

    def stays_still():
        before = writes()
        time.sleep(9)
        return before and writes() == before

    wait_for(stays_still, timeout=90)  # the counters are the whole cluster's


def test_the_only_holder_of_a_span_and_a_gateway_are_deleted(stage, settle):
    servers, gateways = stage.pods("tiny"), stage.pods("tiny", "gateway")
    stage.kubectl("delete", "pod", min(servers), min(gateways))
    wait_for(lambda: len(uids(stage.pods("tiny")) - uids(servers)) == 1)
    settle()


def test_a_node_is_drained(stage, settle):
    if len([node for node in stage.list("nodes") if not node["spec"].get("taints")]) < 2:
        pytest.skip("needs two nodes that take pods")
    node = next(iter(stage.pods("tiny").values()))["spec"]["nodeName"]
    options = "--pod-selector=blockswarm.io/swarm=tiny", "--delete-emptydir-data", f"--timeout={PATIENCE}s"
    try:
        stage.kubectl("drain", node, *options)
        settle()
    finally:
        stage.kubectl("uncordon", node)
    assert node not in {pod["spec"]["nodeName"] for pod in stage.pods("tiny").values()}
    assert any("cordoned" in event["message"] for event in stage.events("tiny"))


def test_scaling_from_two_to_four_and_back(stage, settle):
    for replicas, copies in (4, 2), (2, 1):
        stage.kubectl("scale", "modelswarm/tiny", f"--replicas={replicas}")
        settle()
        status = stage.status("tiny")
        assert (status["readyReplicas"], status["copies"]) == (replicas, copies)
    wait_for(lambda: len(stage.pods("tiny")) == 2)


def test_a_new_version_of_the_model_takes_over_from_a_whole_route_of_the_old(stage, settle):
    old = uids(stage.pods("tiny"))
    stage.patch("modelswarm/tiny", {"spec": {"maxContext": 512}})  # servers that differ in it share no route
    settle()
    wait_for(lambda: not uids(stage.pods("tiny")) & old)


def pretend_gpus(stage):
    return [node["status"]["allocatable"].get(GPU) for node in stage.list("nodes")] == ["1", "1"]


def edit_containers(stage, servers, gateway):
    spec = stage.get("modelswarm/tiny")["spec"]
    spec["servers"]["template"]["spec"]["containers"][0] |= servers
    spec["gateway"]["template"]["spec"]["containers"][0] |= gateway
    stage.patch("modelswarm/tiny", {"spec": spec})


def test_a_new_image_rolls_out_though_the_operator_restarts_halfway(stage, settle):
    image, old = stage.images.next_server or stage.images.server, uids(stage.pods("tiny"))
    limits = {GPU: 1} if pretend_gpus(stage) else {}  # for the next story
    edit_containers(stage, {"image": image, "resources": {"limits": limits}}, {"image": image})
    wait_for(lambda: uids(stage.pods("tiny")) - old)
    stage.kubectl("delete", "pod", "--selector=app.kubernetes.io/component=operator", "--grace-period=1")
    settle()
    servers = wait_for(lambda: len(pods := stage.pods("tiny")) == 2 and pods)
    assert not uids(servers) & old
    assert {pod["spec"]["containers"][0]["image"] for pod in servers.values()} == {image}


def test_a_rollout_with_no_spare_gpu_waits_and_says_why(stage, settle):
    if not pretend_gpus(stage):
        pytest.skip("needs two nodes with one GPU each")
    before, spec = uids(stage.pods("tiny")), stage.get("modelswarm/tiny")["spec"]
    edit_containers(stage, {"image": stage.images.server, "workingDir": "/tmp"}, {})
    assert "allowDowntime" in stage.wait_for_reason("tiny", "NoSpareCapacity")
    stage.patch("modelswarm/tiny", {"spec": spec})
    settle()
    wait_for(lambda: uids(stage.pods("tiny")) == before)


def test_traffic_goes_on_without_the_operator_and_a_new_version_restarts_no_server(stage, settle):
    before = uids(stage.pods("tiny"))
    stage.scale_operator(0)
    await_requests(stage)
    stage.scale_operator(1)
    stage.install({"server": {"image": {"tag": "newer"}}})
    stage.patch("modelswarm/tiny", {"spec": {"rebalancing": {"minGain": 0.2}}})  # so that it must judge the swarm anew
    settle()
    assert uids(stage.pods("tiny")) == before


def test_the_swarm_forms_again_and_a_python_client_follows_when_every_gateway_goes_at_once(stage, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(stage.kubeconfig))
    with Swarm(f"k8s://{stage.namespace}/tiny", timeout=PATIENCE) as swarm:
        before = "".join(swarm.stream("Once", max_new_tokens=16, temperature=0))
        stage.kubectl("delete", "pod", *stage.pods("tiny", "gateway"), "--grace-period=1")
        assert "".join(swarm.stream("Once", max_new_tokens=16, temperature=0)) == before
