"""Patching a module in a process that may never import it."""

import importlib.util
import sys


def after_import(name, patch):
    """Call `patch` with the module: now if it is there, and otherwise as soon as it has been imported."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    def __init__(self, name, patch):
        self._name, self._patch = name, patch
        self._is_asking = False

    def find_spec(self, name, path, target=None):
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        spec = importlib.util.find_spec(name)
        self._is_asking = False
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
