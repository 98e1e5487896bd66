"""Real workers start with the command and environment that the files in docker/ give them."""

import contextlib
import re
import runpy
import subprocess
import sys
import urllib.request

import grpc
import pytest
from deployment_support import (
    ROOT,
    TABLES,
    clean_environment,
    embedded_digest,
    free_ports,
    running,
    train,
)
from grpc_health.v1 import health_pb2, health_pb2_grpc
from zch_server.main import main as server_command

import zch

yaml = pytest.importorskip("yaml")

DOCKER = ROOT / "docker"
read_stages = runpy.run_path(str(ROOT / "scripts" / "dockerfile.py"))["read_stages"]
IMAGE = read_stages(DOCKER / "Dockerfile.cuda")[-1]
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
OBJECTS = {o["kind"]: o for o in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())}
STATEFUL_SET = OBJECTS["StatefulSet"]["spec"]
POD = STATEFUL_SET["template"]["spec"]
(CONTAINER,) = POD["containers"]
TOKEN = "a-token-for-these-tests-only"


def pod_environment(ordinal, config_map):
    fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(ordinal)}
    environment = dict(IMAGE.environment)
    for entry in CONTAINER["env"]:
        match entry:
            case {"value": value}:
                environment[entry["name"]] = value
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                environment[entry["name"]] = fields[path]
            case {"valueFrom": {"configMapKeyRef": {"key": key} as source}}:
                if key in config_map or not source.get("optional"):
                    environment[entry["name"]] = config_map[key]
            case _:
                raise AssertionError(f"teach this test {entry}")
    return environment


def service_environment(service, shell):
    def value_of(match):
        name, operator, default = match.groups()
        return shell[name] if operator == "?" else shell.get(name, default)

    own = service["environment"].items()
    return IMAGE.environment | {k: re.sub(r"\$\{(\w+):([-?])(.*?)\}", value_of, v) for k, v in own}


@contextlib.contextmanager
def fleet(command, environments, mounts, started=None):
    """Yields the addresses. Only the host, ports, device and mount points are replaced.

    `started` gets the environments with those changes.
    """
    known = set()
    for option in server_command.params:
        known.update([option.envvar] if isinstance(option.envvar, str) else option.envvar or [])
    with contextlib.ExitStack() as stack:
        workers = []
        for own, metrics in zip(environments, free_ports(2 * len(environments)), strict=False):
            assert {name for name in own if name.startswith("ZCH_")} <= known | {"ZCH_TOKEN"}
            assert own["ZCH_DEVICE"] == "cuda" and own["ZCH_METRICS_PORT"]
            for inside, outside in mounts.items():
                own = {k: re.sub(f"^{inside}(?=/)", str(outside), v) for k, v in own.items()}
            here = clean_environment()
            own |= {"PATH": here["PATH"], "ZCH_HOST": "127.0.0.1", "ZCH_DEVICE": "cpu"}
            own |= {"ZCH_PORT": "0", "ZCH_METRICS_PORT": str(metrics)}
            if "ZCH_HEALTH_PORT" in own:
                own["ZCH_HEALTH_PORT"] = str(metrics + len(environments))
            if started is not None:
                started.append(own)
            workers.append((stack.enter_context(running(command, here | own)), metrics))
        addresses = []
        for rank, (worker, metrics) in enumerate(workers):
            line = worker.stdout.readline()
            assert line.startswith(f"worker {rank} of {len(workers)} is serving on ")
            addresses.append(line.split()[-1])
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://127.0.0.1:{metrics}/metrics", timeout=30) as page:
                assert b"zch_" in page.read()
        yield addresses


def train_and_restart(start, checkpoints, monkeypatch):
    """`start(checkpoint)` gives a fleet, which must demand the token and resume from its volume."""
    with start(None) as addresses:
        monkeypatch.delenv("ZCH_TOKEN", raising=False)
        with pytest.raises(zch.Unauthorized):
            zch.connect(addresses, TABLES)
        monkeypatch.setenv("ZCH_TOKEN", TOKEN)
        with zch.connect(addresses, TABLES) as store:
            train(store, 2)
            store.save(checkpoints / "latest")
    with start("/checkpoints/latest") as addresses, zch.connect(addresses) as store:
        assert train(store, 1) == embedded_digest(3)


def test_a_pod_finds_the_driver_where_gke_mounts_it():
    assert "/usr/local/nvidia/lib64" in pod_environment(0, {})["LD_LIBRARY_PATH"].split(":")


@pytest.mark.slow
def test_the_stateful_set_trains_answers_its_probes_and_resumes(tmp_path, monkeypatch):
    mounts = {}
    for mount in CONTAINER["volumeMounts"]:
        (volume,) = (volume for volume in POD["volumes"] if volume["name"] == mount["name"])
        if "emptyDir" not in volume:
            mounts[mount["mountPath"]] = directory = tmp_path / mount["name"]
            directory.mkdir()
            if "secret" in volume:
                (directory / "token").write_text(TOKEN)
    command = CONTAINER.get("command", IMAGE.entry_point) + CONTAINER.get("args", [])

    @contextlib.contextmanager
    def start(checkpoint):
        config_map = {"checkpoint": checkpoint} if checkpoint else {}
        pods = [pod_environment(n, config_map) for n in range(STATEFUL_SET["replicas"])]
        with fleet(command, pods, mounts, started := []) as addresses:
            with grpc.insecure_channel(f"127.0.0.1:{started[0]['ZCH_HEALTH_PORT']}") as channel:
                for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
                    probe = CONTAINER[kind]["grpc"]
                    assert probe["port"] == int(pods[0]["ZCH_HEALTH_PORT"])
                    # The kubelet has no token.
                    request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
                    reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
                    assert reply.status == health_pb2.HealthCheckResponse.SERVING, kind
            yield addresses

    train_and_restart(start, mounts["/checkpoints"], monkeypatch)


@pytest.mark.slow
def test_the_compose_file_trains_passes_its_health_check_and_resumes(tmp_path, monkeypatch):
    (mount,) = {v.split(":")[-2] for service in SERVICES.values() for v in service["volumes"]}
    assert not any({"command", "entrypoint"} & service.keys() for service in SERVICES.values())

    @contextlib.contextmanager
    def start(checkpoint):
        shell = {"ZCH_TOKEN": TOKEN} | ({"ZCH_CHECKPOINT": checkpoint} if checkpoint else {})
        containers = [service_environment(service, shell) for service in SERVICES.values()]
        with fleet(IMAGE.entry_point, containers, {mount: tmp_path}) as addresses:
            environment = clean_environment() | {"ZCH_PORT": addresses[0].rpartition(":")[2]}
            subprocess.run([sys.executable, DOCKER / "probe.py"], env=environment, check=True)
            yield addresses

    train_and_restart(start, tmp_path, monkeypatch)


def test_each_compose_worker_has_its_own_gpu_and_publishes_what_it_listens_on():
    gpus, published = [], []
    for service in SERVICES.values():
        (device,) = service["deploy"]["resources"]["reservations"]["devices"]
        gpus += device["device_ids"]
        outside, inside = zip(*(port.split(":")[-2:] for port in service["ports"]), strict=True)
        own = service_environment(service, {"ZCH_TOKEN": TOKEN})
        assert inside == (own["ZCH_PORT"], own["ZCH_METRICS_PORT"])
        assert service["ipc"] == "host"  # For shared memory.
        published += outside
    assert gpus == [str(n) for n in range(len(SERVICES))]
    assert len(set(published)) == len(published)


def test_the_kubernetes_objects_refer_to_each_other():
    service = OBJECTS["Service"]
    assert service["metadata"]["name"] == STATEFUL_SET["serviceName"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == STATEFUL_SET["template"]["metadata"]["labels"]
    own = pod_environment(0, {})
    ports = {"grpc": int(own["ZCH_PORT"]), "metrics": int(own["ZCH_METRICS_PORT"])}
    assert {port["name"]: port["port"] for port in service["spec"]["ports"]} == ports
    ports["health"] = int(own["ZCH_HEALTH_PORT"])
    assert {port["name"]: port["containerPort"] for port in CONTAINER["ports"]} == ports
    claim = {"claimName": OBJECTS["PersistentVolumeClaim"]["metadata"]["name"]}
    assert claim in [volume.get("persistentVolumeClaim") for volume in POD["volumes"]]
    assert POD["enableServiceLinks"] is False


@pytest.mark.parametrize("name", ["Dockerfile.cpu", "Dockerfile.cuda"])
def test_images_run_as_the_numbered_user_that_they_create(name):
    image = read_stages(DOCKER / name)[-1]
    user = int(image.last("USER"))
    assert user != 0 and f"--uid {user} " in image.last("RUN")
