"""Real deaths on the host: shared memory, descriptors, a killed worker and memory itself."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import leakscope

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")

EXAMPLES = Path(__file__).parents[2] / "examples"
FEW_FILES = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"]
LOADER = """
import os, signal, sys, time, torch, leakscope
from torch.utils.data import DataLoader, Dataset

torch.multiprocessing.set_start_method("fork")  # these scripts have no main guard

class Frames(Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        return torch.ones(1 << 18)
"""


@pytest.fixture(scope="module")
def small_shm():
    """A prefix that gives a command a /dev/shm of its own, of 32 MiB, as a container would."""
    mount = 'mount -t tmpfs -o size=32m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return prefix


def run(folder, *argv, prefix=()):
    command = [*prefix, sys.executable, "-m", "leakscope", "run", "-o", "job.leaks", *argv]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)
    assert "leakscope: warning" not in done.stderr, done.stderr
    report = leakscope.load(folder / "job.leaks").to_dict()
    print(json.dumps(report["failure"], indent=1), done.stderr[-3000:])
    return done, report


def fail(folder, source, prefix=(), flags=()):
    (folder / "job.py").write_text(LOADER + textwrap.dedent(source))
    done, report = run(folder, *flags, "job.py", prefix=prefix)
    assert done.returncode != 0
    return report["failure"]


def test_kept_batches_fill_shared_memory(tmp_path, small_shm):
    done, report = run(tmp_path, EXAMPLES / "shared_memory.py", "--steps", "400", prefix=small_shm)
    failure = report["failure"]
    assert (done.returncode, failure["kind"], failure["reason"]) == (1, "shared-memory", "leak")
    assert "(32.0 MiB)" in failure["cause"]
    assert "audit[*]" in failure["cause"]


def test_kept_batches_use_up_descriptors(tmp_path):
    _, report = run(tmp_path, EXAMPLES / "shared_memory.py", prefix=FEW_FILES)
    failure = report["failure"]
    assert (failure["kind"], failure["reason"]) == ("open-files", "leak")
    assert "(limit 128)" in failure["cause"]
    assert "audit[*]" in failure["cause"]


def test_the_repaired_example_is_clean_with_its_numpy_indexing(tmp_path):
    done, report = run(tmp_path, EXAMPLES / "shared_memory.py", "--fixed", prefix=FEW_FILES)
    assert (done.returncode, report["failure"], report["verdict"]) == (0, None, "clean")


def test_batches_in_flight_that_never_fitted(tmp_path, small_shm):
    source = """
    loader = DataLoader(Frames(), batch_size=8, num_workers=2, prefetch_factor=4)
    for batch in loader:
        time.sleep(0.2)
    """
    failure = fail(tmp_path, source, small_shm)
    assert (failure["kind"], failure["reason"]) == ("shared-memory", "never-fitted")
    assert "8 batches" in failure["cause"]


def test_files_left_open_are_not_blamed_on_batches(tmp_path):
    source = """
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for step in range(500):
        os.open(os.devnull, os.O_RDONLY)
        optimizer.step()
    """
    failure = fail(tmp_path, source, FEW_FILES, ["-o", "job.html"])
    assert (tmp_path / "job.html").exists()
    assert (failure["kind"], failure["reason"]) == ("open-files", "leak")
    assert "files or sockets are left open" in failure["cause"]


def test_a_killed_worker_is_tied_to_its_growth(tmp_path):
    source = """
    class Cached(Frames):
        def __init__(self):
            self.cache = {}
        def __getitem__(self, index):
            if index == 150:
                os.kill(os.getpid(), signal.SIGKILL)  # as the kernel would
            self.cache[index] = torch.ones(1 << 18)
            return torch.ones(1)

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    loader = DataLoader(Cached(), num_workers=1)
    for batch in loader:
        optimizer.step()
        time.sleep(0.005)
    """
    failure = fail(tmp_path, source)
    assert (failure["kind"], failure["reason"]) == ("worker-killed", "leak")
    assert "cache" in failure["cause"]


def test_a_worker_that_dies_while_the_reports_are_written_costs_none(tmp_path):
    source = """
    def kill_at_the_page(event, arguments):
        if event == "import" and arguments[0] == "jinja2" and workers:
            os.kill(workers.pop().pid, signal.SIGKILL)
            time.sleep(1)

    batches = iter(DataLoader(Frames(), num_workers=1))
    workers = list(batches._workers)
    next(batches)
    sys.addaudithook(kill_at_the_page)
    raise ConnectionResetError
    """
    (tmp_path / "job.py").write_text(LOADER + textwrap.dedent(source))
    done, _ = run(tmp_path, "-o", "job.html", "job.py")
    assert done.returncode == 1 and "is killed by signal" in done.stderr
    assert (tmp_path / "job.html").read_text().rstrip().endswith("</html>")


def test_a_worker_that_dies_of_full_shared_memory_and_does_not_say_so(tmp_path, small_shm):
    source = """
    kept, optimizer = [], torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    for _ in range(60):
        kept.append(torch.ones(1 << 17).share_memory_())
        optimizer.step()
    raise RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly")
    """
    failure = fail(tmp_path, source, small_shm)
    assert (failure["kind"], failure["reason"]) == ("shared-memory", "leak")
    assert "kept[*]" in failure["cause"]


def test_a_leak_that_exhausts_the_address_space(tmp_path):
    source = """
    import resource, psutil
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    optimizer.step()
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (600 << 20), -1))
    kept = []
    for step in range(500):
        kept.append(torch.ones(2 << 20))
        optimizer.step()
    """
    failure = fail(tmp_path, source)
    assert (failure["kind"], failure["reason"]) == ("host-oom", "leak")
    assert "kept[*]" in failure["cause"]


def test_sigkill_leaves_the_leak_in_the_run_file(tmp_path):
    source = """
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    kept = []
    for step in range(100):
        kept.append(torch.ones(1 << 19))
        optimizer.step()
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)
    """
    failure = fail(tmp_path, source)
    assert failure["kind"] == "killed"
    assert "kept[*]" in failure["cause"]


def test_the_bad_index_example_and_its_repair(tmp_path):
    done, report = run(tmp_path, "--guard", EXAMPLES / "bad_index.py")
    failure = report["failure"]
    assert (done.returncode, failure["kind"], failure["step"]) == (1, "index-range", 41)
    assert failure["cause"] == "model.tokens got index 50257 at [3, 17]; it has 50257 rows."
    done, report = run(tmp_path, "--guard", EXAMPLES / "bad_index.py", "--fixed")
    assert (done.returncode, report["failure"], report["verdict"]) == (0, None, "clean")
