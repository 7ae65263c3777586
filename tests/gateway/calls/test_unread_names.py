"""A HEADRACE_* name that nothing reads draws a warning, and never a refusal."""

import json
import os

import pytest
from click.testing import CliRunner
from flask import Flask

from headrace import Headrace, cli, create_app
from headrace.bridge.settings import Settings
from headrace.engine.daemon import process
from headrace.gateway.serve.app import build_app
from headrace.testing import ScriptedTransport

TYPO = "Ignoring 'HEADRACE_API_KEY', which is not a setting; the nearest is HEADRACE_API_KEYS"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
        monkeypatch.delenv(name)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    "start",
    [
        lambda transport: Headrace(Flask(__name__), transport=transport),
        lambda transport: Headrace(transport=transport).generate("Hi"),
        lambda transport: create_app("owner/a", "owner/b", transport=transport).test_client().get("/live"),
    ],
    ids=["extension", "script", "create_app"],
)
def test_a_misspelt_variable_is_named_once_with_the_nearest_and_without_its_value(monkeypatch, caplog, start):
    monkeypatch.setenv("HEADRACE_API_KEY", "secret")
    monkeypatch.setenv("HEADRACE_MAX_WAITING", "5")
    start(ScriptedTransport("ok"))
    assert warnings_in(caplog) == [TYPO]


def test_the_engine_command_warns_in_its_log_format(monkeypatch):
    monkeypatch.setattr(process, "run_foreground", lambda settings: 0)
    env = {"HEADRACE_API_KEY": "secret", "HEADRACE_API_KEYS": "for the gateway"}
    result = CliRunner().invoke(cli.main, ["engine", "--log-format", "json"], env=env)
    assert (result.exit_code, json.loads(result.output)["message"]) == (0, TYPO)


def test_serve_has_no_named_extensions_and_knows_its_flags(monkeypatch, caplog):
    monkeypatch.setenv("HEADRACE_DEFAULT_MODEL", "owner/a")
    monkeypatch.setenv("HEADRACE_PORT", "9000")
    build_app([Settings()], ScriptedTransport())
    port, model = warnings_in(caplog)
    assert "HEADRACE_DEFAULT_MODEL" in model and port.endswith("the flag --port")


def test_a_named_extensions_keys_are_judged_once_the_app_has_all_its_extensions(caplog):
    app = Flask(__name__)
    app.config.update(HEADRACE_SMALL_MODEL="owner/small", HEADRACE_SMAL_API_KEYS="secret", HEADRACE_MODEL="owner/a")
    for name in ("headrace", "small"):
        Headrace(app, name=name, transport=ScriptedTransport())
    assert warnings_in(caplog) == []
    app.test_client().get("/"), app.test_client().get("/")
    (warning,) = warnings_in(caplog)
    assert "'HEADRACE_SMAL_API_KEYS'" in warning and warning.endswith("HEADRACE_SMALL_API_KEYS")


def test_a_named_extension_alone_does_not_read_the_plain_keys(monkeypatch, caplog):
    monkeypatch.setenv("HEADRACE_API_KEYS", "secret")
    app = Flask(__name__)
    Headrace(app, name="small", transport=ScriptedTransport())
    app.test_client().get("/")
    (warning,) = warnings_in(caplog)
    assert warning.endswith("the nearest is HEADRACE_SMALL_API_KEYS")


def test_kubernetes_service_links_take_one_line_and_odd_names_stay_text(monkeypatch, caplog):
    links = ("SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP", "PORT_8000_TCP_PORT")
    names = [f"{service}_{link}" for service in ("HEADRACE", "HEADRACE_REDIS") for link in links]
    for name in (*names, "HEADRACE_\nforged"):
        monkeypatch.setenv(name, "tcp://127.0.0.1:8000")
    assert create_app(transport=ScriptedTransport()).test_client().get("/health").status_code == 200
    kubernetes, odd = warnings_in(caplog)
    assert kubernetes.endswith(", ".join(sorted(names))) and "\n" not in odd
