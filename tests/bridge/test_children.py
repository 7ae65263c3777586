"""What a detached child keeps of its parent."""

import os
import subprocess
import sys

import pytest

from headrace.bridge.children import detached

REPORT = """if True:
    import os, sys
    print(os.getsid(0) == os.getpid(), *(os.path.exists(f"/proc/self/fd/{number}") for number in sys.argv[1:]))
"""


@pytest.mark.parametrize("kept", [None, 0, 1, 2])
def test_a_detached_child_has_its_own_session_and_only_the_kept_descriptor(kept):
    descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(3)]
    try:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        command = [sys.executable, "-c", REPORT, *map(str, descriptors)]
        command = detached(command) if kept is None else detached(command, descriptors[kept])
        output = subprocess.check_output(command, close_fds=False, text=True)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    assert output.split() == ["True", *(str(index == kept) for index in range(3))]
