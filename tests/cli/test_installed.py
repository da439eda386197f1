"""The distribution, installed outside the checkout, runs the demo."""

import shutil
import site
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.reach.conftest import TRAIN

ROOT = Path(__file__).parents[2]


def wheel(shell, source):
    built = shell.python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    assert built.returncode == 0, built.stdout + built.stderr
    [file] = shell.folder.glob("dist/torch_leakscope-*.whl")
    return file


def git_url(shell, source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], ["-c", "commit.gpgsign=false", "commit", "-m", "test"]):
        shell.run(*git, *words).check_returncode()
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_demo_runs_from_an_installed_copy(shell, requirement):
    source, prefix = shell.folder / "source", shell.folder / "environment"
    shutil.copytree(ROOT / "leakscope", source / "leakscope")
    for name in ("pyproject.toml", ".gitignore", "README.md"):
        shutil.copy(ROOT / name, source)
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": prefix}))
    # Borrows torch and pip. The borrowed folder's .pth files, one of which names the checkout,
    # are not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    pip = (prefix / "bin" / "python", "-m", "pip", "install", *offline)
    installed = shell.run(*pip, requirement(shell, source))
    assert installed.returncode == 0, installed.stderr
    shutil.rmtree(source)

    done = shell.run(prefix / "bin" / "leakscope", "demo")
    assert done.returncode == 0, done.stderr
    assert "leakscope: warning" not in done.stderr
    assert "agent.replay[*][1]" in done.stdout
    assert "agent.replay.append((state, action))" in done.stdout
    assert "agent.replay" in (shell.folder / "reports" / "demo.html").read_text()
    assert (shell.folder / "reports" / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert (packages / "leakscope" / "py.typed").exists()
    assert "environment/lib" in (shell.folder / "reports" / "demo.leaks").read_text()

    # Only the installed .pth file can reach a Python whose PYTHONPATH was replaced. Nothing is
    # written to the environment, so it may be read-only.
    before = {path: path.stat().st_mtime_ns for path in prefix.rglob("*")}
    shell.write("train.py", TRAIN)
    command = ("env", "PYTHONPATH=.", prefix / "bin" / "python", "train.py", "leaky")
    done = shell.run(prefix / "bin" / "leakscope", "run", "--fail-on-leak", *command)
    assert done.returncode == 3 and "outputs[*]" in done.stderr, done.stderr
    assert {path: path.stat().st_mtime_ns for path in prefix.rglob("*")} == before

    shell.run(*pip[:3], "uninstall", "--yes", "torch-leakscope").check_returncode()
    assert not list(prefix.rglob("*leakscope*"))
