import pytest

from headrace.bridge.errors import InvalidSettings
from headrace.bridge.settings import Settings
from headrace.bridge.shared.runtime_dir import EngineDir


def test_overrides_tell_engines_apart_by_their_values_alone(tmp_path, monkeypatch):
    def engine_dir(overrides):
        return EngineDir.of(Settings.load({"runtime_dir": tmp_path, "config_overrides": overrides}))

    plain = engine_dir(None)
    monkeypatch.setenv("HEADRACE_CONFIG_OVERRIDES", '{"b": {"y": 1, "x": null}, "a": 2}')
    assert (
        engine_dir(None)
        == engine_dir({"a": 2, "b": {"x": None, "y": 1}})
        != engine_dir({"a": 3, "b": {"x": None, "y": 1}})
    )
    assert engine_dir(None) != engine_dir({}) == plain


@pytest.mark.parametrize("overrides", ["{'a': 1}", "[1]", {"a": object()}])
def test_overrides_must_be_a_json_object(overrides):
    with pytest.raises(InvalidSettings, match=r"^config_overrides"):
        Settings.load({"config_overrides": overrides})
