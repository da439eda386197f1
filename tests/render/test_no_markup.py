"""Sentences from capture and analysis go into every format, so they carry the markup of none."""

import ast
import json
import sys
from pathlib import Path

import pytest

import leakscope

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PACKAGE = Path(leakscope.__file__).parent
SOURCES = ("_analysis", "_capture")


def strings(path):
    if path.suffix != ".py":
        parse = tomllib.loads if path.suffix == ".toml" else json.loads
        return [json.dumps(parse(path.read_text(encoding="utf-8")))]
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
    filters = (n for n in nodes if isinstance(n, ast.Call) and "WarningFilter" in ast.dump(n.func))
    docstrings |= {id(pattern) for call in filters for pattern in call.args}  # torch's own words
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if id(node) not in docstrings
    ]


def test_no_sentence_has_a_backtick():
    files = [path for name in SOURCES for path in (PACKAGE / name).rglob("*.*")]
    files = [path for path in files if path.suffix in (".py", ".toml", ".json")]
    assert len(files) > 100
    assert [path.name for path in files if any("`" in text for text in strings(path))] == []


@pytest.mark.parametrize("suffix", [".txt", ".json", ".md"])
def test_nor_does_a_post_mortem(recorded, tmp_path, suffix):
    text = recorded("out_of_memory").save(tmp_path / f"r{suffix}").read_text()
    assert "empty_cache() will not help" in text
    assert ("\\`" if suffix == ".md" else "`") not in text
