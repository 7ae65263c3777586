"""The routes."""

import time
from typing import Any

import werkzeug
from flask import Blueprint, Response, request

from headrace.bridge.errors import HeadraceError
from headrace.gateway.auth import require_api_key, run_auth_hooks
from headrace.gateway.backends import Backends
from headrace.gateway.body import read_json_object
from headrace.gateway.completions import answer
from headrace.gateway.responses import error_response, json_response
from headrace.gateway.schemas import ChatBody, CompletionBody
from headrace.gateway.status import cause_of, describe_engines


def build_blueprint(name: str, backends: Backends) -> Blueprint:
    blueprint = Blueprint(name, __name__)
    blueprint.register_error_handler(HeadraceError, error_response)
    created = int(time.time())

    def model_card() -> dict[str, Any]:
        return {"id": backends.current().model_name, "object": "model", "created": created, "owned_by": "headrace"}

    def complete(schema: type[CompletionBody | ChatBody]) -> Response:
        backend = backends.current()
        backends.server_checks.check_worker_class(request.environ)
        return answer(backend, schema.parse(read_json_object(backend.settings.max_body_bytes)))

    @blueprint.before_request
    def guard() -> werkzeug.Response | None:
        api_keys = backends.current().settings.api_keys
        if not api_keys and not backends.auth_hooks:
            backends.server_checks.check_exposure(request.environ)
        # A browser's preflight carries no credentials, and Flask answers it without running the view.
        if request.method == "OPTIONS" or request.endpoint == f"{request.blueprint}.health":
            return None
        if api_keys:
            require_api_key(api_keys)
        return run_auth_hooks(backends.auth_hooks)

    @blueprint.post("/v1/completions")
    def completions() -> Response:
        return complete(CompletionBody)

    @blueprint.post("/v1/chat/completions")
    def chat_completions() -> Response:
        return complete(ChatBody)

    @blueprint.get("/v1/models")
    def models() -> Response:
        return json_response({"object": "list", "data": [model_card()]})

    @blueprint.get("/v1/models/<path:model_id>")
    def model(model_id: str) -> Response:
        return json_response(model_card())  # One model answers to any name.

    @blueprint.get("/health")
    def health() -> Response:
        try:
            engines = backends.current().transport.status()
        except HeadraceError as error:
            return _unhealthy("unreachable", error.message)
        if serving := next((engine for engine in engines if engine.is_serving), None):
            return json_response({"state": serving.state})
        if not engines:
            return _unhealthy("unreachable", "no engine is running")
        return _unhealthy(engines[0].state, cause_of(engines[0]))

    @blueprint.get("/status")
    def status() -> Response:
        return json_response(describe_engines(backends.current().transport.status()))

    return blueprint


def _unhealthy(state: str, cause: str) -> Response:
    response = json_response({"state": state, "cause": cause}, 503)
    response.headers["Retry-After"] = "1"
    return response
