"""The public surface. Programs are written against it, so these lists may grow and never shrink."""

import dataclasses
import inspect
import re

import pytest

import leakscope
from leakscope._api import Settings
from leakscope._cli.parser import parse
from leakscope._render.data import FINDING_FIELDS

SETTINGS = {
    "out": None,
    "snapshot_every": 5,
    "quiet": True,
    "ignore": ["cache"],
    "guard": False,
    "budget": 0.02,
    "threshold": 1024,
    "packages": ["ours"],
    "profile_lines": ["Net.forward"],
}
FLAGS = {
    "run": "-o --steps --fail-on-leak --ignore --guard --snapshot-every --budget --threshold "
    "--package --profile-lines --step-at --no-children --quiet",
    "report": "-o --follow",
    "compare": "-o --fail-on-leak",
    "attach": "-o --seconds --steps --fail-on-leak",
    "explain": "--json",
    "demo": "",
}
FLAGS["fix"] = FLAGS["run"] + " --apply"


def members(cls):
    public = {name: value for name, value in vars(cls).items() if not name.startswith("_")}
    return {
        name: list(inspect.signature(value).parameters)[1:] if callable(value) else None
        for name, value in public.items()
    }


def test_the_names():
    names = ["Finding", "LeakscopeError", "Note", "Report", "Scope", "__version__", "load", "watch"]
    assert leakscope.__all__ == names
    assert all(hasattr(leakscope, name) for name in names)
    assert list(inspect.signature(leakscope.load).parameters) == ["path"]


def test_the_arguments_of_watch():
    assert set(Settings.__annotations__) == set(SETTINGS)
    assert isinstance(leakscope.watch(**SETTINGS), leakscope.Scope)


def test_a_scope():
    assert members(leakscope.Scope) == {
        "steps": ["iterable"],
        "step": [],
        "end_epoch": [],
        "phase": ["name"],
        "close": [],
        "latest": None,
        "paths": None,
        "report": None,
    }


def test_a_report():
    assert members(leakscope.Report) == {
        "verdict": None,
        "findings": None,
        "notes": None,
        "accounts": None,
        "step_unit": None,
        "processes": None,
        "to_dict": [],
        "to_pandas": ["table"],
        "save": ["path"],
        "assert_clean": [],
    }


def test_the_fields_of_findings_and_notes():
    fields = """kind device ranks holder bytes_per_step bytes_held stored_at stored_in_library fix
        patch fingerprint summary stored_observed called_from made_at other_holders keeps basis
        caveats first_step last_step host_bytes_held steps_left seconds_left bytes_per_second
        pids bytes_in_all"""
    assert list(FINDING_FIELDS) == fields.split()
    assert set(FINDING_FIELDS) <= {field.name for field in dataclasses.fields(leakscope.Finding)}
    assert [field.name for field in dataclasses.fields(leakscope.Note)] == [
        "kind",
        "text",
        "holder",
    ]


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    listed = re.findall(r"^  (--?[a-z][a-z-]*)", capsys.readouterr().out, re.MULTILINE)
    assert set(listed) - {"-h"} == set(FLAGS[command].split())
