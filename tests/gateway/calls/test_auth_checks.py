"""Which apps a check of `@llm.authenticate` guards."""

import functools

import pytest
from flask import Flask

from headrace import Headrace
from headrace.testing import ScriptedTransport


@pytest.fixture
def llm():
    return Headrace(transport=ScriptedTransport("ok"))


def create_app(llm, before=lambda: None, after=lambda: None):
    app = Flask(__name__)
    before()
    llm.init_app(app)
    app.register_blueprint(llm.blueprint)
    after()
    return app


def refuse():
    return False


def guarded(*apps):
    return [{200: False, 401: True}[app.test_client().get("/v1/models").status_code] for app in apps]


def at_module_level(llm):
    exec("llm.authenticate(refuse)", {"llm": llm, "refuse": refuse})


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_factorys_check_guards_its_own_app_alone(llm, when):
    earlier = create_app(llm)
    own = create_app(llm, **{when: lambda: llm.authenticate(refuse)})
    assert guarded(earlier, own, create_app(llm)) == [False, True, False]


def test_each_app_runs_its_own_check_and_the_common_one_once(llm, caplog):
    calls = []
    llm.authenticate(lambda: calls.append("all") or True)
    apps = [create_app(llm, after=lambda n=n: llm.authenticate(lambda: calls.append(n) or True)) for n in range(3)]
    assert guarded(*apps) == [False] * 3
    assert (calls, caplog.messages) == (["all", 0, "all", 1, "all", 2], [])


def test_a_check_at_module_level_guards_all_apps(llm):
    earlier = create_app(llm)
    at_module_level(llm)
    assert guarded(earlier, create_app(llm)) == [True, True]


def test_a_module_that_only_the_first_run_of_a_factory_imports_guards_all_apps(llm):
    first = create_app(llm, after=lambda: at_module_level(llm))
    assert guarded(first, create_app(llm)) == [True, True]


def test_a_function_with_several_apps_guards_them_all(llm):
    apps = [create_app(llm), app := create_app(llm)]
    llm.authenticate(refuse)
    assert guarded(apps[0], app, create_app(llm)) == [True] * 3


def test_a_function_that_goes_on_to_make_more_apps_guards_those_too(llm):
    first = create_app(llm)
    llm.authenticate(refuse)
    assert guarded(first, create_app(llm)) == [True, True]


@pytest.mark.parametrize("has_extension", [False, True])
def test_an_app_that_is_only_lying_around_does_not_take_the_check(llm, has_extension):
    unrelated = create_app(llm) if has_extension else Flask("unrelated")
    client = create_app(llm).test_client()
    llm.authenticate(refuse)
    assert client.get("/v1/models").status_code == 401 and client.application is not unrelated


def test_an_app_with_the_blueprint_alone_gets_every_check(llm):
    create_app(llm, after=lambda: llm.authenticate(refuse))
    bare = Flask("bare")
    bare.register_blueprint(llm.blueprint)
    assert guarded(bare) == [True]


def test_an_app_that_goes_without_anothers_check_says_so_once(llm, caplog):
    first, second = create_app(llm, after=lambda: llm.authenticate(refuse)), create_app(llm)
    assert guarded(first, second, second) == [True, False, False]
    (warning,) = caplog.messages
    assert "does not guard" in warning and "module level" in warning


def test_a_check_from_a_helper_that_runs_once_is_missed_aloud_beside_the_apps_own(llm, caplog):
    register_once = functools.cache(lambda: llm.authenticate(refuse))
    apps = [create_app(llm, register_once, lambda: llm.authenticate(lambda: True)) for _ in range(2)]
    assert guarded(*apps) == [True, False]
    (warning,) = caplog.messages
    assert warning.startswith("The check refuse does not guard")
