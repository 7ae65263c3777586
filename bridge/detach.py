"""Become a command, in a session of its own and without the parent's descriptors. See `children.detached`.

usage: detach.py KEPT_DESCRIPTOR PROGRAM [ARGUMENT ...]
"""

import os
import sys

if __name__ == "__main__":
    kept = int(sys.argv[1])
    os.setsid()  # Ctrl-C is for the parent to act on
    os.closerange(3, kept)
    os.closerange(max(kept + 1, 3), os.sysconf("SC_OPEN_MAX"))
    os.execv(sys.argv[2], sys.argv[2:])
