"""Each file of deploy/ passes its own validator, and each validator rejects a broken file."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from headrace.bridge.settings import Settings
from support.deployment import DEPLOY, assignments, free_port, nginx_command, pod, program, run, shipped, unit
from support.servers import REPOSITORY

KUBERNETES = "1.33"
SECRETS = {"HEADRACE_API_KEY": "key", "REDIS_PASSWORD": "secret", "GRAFANA_PASSWORD": "other"}


def rejects(result, word):
    return result.returncode != 0 and word in result.stdout


@pytest.mark.parametrize("name", ["local", "compose"])
def test_nginx(name, tmp_path):
    gateway = shipped(f"nginx/gateway-{name}.conf")
    result = run(*nginx_command(tmp_path, free_port(), gateway), "-t")
    assert result.returncode == 0 and "[warn]" not in result.stdout, result.stdout
    assert rejects(run(*nginx_command(tmp_path, free_port(), gateway.replace("map ", "mop ")), "-t"), "mop")


@pytest.mark.parametrize("name", ["gateway", "engine"])
def test_systemd(name, tmp_path):
    def complaints(text):
        """An unknown key or a bad value is only a warning, and so are the flaws of the host's own units."""
        path = tmp_path / f"headrace-{name}.service"
        path.write_text(text)
        result = run(program("systemd-analyze"), "verify", path)
        return result.stdout if result.returncode or path.name in result.stdout else None

    assert complaints(unit(name)) is None
    assert "KillMood" in complaints(unit(name).replace("KillMode", "KillMood"))
    assert "not executable" in complaints(unit(name).replace("ExecStart=", "ExecStart=/missing"))


def compose_config(*files, env=SECRETS):
    has_plugin = shutil.which("docker") and run("docker", "compose", "version").returncode == 0
    command = ["docker", "compose"] if has_plugin else [program("docker-compose")]
    flags = [word for file in files for word in ("-f", file)]
    own = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return run(*command, "--env-file", os.devnull, *flags, "config", env=own | env)


@pytest.mark.parametrize("extra", [[], ["compose.cuda.yaml"]])
def test_compose(extra):
    result = compose_config(*(DEPLOY / name for name in ("compose.yaml", *extra)))
    assert result.returncode == 0, result.stdout
    services = yaml.safe_load(result.stdout)["services"].values()
    paths = [Path(each["build"]["context"], each["build"]["dockerfile"]) for each in services if "build" in each]
    paths += [Path(mount["source"]) for each in services for mount in each.get("volumes", []) if "bind" in mount]
    assert len(paths) == 7 and all(path.is_file() for path in paths), paths


def test_compose_rejects_a_broken_file_and_a_missing_key(tmp_path):
    (tmp_path / "compose.yaml").write_text(shipped("compose.yaml", {"healthcheck:": "healthchek:"}))
    assert rejects(compose_config(tmp_path / "compose.yaml"), "healthchek")
    assert rejects(compose_config(DEPLOY / "compose.yaml", env=SECRETS | {"HEADRACE_API_KEY": ""}), "API_KEY")


def validate_manifests(text):
    for manifest in yaml.safe_load_all(text):
        kubernetes_validate.validate(manifest, KUBERNETES, strict=True)


@pytest.mark.parametrize("path", sorted((DEPLOY / "kubernetes").iterdir()), ids=lambda path: path.name)
def test_kubernetes(path):
    validate_manifests(path.read_text())


@pytest.mark.parametrize("changes", [{"livenessProbe": "livelinessProbe"}, {"replicas: 2": "replicas: two"}])
def test_kubernetes_rejects_a_broken_file(changes):
    with pytest.raises(kubernetes_validate.ValidationError):
        validate_manifests(shipped("kubernetes/engine.yaml", changes))


@pytest.fixture
def promtool(tmp_path):
    shutil.copytree(DEPLOY / "prometheus", tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("headrace-alerts.test.yml"), tmp_path)
    (tmp_path / "headrace-key").write_text("key")
    return lambda *args: run(program("promtool"), *args, cwd=tmp_path)


@pytest.mark.parametrize(
    ("command", "flaw", "word"),
    [
        ("check config prometheus.yml", {"changes(": "chances("}, "chances"),
        ("test rules headrace-alerts.test.yml", {"max without": "sum without"}, "HeadraceWorkerRestarting"),
    ],
)
def test_prometheus(promtool, tmp_path, command, flaw, word):
    result = promtool(*command.split())
    assert result.returncode == 0 and "WARNING" not in result.stdout, result.stdout
    (tmp_path / "headrace-alerts.yml").write_text(shipped("prometheus/headrace-alerts.yml", flaw))
    assert rejects(promtool(*command.split()), word)


def test_the_dashboards_queries_parse(promtool, tmp_path):
    def check(changes):
        panels = json.loads(shipped("grafana/headrace.json", changes))["panels"]
        targets = [target for panel in panels for target in panel["targets"]]
        rules = [{"record": f"query{number}", "expr": target["expr"]} for number, target in enumerate(targets)]
        (tmp_path / "queries.yml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
        return promtool("check", "rules", "queries.yml")

    result = check({"$__rate_interval": "1m"})
    assert result.returncode == 0, result.stdout
    assert rejects(check({"$__rate_interval": "soon"}), "parse error")


def test_every_supervisor_waits_out_the_drain():
    drain_s = int(assignments(shipped("systemd/headrace.env"))["HEADRACE_DRAIN_TIMEOUT"])
    for name in ("gateway", "engine"):
        assert int(assignments(unit(name))["TimeoutStopSec"]) == drain_s + 15
        service = yaml.safe_load(shipped("compose.yaml"))["services"][name]
        assert service["stop_grace_period"] == f"{int(service['environment']['HEADRACE_DRAIN_TIMEOUT']) + 15}s"
    drain_s = int(yaml.safe_load(shipped("kubernetes/settings.yaml"))["data"]["HEADRACE_DRAIN_TIMEOUT"])
    pause_s = int(pod("gateway")["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod("gateway")["terminationGracePeriodSeconds"] == pause_s + drain_s + 15
    assert pod("engine")["terminationGracePeriodSeconds"] == drain_s + 15


def test_every_variable_is_a_setting():
    texts = [path.read_text() for path in DEPLOY.rglob("*") if path.suffix in (".env", ".service", ".yaml")]
    names = {name.lower() for text in texts for name in re.findall(r"HEADRACE_([A-Z_]+)", text)}
    assert names - set(Settings.__struct_fields__) == {"api_key"}  # Compose's own, for the gateways and Prometheus


@pytest.mark.full
def test_the_images_context_builds_the_whole_package(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    names = re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    assert run("cp", "-a", "--parents", *names, context, cwd=REPOSITORY).returncode == 0
    result = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, context)
    assert result.returncode == 0, result.stdout
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {Path(name).parts[1] for name in wheel.namelist() if name.startswith("headrace/")}
    assert packed == {path.name for path in (REPOSITORY / "src" / "headrace").iterdir()} - {"__pycache__"}
