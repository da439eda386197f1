"""Where each run begins: `python -m leakscope._fix.inside FOLDER`."""

import sys
from pathlib import Path

from leakscope._fix.inside.start import main

if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
