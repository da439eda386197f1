"""The user's files as syntax trees, parsed on demand and kept for one inquiry only."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from leakscope._capture.base.usercode import UserCode
from leakscope._capture.base.warning_filter import WarningFilter
from leakscope._model.base import Location

Function = ast.FunctionDef | ast.AsyncFunctionDef
_MOST_FILES = 30
_OUR_PARSING = "<leakscope>"
_SYNTAX_WARNINGS = WarningFilter(module=_OUR_PARSING)  # the user has seen them


@dataclass(frozen=True, eq=False)
class Statement:
    """A simple statement, or the head of a compound one."""

    file: str
    node: ast.stmt
    function: Function | None
    owner: ast.ClassDef | None
    unconditional: bool  # not directly under an `if`

    @functools.cached_property
    def expressions(self) -> list[ast.AST]:
        return list(self._expressions())

    def _expressions(self) -> Iterator[ast.AST]:
        for name, value in ast.iter_fields(self.node):
            if name not in ("body", "orelse", "finalbody", "handlers", "cases"):
                for part in value if isinstance(value, list) else [value]:
                    if isinstance(part, ast.AST):
                        yield from ast.walk(part)

    @functools.cached_property
    def lines(self) -> range:
        ends = [getattr(part, "end_lineno", 0) for part in self.expressions]
        return range(self.node.lineno, max([self.node.lineno, *ends]) + 1)

    @property
    def function_name(self) -> str:
        return self.function.name if self.function else "<module>"


def _flatten(
    file: str, node: ast.AST, function: Function | None, owner: ast.ClassDef | None
) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield Statement(file, child, function, owner, not isinstance(node, ast.If))
        if isinstance(child, Function):
            yield from _flatten(file, child, child, owner)
        elif isinstance(child, ast.ClassDef):
            yield from _flatten(file, child, None, child)
        elif not isinstance(child, ast.expr):
            yield from _flatten(file, child, function, owner)


def _parse_quietly(source: str) -> ast.Module:
    _SYNTAX_WARNINGS.begin()
    try:
        return ast.parse(source, _OUR_PARSING)
    finally:
        _SYNTAX_WARNINGS.end()


class Sources:
    def __init__(
        self,
        user_code: UserCode,
        ran: Iterable[str],
        loaded: Iterable[str],
        lines: Set[tuple[str, int]],
    ) -> None:
        """`ran` and `lines` were seen running. Of the `loaded` files only a few are parsed."""
        self.user_code = user_code
        self._ran, self._loaded = list(dict.fromkeys(ran)), list(loaded)
        self._lines_run = lines
        self._around: dict[str, list[Statement]] = {}
        self._parsed: dict[str, list[Statement]] = {}

    def of(self, file: str) -> list[Statement]:
        if file not in self._parsed:
            try:
                tree = _parse_quietly("".join(self.user_code.lines(file)))
                self._parsed[file] = list(_flatten(file, tree, None, None))
            except (SyntaxError, ValueError, RecursionError):
                self._parsed[file] = []
        return self._parsed[file]

    def around(self, word: str) -> list[Statement]:
        """Every statement of the files that ran or that mention `word`."""
        if word not in self._around:
            others = [f for f in self._loaded if f not in self._ran and self._mentions(f, word)]
            files = [*self._ran, *others][:_MOST_FILES]
            self._around[word] = [each for file in files for each in self.of(file)]
        return self._around[word]

    def naming(self, word: str) -> list[Statement]:
        """Those of `around` whose own text has `word`, which spares taking the others apart."""
        found = []
        for statement in self.around(word):
            node, lines = statement.node, self.user_code.lines(statement.file)
            simple = not hasattr(node, "body")
            if simple and any(word in line for line in lines[node.lineno - 1 : node.end_lineno]):
                found.append(statement)
        return found

    def at(self, file: str, line: int) -> Statement | None:
        near = (s for s in self.of(file) if s.node.lineno <= line <= (s.node.end_lineno or 0))
        found = [statement for statement in near if line in statement.lines]
        return found[-1] if found else None

    def ran(self, statement: Statement) -> bool:
        return any((statement.file, line) in self._lines_run for line in statement.lines)

    def ran_with(self, file: str, word: str) -> bool:
        """Whether a line that has `word` was seen to run, which spares parsing the file if not."""
        numbers = [line for name, line in self._lines_run if name == file]
        lines = self.user_code.lines(file) if numbers else []
        return any(word in "".join(lines[number - 1 : number]) for number in numbers)

    def locate(self, statement: Statement) -> Location:
        return self.user_code.locate(statement.file, statement.node.lineno, statement.function_name)

    @staticmethod
    def _mentions(file: str, word: str) -> bool:
        try:
            with open(file, "rb") as stream:
                return word.encode(errors="replace") in stream.read()
        except OSError:
            return False


def names_along(target: ast.AST) -> list[str]:
    """`self.logs["loss"][3]` gives self, logs, loss."""
    if isinstance(target, ast.Name):
        return [target.id]
    if isinstance(target, ast.Attribute):
        return [*names_along(target.value), target.attr]
    if isinstance(target, ast.Subscript):
        key = target.slice
        named = [key.value] if isinstance(key, ast.Constant) and isinstance(key.value, str) else []
        return names_along(target.value) + named
    if isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
        return names_along(target.func.value)  # logs.setdefault(key, [])
    return []


def called_name(call: ast.Call) -> str:
    function = call.func
    return getattr(function, "attr", None) or getattr(function, "id", "")


def targets_of(node: ast.AST) -> list[ast.expr]:
    """What a statement or clause assigns to, with tuples taken apart."""
    waiting = [*getattr(node, "targets", ())] if isinstance(node, ast.Assign) else []
    for field in ("target", "optional_vars"):
        if (target := getattr(node, field, None)) is not None:
            waiting.append(target)
    found = []
    while waiting:
        target = waiting.pop()
        if isinstance(target, ast.Tuple | ast.List):
            waiting += target.elts
        else:
            found.append(target.value if isinstance(target, ast.Starred) else target)
    return found


def parameters(function: Function | None) -> list[str]:
    if function is None:
        return []
    arguments = function.args
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]
