"""Starts leakscope in a Python of a watched command, then runs the sitecustomize that it hides."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
try:
    from leakscope._boot import start
except ImportError:  # another environment; the report lists it if it loads torch
    pass
else:
    start()

_ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _ours)
