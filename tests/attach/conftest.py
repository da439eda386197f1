import runpy
import shutil
import sys
from pathlib import Path

import pytest

from leakscope._cli import main

STRESS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/stress_attach.py"))


@pytest.fixture(scope="session", autouse=True)
def _needs_a_way_in():
    if sys.platform != "linux" or not (shutil.which("gdb") or hasattr(sys, "remote_exec")):
        pytest.skip("needs Linux and gdb")


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """Starts `target.py`. Leaving the block checks that it is as it was, with the same results."""
    return lambda *words, **how: STRESS["Target"](tmp_path_factory.mktemp("target"), *words, **how)


@pytest.fixture
def attach(tmp_path, monkeypatch, capsys):
    """The command's status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(["attach", *map(str, words)]), *capsys.readouterr())
