"""An app's own route wins over ours of the same path, so that a route which we add never takes one over."""

from collections.abc import Iterable
from functools import cached_property

from flask.blueprints import BlueprintSetupState
from werkzeug.routing import Map, Rule

# Apps rely on these going by the order of registration, as Flask's routes do.
_BY_ORDER = "/health /status /v1/completions /v1/chat/completions /v1/models /v1/jobs /v1/files /v1/batches"


class _UnlessTaken(set[str]):
    """A rule's methods. The router asks `in`, and on a no tries the next rule for that path."""

    def __init__(self, methods: Iterable[str], path: str, url_map: Map) -> None:
        super().__init__(methods)
        self._path = path
        self._url_map = url_map

    @cached_property
    def _taken(self) -> set[str]:
        """Flask takes no further routes after the first request."""
        rules = [rule for rule in self._url_map.iter_rules() if rule.rule == self._path]
        return {method for rule in rules if not isinstance(rule.methods, _UnlessTaken) for method in rule.methods or ()}

    def __contains__(self, method: object) -> bool:
        return super().__contains__(method) and method not in self._taken


def give_way(rule: Rule) -> None:
    rule.methods = _UnlessTaken(rule.methods or (), rule.rule, rule.map)


def give_way_to_the_app(state: BlueprintSetupState) -> None:
    """To be recorded after a blueprint's last route."""
    own = f"{state.name_prefix}.{state.name}.".lstrip(".")
    by_order = tuple((state.url_prefix or "").rstrip("/") + path for path in _BY_ORDER.split())
    for rule in state.app.url_map.iter_rules():
        if rule.endpoint.startswith(own) and not rule.rule.startswith(by_order):
            give_way(rule)
