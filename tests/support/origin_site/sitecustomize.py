"""Has a process note which copy of headrace it imported, in a file named by its pid.

Python imports this at start-up from PYTHONPATH.
"""

import os
import runpy
from pathlib import Path


def note_origin(package):
    Path(os.environ["TEST_ORIGINS"], str(os.getpid())).write_text(package.__file__)


hooks = runpy.run_path(str(Path(__file__).parents[1] / "import_hooks.py"))
hooks["after_import"]("headrace", note_origin)
