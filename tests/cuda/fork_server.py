"""Imports torch once, then forks a child for each request, so that each starts with CUDA cold.

`conftest.py` writes the path of a pickled request to stdin and reads back the child's exit status.
"""

import atexit
import builtins
import gc
import importlib.util
import marshal
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import traceback
import types
from pathlib import Path

import _pytest.assertion.rewrite
import torch
import torch._dynamo  # the first optimizer imports it


def serve():
    """Returns only in a child, with the folder of its request."""
    while line := sys.stdin.readline():
        if not (pid := os.fork()):
            return Path(line.rstrip("\n"))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def call(folder, file, code, cells, defaults, args):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # The code comes from pytest, whose rewritten asserts use these two names. Nothing is traced on
    # Python 3.10 under a function that calls `vars`.
    module.__dict__.update({"@py_builtins": builtins, "@pytest_ar": _pytest.assertion.rewrite})
    closure = tuple(map(types.CellType, cells))
    value = types.FunctionType(marshal.loads(code), module.__dict__, None, defaults, closure)(*args)
    (folder / "value").write_bytes(pickle.dumps(value))


def main():
    # The tests' programs have no guard for `__main__`. Those for another start method name it.
    default = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    folder = serve()
    torch.set_num_threads(1)  # rebuilds torch's pool after the fork, before threads can race to
    request = pickle.loads((folder / "request").read_bytes())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.path[0] = request["cwd"]
    signal.alarm(request["timeout"])
    # Or Python's last collections spend a second on torch's modules. A newer Triton would complain.
    if torch.__version__ < "2.15" or "triton" not in sys.modules:
        atexit.register(gc.freeze)
    if argv := request.get("argv"):
        if argv[0] == "-m":
            sys.argv = argv[1:]
            runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = argv
            runpy.run_path(os.path.abspath(argv[0]), run_name="__main__")
        return
    status = 0
    try:
        call(folder, *request["call"])
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
