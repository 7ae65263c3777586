"""A real Ray cluster of two nodes with one CPU each. Its name keeps it out of every run but `make test-ray`."""

import contextlib
import json
import secrets
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
from tokenizers import Tokenizer

from support.faults import Faults, wait_until_gone
from support.hosts import two_hosts
from support.servers import environment, wait_until
from support.steps import generate, open_runner

RAY = Path(sys.executable).with_name("ray")
HEADRACE = (sys.executable, "-P", "-m", "headrace")
WORKER = "headrace.engine.worker.main"
PROMPT = [9, 8, 7, 6]
REQUEST = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, "temperature": 0}


def start_node(host, *arguments):
    sizes = ("--num-cpus", 1, "--num-gpus", 0, "--object-store-memory", 80 << 20)
    host.run(RAY, "start", "--node-ip-address", host.address, "--disable-usage-stats", *sizes, *arguments)


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="hr-", dir="/tmp") as folder:
        faults, ray_folder = Faults(folder), Path(folder, "ray")
        ray_folder.mkdir()
        env = environment(folder) | faults.env | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(ray_folder)}
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with two_hosts(env) as (head, other):
            for host in (head, other):
                host.run("mount", "-t", "tmpfs", "ray", ray_folder)  # real nodes share no files
            address = f"{head.address}:6379"
            start_node(head, "--head", "--port", 6379, "--include-dashboard=false")
            start_node(other, "--address", address)
            yield SimpleNamespace(head=head, other=other, address=address, faults=faults)


@contextlib.contextmanager
def serving(cluster, model, *flags):
    head = cluster.head
    server = head.start(
        *HEADRACE, "serve", model, "--port", 8000, "--workers", 1, "--ray-address", cluster.address, *flags
    )
    try:
        with head.network(), httpx.Client(base_url="http://127.0.0.1:8000", timeout=200, trust_env=False) as http:
            wait_until(lambda: server.poll() is not None or is_ready(http), 200, "the server")
            yield http
    finally:
        for process in psutil.Process(server.pid).children():
            process.terminate()
        server.wait(60)
        wait_until(lambda: not any(processes_of_ours(host) for host in (head, cluster.other)), 60, "the clean-up")


def processes_of_ours(host):
    return host.processes("headrace.engine") + host.processes("ray::Keeper")


def is_ready(http):
    with contextlib.suppress(httpx.TransportError):
        return all(engine["state"] == "ready" for engine in engines(http))


def engines(http):
    return http.get("/status").json()["engines"]


def stream_text(cluster, http, midway=lambda: None):
    cluster.faults.set(step_s=0.2)
    with http.stream("POST", "/v1/completions", json=REQUEST | {"stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(events)
        midway()
        cluster.faults.set()
        return "".join(event["choices"][0]["text"] for event in (first, *events))


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until_gone(*(process.pid for process in processes))


def test_a_rank_on_each_node_serves_and_survives_losing_a_rank_and_a_node(cluster, tiny_model):
    def replace_node():
        kill(cluster.other.processes())
        start_node(cluster.other, "--address", cluster.address)

    (tokens,), _ = generate(open_runner(tiny_model, kernels="reference"), [PROMPT], REQUEST["max_tokens"])
    expected = Tokenizer.from_file(f"{tiny_model}/tokenizer.json").decode(tokens)
    with serving(cluster, tiny_model, "--tensor-parallel", 2, "--recovery-timeout", 200) as http:
        assert stream_text(cluster, http) == expected
        (engine,) = engines(http)
        pids = {worker["host"]: worker["pid"] for worker in engine["workers"]}
        for host in (cluster.head, cluster.other):
            assert WORKER in host.run("cat", f"/proc/{pids[host.address]}/cmdline")
            (worker,) = host.processes(WORKER)
            assert {socket.laddr.ip for socket in listening(host, worker)} == {host.address}
        (process,) = cluster.head.processes("headrace.engine.daemon.process")
        assert not listening(cluster.head, process)
        assert not any("/ray/" in region.path for region in process.memory_maps())

        assert stream_text(cluster, http, lambda: kill(cluster.other.processes(WORKER))) == expected
        assert engines(http)[0]["restarts"] == 1
        assert stream_text(cluster, http, replace_node) == expected
        assert engines(http)[0]["restarts"] > 1


def listening(host, process):
    with host.network():  # psutil reads the tables of the process's main thread, which this is
        return [socket for socket in process.net_connections("tcp") if socket.status == psutil.CONN_LISTEN]


def test_replicas_spread_over_the_nodes_and_end_with_a_killed_engine(cluster, tiny_model):
    head, other = cluster.head, cluster.other
    engine = head.start(*HEADRACE, "engine", tiny_model, "--ray-address", cluster.address, "--replicas", 2)
    wait_until(lambda: head.processes(WORKER) and other.processes(WORKER), 120, "a worker on each node")
    kill(psutil.Process(engine.pid).children())
    engine.wait(30)
    wait_until(lambda: not processes_of_ours(head) and not processes_of_ours(other), 60, "the clean-up")


def test_a_cluster_too_small_is_named(cluster, tiny_model):
    flags = ("--ray-address", cluster.address, "--tensor-parallel", 4, "--ray-timeout", 2)
    with pytest.raises(AssertionError, match=r"After 2 s.*no room for 4 ranks with 1 CPU each: \d of its 2 CPUs"):
        cluster.head.run(*HEADRACE, "engine", tiny_model, *flags)
