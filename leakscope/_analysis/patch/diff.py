"""A unified diff that puts a method call after each of some expressions."""

from __future__ import annotations

from collections import defaultdict

from leakscope._model.records import Edit

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def unified_diff(changes: dict[Edit, str]) -> str | None:
    by_file: defaultdict[str, dict[tuple[object, ...], tuple[Edit, str]]] = defaultdict(dict)
    for edit, call in changes.items():
        if edit.file.startswith(("<", "..", "In[")) or "\n" in edit.file:
            return None  # a notebook's cell, or a name that patch would refuse
        by_file[edit.file][edit.start, edit.end] = edit, call
    try:
        return "".join(_file_diff(file, list(edits.values())) for file, edits in by_file.items())
    except KeyError:  # an edit outside the lines recorded with it
        return None


def _file_diff(file: str, changes: list[tuple[Edit, str]]) -> str:
    old = {n: line for edit, _ in changes for n, line in enumerate(edit.lines, edit.first_line)}
    insertions = []
    for edit, call in changes:
        before, after = ("", call) if edit.atom else ("(", ")" + call)
        if edit.each:
            before, after = f"tuple(each{call} for each in ", ")"
        insertions += [(edit.start, before), (edit.end, after)]
    new = dict(old)
    for (number, column), text in sorted(insertions, reverse=True):
        new[number] = new[number][:column] + text + new[number][column:]
    name = file + "\t" * (" " in file)  # patch ends a name at a space unless a tab follows it
    diff = f"--- {name}\n+++ {name}\n"
    for start in sorted(number for number in old if number - 1 not in old):
        end = start
        while end in old:
            end += 1
        diff += f"@@ -{start},{end - start} +{start},{end - start} @@\n"
        for number in range(start, end):
            same = old[number] == new[number]
            for sign, lines in [(" ", old)] if same else [("-", old), ("+", new)]:
                diff += sign + lines[number] + ("" if lines[number].endswith("\n") else _NO_NEWLINE)
    return diff
