import gc

import pytest
from flask import Flask

from headrace import Headrace
from headrace.testing import ScriptedTransport


@pytest.fixture
def make_app():
    """An app with the blueprint under /llm and scripted answers: returns its client, extension and transport."""

    def make(*answers, transport=None, **settings):
        app, transport = Flask(__name__), transport or ScriptedTransport(*answers)
        llm = Headrace(app, transport=transport, **settings)
        app.register_blueprint(llm.blueprint, url_prefix="/llm")
        return app.test_client(), llm, transport

    return make


@pytest.fixture
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()
