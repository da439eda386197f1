"""Turning what a traced step saw, or failing that the source alone, into a Store record."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Mapping
from itertools import takewhile
from types import CodeType
from typing import cast

from msgspec.structs import replace

from leakscope._capture.live_source import LiveSources
from leakscope._capture.trace.additions import Hit
from leakscope._capture.trace.growing_path import GrowingPath
from leakscope._capture.trace.positions import Line
from leakscope._capture.walk.path_tree import PathNode
from leakscope._model.base import Location
from leakscope._model.records import ANY, Edit, Store
from leakscope._source.assignments import Storing, is_fresh, storings, storings_into
from leakscope._source.dataflow import Flow, follow
from leakscope._source.expressions import Hop, Value, ValueFinder
from leakscope._source.files import can_be_indented
from leakscope._source.loops import gradient_after, in_leaking_loop, repeats
from leakscope._source.syntax import (
    Statement,
    is_atom,
    locals_of,
    names_along,
    parameters,
    targets_of,
)

_Ran = Mapping[tuple[str, int], CodeType]  # by file and line


def _stores_into(storing: Storing, suspect: GrowingPath) -> bool:
    """Whether the statement itself fills the suspect, as against a library that it calls."""
    if set(storing.names) & set(re.findall(r"\w+", suspect.path.spell())) - {"self"}:
        return True
    statement = storing.statement
    if any(isinstance(target, ast.Name) for target in targets_of(statement.node)):
        return False
    passed_in = set(storing.names[:1]) & set(parameters(statement.function)) - {"self"}
    calls = storing.value and any(isinstance(n, ast.Call) for n in ast.walk(storing.value))
    return bool(passed_in) or not calls


def _means_another(statement: Statement, name: str, is_global: bool) -> bool:
    """Whether it assigns to a function's own variable that only has the holder's name."""
    targets = (t for t in targets_of(statement.node) if not isinstance(t, ast.Subscript))
    paths = (path for path in map(names_along, targets) if path[-1:] == [name])
    return any((is_global or len(p) == 1) and p[0] in locals_of(statement.function) for p in paths)


class StoreFinder:
    def __init__(
        self, sources: LiveSources, step: int, callers: Mapping[CodeType, Line | None]
    ) -> None:
        self._sources, self._step, self._callers = sources, step, callers

    def from_hit(self, suspect: GrowingPath, hit: Hit, line: Line, plainly: bool) -> Store:
        """`plainly` says that the line's own text names the holder."""
        locate = self._sources.user_code.locate_code
        call = hit.position.caller or self._callers.get(line[0])
        statement = self._sources.at(line[0].co_filename, line[1])
        found = [*storings(statement)] if statement else []
        found = [storing for storing in found if storing.rebinds != suspect.container] or found
        named = [storing for storing in found if suspect.name in storing.names]
        storing = (named or found)[0] if len(named or found) == 1 else None
        assigns = storing and not isinstance(storing.statement.node, ast.Expr)
        unclear = storing and storing.rebinds and (suspect.container or not plainly)
        if assigns and (hit.position.library or unclear):
            storing = None  # it grew inside a call whose result this line assigns
        if storing and not _stores_into(storing, suspect):
            storing = None
        store = self._store(suspect, hit.edge, locate(*line), storing, self._stack(line, call))
        return store if store.refilled else replace(store, called_from=call and locate(*call))

    def _stack(self, line: Line, call: Line | None) -> list[Statement]:
        """The statement at `line`, and then those that led to it within the step."""
        lines = [line]
        while call and call not in lines:
            lines.append(call)
            call = self._callers.get(call[0])
        found = (self._sources.at(code.co_filename, number) for code, number in lines)
        stack = cast("list[Statement]", list(takewhile(bool, found)))
        lasting = len(stack) == len(lines) > 1 and lines[-1][0] not in self._callers
        # A line that lasts through all the steps, such as `trainer.fit()`, has the loop inside it.
        return stack[:-1] if lasting and not repeats(self._sources, stack[-1]) else stack

    def refilled(self, suspect: GrowingPath, line: Line) -> Store:
        at = self._sources.user_code.locate_code(*line)
        return Store(self._step, suspect.path.id, at, observed=True, refilled=True)

    def replaces(self, suspect: GrowingPath, line: Line | None) -> bool:
        """Whether a line gives the suspect a new value that owes nothing to the old one."""
        statement = self._sources.at(line[0].co_filename, line[1]) if line else None
        scope = self._sources.of(statement.file) if statement else []
        same_line = [each for each in scope if line and line[1] in each.lines]
        return any(self._is_fresh(each, suspect.name) for each in same_line)

    def _is_fresh(self, statement: Statement, name: str) -> bool:
        return is_fresh(statement, name, self._sources.around(name))

    def from_lines_run(self, suspect: GrowingPath, ran: _Ran) -> Store | None:
        """A variable has no probe, so its store is the assignment to it that ran in the step."""
        path = suspect.path
        root = path.lineage()[0]
        for edge, name in ((root, root.label.rpartition(".")[2]), (path, suspect.name)):
            found = self._candidates(suspect, name, edge is root, ran)
            if suspect.container:  # its probe would have seen anything but its being replaced
                found = [storing for storing in found if storing.rebinds and edge is path]
            if found:
                at = self._sources.locate(found[-1].statement)
                if len(found) > 1 or suspect.container:
                    return Store(self._step, path.id, at, observed=len(found) == 1)
                statement = found[0].statement
                code = next(
                    ran[statement.file, n] for n in statement.lines if (statement.file, n) in ran
                )
                stack = self._stack((code, at.line), self._callers.get(code))
                return self._store(suspect, edge, at, found[0], stack)
        return None

    def from_source(self, suspect: GrowingPath) -> Store | None:
        found = self._candidates(suspect, suspect.name, local=suspect.path.parent is None)
        found = [storing for storing in found if storing.statement.function_name != "__init__"]
        if len(found := found or self._rebuildings(suspect)) != 1:
            return None
        at = self._sources.locate(found[0].statement)
        return Store(self._step, suspect.path.id, at, observed=False)

    def _rebuildings(self, suspect: GrowingPath) -> list[Storing]:
        """Where steps made its owner anew from the old one: `log = pd.concat([log, row])`."""
        for edge in suspect.path.lineage()[-2::-1]:
            name = GrowingPath(edge, False, None).name
            ran = filter(self._sources.ran, self._sources.naming(name))
            found = storings_into(ran, name, rebinds=True)
            if found := [each for each in found if not self._is_fresh(each.statement, name)]:
                return found
        return []

    def maker(self, suspect: GrowingPath) -> Store | None:
        """The call that made the object whose private part grows, as `pool.imap(...)` does."""
        edges = suspect.path.lineage()
        public = [*takewhile(lambda edge: not edge.label.startswith("._"), edges)]
        if len(public) == len(edges):
            return None
        name = GrowingPath(public[-1], False, None).name
        found = storings_into(self._sources.naming(name), name, rebinds=True)
        if len(found) != 1 or not (isinstance(call := found[0].value, ast.Call) and call.args):
            return None
        at = self._sources.locate(found[0].statement)
        return Store(self._step, suspect.path.id, at, observed=False)

    def _candidates(
        self, suspect: GrowingPath, name: str, local: bool, ran: _Ran | None = None
    ) -> list[Storing]:
        statements = self._sources.naming(name)
        if ran is not None:
            statements = [s for s in statements if any((s.file, line) in ran for line in s.lines)]
        if suspect.function and local:
            statements = [s for s in statements if s.function_name == suspect.function]
        else:
            statements = [s for s in statements if not _means_another(s, name, is_global=local)]
        adding = storings_into(statements, name, rebinds=False)
        rebinding = storings_into(statements, name, rebinds=True)
        nodes = {id(storing.statement.node) for storing in adding}
        from_itself = [storing for storing in rebinding if id(storing.statement.node) in nodes]
        return from_itself or adding or ([] if suspect.container else rebinding)

    def _store(
        self,
        suspect: GrowingPath,
        edge: PathNode,
        at: Location,
        storing: Storing | None,
        stack: list[Statement],
    ) -> Store:
        finder = ValueFinder(self._sources, next(iter(stack[1:]), None), suspect.has_graph)
        values: dict[PathNode, Value] = {}
        for leaf in suspect.leaves if storing else ():
            edges = leaf.lineage()
            as_item = storing is not None and not storing.rebinds
            below = edges[edges.index(edge) + 1 + as_item :]
            hops = [suspect.hops.get(each, Hop(ANY)) for each in below]
            if storing and (value := finder.find(storing.statement, storing.value, hops)):
                values[leaf] = value
        if (
            storing
            and storing.names
            and storing.rebinds
            and not suspect.container
            and not suspect.chained
        ):
            path = suspect.path
            single = not path.linked and all(each.label != ANY for each in edge.lineage())
            if single and self._is_fresh(storing.statement, storing.names[-1]):
                return Store(self._step, suspect.path.id, at, observed=True, refilled=True)
        store = Store(self._step, suspect.path.id, at, observed=True)
        loop = in_leaking_loop(self._sources, stack) if stack else None
        if loop and loop is not stack[0]:
            # A graph that an earlier line of the loop has built is none of this line's doing.
            origins = map(finder.origin, values.values())
            builds = all(each and (each is loop or not each.beside(loop)) for each in origins)
            no_grad = self._no_grad(loop, stack) if suspect.has_graph and builds else None
            store = replace(store, loop=self._sources.locate(loop), no_grad=no_grad)
        if not storing or not values:
            return store
        origin = finder.origin(next(iter(values.values())))
        flow, unread = self._flow(suspect, storing), self._open_to_imports(suspect, storing)
        edits = (
            replace(
                self._edit(leaf, value, flow, finder),
                shared=bool(loop and store.loop and not value.statement.beside(loop)),
                unread_code=unread,
            )
            for leaf, value in values.items()
        )
        return replace(store, made_at=origin and self._sources.locate(origin), edits=tuple(edits))

    def _no_grad(self, loop: Statement, stack: list[Statement]) -> Edit | None:
        callees = {each.function_name for each in stack[: stack.index(loop)]}
        gradient, file = gradient_after(self._sources, loop, callees), self._sources.file(loop.file)
        if gradient == "backward" or file is None or hasattr(loop.node, "body"):
            return None
        edit = self._sources.excerpt(0, loop.file, loop.node)
        fits = file.imports("torch") and can_be_indented(loop.node)
        return replace(edit, gradient=gradient, exact=edit.exact and fits)

    def _open_to_imports(self, suspect: GrowingPath, storing: Storing) -> bool:
        """A plain variable of a function, or of the script, gets there only by a visible call."""
        script = vars(sys.modules["__main__"]).get("__file__") == storing.statement.file
        private = "." not in suspect.path.spell() and (suspect.function or script)
        return suspect.has_graph and not private and self._sources.may_load_more(suspect.name)

    def _flow(self, suspect: GrowingPath, storing: Storing) -> Flow:
        if not suspect.has_graph:
            return Flow("nowhere", numeric=False)
        # The storing line may know the holder by another name, as a parameter or an alias.
        names = {suspect.name, *storing.names[-1:]}
        return follow(self._sources, names, storing.statement, self._sources.ran)

    def _edit(self, leaf: PathNode, value: Value, flow: Flow, finder: ValueFinder) -> Edit:
        return replace(
            self._sources.excerpt(leaf.id, value.statement.file, value.expression),
            atom=is_atom(value.expression),
            each=value.each,
            numeric=flow.numeric and value.stored,
            gradient=flow.gradient,
            variable=finder.has_other_uses(value),
            sometimes_plain=not value.each and finder.sometimes_plain(value),
        )
