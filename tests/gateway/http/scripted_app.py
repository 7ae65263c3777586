"""`headrace serve`'s app, and a host app with a hook that reads bodies. Neither needs a model."""

from flask import Flask, request

from headrace import Headrace, create_app
from headrace.gateway.http.upload import Upload
from headrace.testing import ScriptedTransport

own = create_app(transport=ScriptedTransport("ok"))

host = Flask(__name__)
# A request with a priority is accepted, and never gets a token.
llm = Headrace(host, transport=ScriptedTransport(lambda asked: [...] if asked.priority else "ok"))
# Stands in for /v1/files, which needs Redis.
llm.blueprint.add_url_rule("/upload", "upload", lambda: str(sum(map(len, Upload().chunks()))), methods=["POST"])
host.register_blueprint(llm.blueprint)


@host.before_request
def read_if_asked():
    if "X-Read-First" in request.headers:
        request.get_data()
