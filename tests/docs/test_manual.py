"""The manual's commands run, and print what it says.

On a page, a `sh` block is run, line by line, beside a copy of `examples/`. A line that ends in
`# exits N` must exit so. A `text` block is what the last `sh` block printed, but for its figures
and the lines left out as `...`. A `python` block that opens with `# NAME.py` is saved as that file.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from leakscope._cli.parser import parse

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIGURE = re.compile(r"\d[\d,.]*(?: ?(?:[KMG]iB|B|ms|s|min|h|days)\b)?")


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    return [(one.info, one.content) for one in tokens(page) if one.type == "fence"]


def gist(text):
    return FIGURE.sub("#", " ".join(text.split()))


def run(line, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-c", line],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    status = re.search(r"# exits (\d+)$", line)
    assert done.returncode == (int(status[1]) if status else 0), f"{line}\n{done.stdout}"
    assert "leakscope: warning" not in done.stdout
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "sh" in dict(blocks(page))], ids=lambda page: page.stem
)
def test_the_commands_of_a_page(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = ""
    for language, content in blocks(page):
        if language == "python" and (name := re.match(r"# (\w+\.py)\n", content)):
            (tmp_path / name[1]).write_text(content)
        elif language == "sh":
            printed = "".join(run(line, tmp_path) for line in content.splitlines())
        elif language == "text":
            for line in content.splitlines():
                assert gist(line) == "..." or gist(line) in gist(printed), printed


def test_the_example_of_the_api(forker, tmp_path):
    done = forker.script(tmp_path, blocks(ROOT / "docs" / "api.md")[0][1])
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "predict.md").read_text().startswith("### LEAK")


def anchors(page):
    found = tokens(page)
    titles = (found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    inline = (child for one in tokens(page) for child in one.children or ())
    for link in filter(None, (one.attrs.get("href") or one.attrs.get("src") for one in inline)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert "://" in link or target.exists(), link
        assert "://" in link or not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) < 15_000


@pytest.mark.parametrize("command", ["run", "fix", "report", "compare", "explain"])
def test_every_flag_is_in_the_manual(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    flags = set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE))
    manual = (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")
    assert flags and {flag for flag in flags if flag not in manual} == set()
