"""`for i in steps(start, stop, step)`: a kernel's loop over bounds that are known only when it runs."""

from collections.abc import Iterator

import triton
import triton.language as tl


def _interpreted_steps(start: tl.tensor, stop: tl.tensor, step: tl.tensor) -> Iterator[tl.tensor]:
    """Triton 3.6's interpreter makes a bound an int in a way that NumPy 2.4 refuses. Comparing needs no int."""
    while start < stop:
        yield start
        start = start + step


steps = _interpreted_steps if triton.knobs.runtime.interpret else tl.range
