"""`compare` and `report --follow` on the folder of a distributed job."""

import json
import lzma
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from leakscope._cli import main

RUNS = Path(__file__).with_name("runs")


def write_job(folder, recorded_ranks):
    """Rank N gets the stored run of `recorded_ranks[N]`, of which rank 0 leaks."""
    folder.mkdir()
    for rank, source in enumerate(recorded_ranks):
        text = lzma.decompress((RUNS / f"distributed_ddp-rank{source}.leaks.xz").read_bytes())
        header, _, records = text.partition(b"\n")
        header = json.dumps(json.loads(header) | {"rank": rank, "job": f"job{rank}"}).encode()
        (folder / f"run-rank{rank}.leaks").write_bytes(header + b"\n" + records)
    return str(folder)


def test_two_folders_are_compared_rank_by_rank(tmp_path, capsys):
    leaking, fixed = write_job(tmp_path / "a", [1, 0]), write_job(tmp_path / "b", [1, 1])
    assert main(["compare", leaking, fixed, "--fail-on-leak"]) == 0
    assert capsys.readouterr().out.startswith("FIXED")
    assert main(["compare", fixed, leaking, "--fail-on-leak"]) == 3
    assert capsys.readouterr().out.startswith("REGRESSED")
    (tmp_path / "b" / "run-rank1.leaks").unlink()
    assert main(["compare", leaking, fixed]) == 0
    assert capsys.readouterr().out.startswith("INCONCLUSIVE")


def test_a_folder_is_followed_until_its_last_rank_ends(tmp_path):
    folder = write_job(tmp_path / "job", [0, 1])
    slow = Path(folder, "run-rank1.leaks")
    header, *records, end = slow.read_text().splitlines(keepends=True)
    me = {"pid": os.getpid(), "process_started": psutil.Process().create_time()}
    alive = json.loads(header) | me | {"host": socket.gethostname()}
    slow.write_text(json.dumps(alive) + "\n" + "".join(records))
    command = [sys.executable, "-m", "leakscope", "report", "--follow", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert "1 leak" in viewer.stdout.readline()
            assert viewer.poll() is None
        finally:
            with slow.open("a") as file:
                file.write(end)
        rest = viewer.stdout.read()
    assert viewer.returncode == 0
    assert "only rank 0, of 2 ranks" in rest
    assert "Still running" not in rest
