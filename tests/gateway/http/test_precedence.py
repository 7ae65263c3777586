import pytest
from flask import Blueprint, Flask, abort

from headrace import Headrace, create_app
from headrace.testing import ScriptedTransport


@pytest.mark.parametrize("path", ["/", "/live", "/metrics", "/openapi.json"])
def test_a_route_added_to_create_app_wins(path):
    app = create_app(transport=ScriptedTransport())

    @app.get(path)
    def live():
        return "mine"

    assert app.test_client().get(path).text == "mine"


def test_the_pages_files_leave_an_apps_own_pages_alone():
    app = create_app(transport=ScriptedTransport())
    app.add_url_rule("/page/<slug>", "own", lambda slug: slug)
    assert app.test_client().get("/page/about").text == "about"


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_host_apps_route_keeps_its_guards_and_only_its_methods(prefix):
    app, own = Flask(__name__), Blueprint("own", __name__)
    app.register_blueprint(Headrace(app, transport=ScriptedTransport()).blueprint, url_prefix=prefix)
    own.before_request(lambda: abort(403))
    for path in ("/metrics", "/v1/messages", "/health"):
        own.add_url_rule(path, path, lambda: "mine")
    app.register_blueprint(own, url_prefix=prefix)
    client = app.test_client()
    assert client.get(f"{prefix}/metrics").status_code == 403
    assert client.post(f"{prefix}/v1/messages", json={}).json["type"] == "error"
    assert client.get(f"{prefix}/health").json == {"state": "ready"}
