"""An app that serves the API and nothing else."""

import logging
from typing import Any

from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from headrace.bridge.errors import Unavailable
from headrace.gateway.extension import Headrace
from headrace.gateway.responses import error_body, json_response

logger = logging.getLogger("headrace")


def create_app(**settings: Any) -> Flask:
    """For `gunicorn -k gevent 'headrace:create_app()'`. The engine starts loading, and /health says when it is up."""
    app = Flask(__name__, static_folder=None)
    llm = Headrace(app, **settings)
    app.register_blueprint(llm.blueprint)
    app.register_error_handler(HTTPException, _http_error_as_json)
    try:
        llm.start(wait=False)
    except Unavailable as error:
        logger.warning("Serving without an engine for now: %s", error)
    return app


def _http_error_as_json(error: HTTPException) -> Response:
    status = error.code or 500
    code = error.name.lower().replace(" ", "_")
    response = json_response(error_body(error.description or error.name, status, code), status)
    response.headers.extend((name, value) for name, value in error.get_headers() if name != "Content-Type")
    return response
