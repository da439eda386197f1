import json
import os
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import module_shell, shell

__all__ = ["module_shell", "shell"]

TRAIN = """
    import atexit, gc, sys
    atexit.register(gc.freeze)  # Python's last collections spend a second on torch's modules
    import torch

    def work(steps=60):
        model = torch.nn.Linear(64, 256)
        for _ in range(steps):
            with torch.no_grad():
                output = model(torch.ones(256, 64))
            outputs.append(output if "leaky" in sys.argv else 0.0)

    outputs = []
    if __name__ == "__main__":
        work()
"""


@pytest.fixture(autouse=True)
def _python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def watch(shell, request):
    """`leakscope run` beside `train.py`, which keeps 256 KiB a step if told `leaky`.

    A script that is `forked` starts with torch imported.
    """
    shell.write("train.py", TRAIN)

    def run(*words, forked=False, **options):
        words = ["run", "-o", "report.json", "-o", "run.leaks", *map(str, words)]
        if forked:
            forker = request.getfixturevalue("forker")
            done = forker.run(shell.folder, argv=["-m", "leakscope", *words])
        else:
            done = shell.leakscope(*words, **options)
        assert "leakscope: warning" not in done.stderr
        done.report = json.loads((shell.folder / "report.json").read_text())
        return done

    return run
