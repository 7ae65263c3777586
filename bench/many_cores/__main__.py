"""`python bench/many_cores`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parent.parent)  # Python put the package's own folder there
    from many_cores.main import main

    main()
