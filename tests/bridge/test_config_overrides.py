import pytest

from headrace.bridge.errors import InvalidSettings
from headrace.bridge.settings import Settings
from headrace.bridge.shared.runtime_dir import Home


def test_overrides_tell_engines_apart_by_their_values_alone(tmp_path, monkeypatch):
    def home(overrides):
        return Home.of(Settings.load({"runtime_dir": tmp_path, "config_overrides": overrides}))

    plain = home(None)
    monkeypatch.setenv("HEADRACE_CONFIG_OVERRIDES", '{"b": {"y": 1, "x": null}, "a": 2}')
    assert home(None) == home({"a": 2, "b": {"x": None, "y": 1}}) != home({"a": 3, "b": {"x": None, "y": 1}})
    assert home(None) != home({}) == plain


@pytest.mark.parametrize("overrides", ["{'a': 1}", "[1]", {"a": object()}])
def test_overrides_must_be_a_json_object(overrides):
    with pytest.raises(InvalidSettings, match=r"^config_overrides"):
        Settings.load({"config_overrides": overrides})
