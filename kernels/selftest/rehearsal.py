"""The self-test's calls without its verdicts, for a back end that only notes which kernels they need."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from headrace.kernels.bfloat16_matmuls import multiplier_of
from headrace.kernels.interface import Kernels
from headrace.kernels.selftest.bfloat16 import check_bfloat16
from headrace.kernels.selftest.run import CHECKS, kernels_in_use
from headrace.kernels.selftest.shapes import Shapes
from headrace.kernels.selftest.trial import Disagreement, Trial


class _Unjudged(Trial):
    """Lets a check go on to its other shapes and formats, though no output is ever written."""

    def expect_close(self, *args: object, **options: object) -> None:
        pass


def rehearse_checks(kernels: Kernels[Any, Any], shapes: Shapes, only: Collection[str] | None = None) -> None:
    checks = [CHECKS[name] for name in (kernels_in_use(shapes) if only is None else only)]
    if only is None and multiplier_of(kernels):
        checks.append(check_bfloat16)
    for check in checks:
        with suppress(Disagreement):
            check(_Unjudged(kernels, kernels), shapes)
