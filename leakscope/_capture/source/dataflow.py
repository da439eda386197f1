"""Where a holder's values go, judged by name over the user's source.

It errs towards "everywhere": a local is followed within its function, but an attribute or function
is matched by name alone, and any call passes its arguments on to its result. That is the safe side,
since the answer decides whether a patch may cut a gradient or turn a tensor into a number.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass

from leakscope._capture.source.assignments import ADDING_METHODS, EXTENDING_METHODS
from leakscope._capture.source.syntax import (
    Function,
    Sources,
    Statement,
    called_name,
    parameters,
    targets_of,
)

_CUTS_GRAPH = {"detach", "item", "tolist", "numpy", "len", "float", "int", "str", "bool"}
_PLAIN_ATTRIBUTES = {"data", "shape", "dtype", "device", "ndim"}
_CONTAINER_METHODS = {*ADDING_METHODS, *EXTENDING_METHODS, "clear", "pop", "popleft", "items"}
_CONTAINER_METHODS |= {"values", "keys", "get"}
_TAKES_NUMBERS = {"print", "len", "sum", "min", "max", "float", "round", "list", "sorted", "zip"}
_TAKES_NUMBERS |= {"enumerate", "format", "abs", "str", "mean", "plot", "info", "add_scalar"}
_BACKWARD_CALLS = {"backward", "manual_backward", "grad"}
_GRAPH_ATTRIBUTES = {"grad", "grad_fn", "retain_grad", "register_hook"}
_FRAMEWORK_CALLS = {"forward", "__call__", "training_step", "compute_loss", "closure"}
_Key = tuple[int, str]  # the id of a function (0 for none, or an attribute) and a name


@dataclass(frozen=True)
class Flow:
    gradient: str  # as in an Edit record
    numeric: bool  # plain numbers would do everywhere the values go


class _Taint:
    def __init__(self, statements: list[Statement], name: str, home: Statement) -> None:
        self._locals: set[_Key] = set()
        self.functions: dict[str, list[Function]] = {}
        for statement in statements:
            if isinstance(node := statement.node, Function):
                self.functions.setdefault(node.name, []).append(node)
                if node.name == "__init__" and statement.owner is not None:
                    self.functions.setdefault(statement.owner.name, []).append(node)
                self._locals.update((id(node), each) for each in parameters(node))
            elif statement.function is not None:
                targets = (t.id for t in targets_of(node) if isinstance(t, ast.Name))
                self._locals.update((id(statement.function), each) for each in targets)
        for statement in statements:
            if isinstance(statement.node, ast.Global | ast.Nonlocal):
                self._locals -= {(id(statement.function), each) for each in statement.node.names}
        # A closure's variable is no local of the closure, so every local of that name is a source.
        self._keys = {(0, name), self._key(name, home), *(k for k in self._locals if k[1] == name)}
        self._returned: set[str] = set()
        size = 0
        while size != (size := len(self._keys) + len(self._returned)):
            for statement in statements:
                self._spread(statement)

    def _key(self, name: str, statement: Statement) -> _Key:
        key = id(statement.function), name
        return key if key in self._locals else (0, name)

    def carries(self, node: ast.AST | None, statement: Statement) -> bool:
        if node is None or isinstance(node, ast.Compare | ast.JoinedStr):
            return False
        if isinstance(node, ast.Name):
            return self._key(node.id, statement) in self._keys
        if isinstance(node, ast.Attribute):
            if node.attr in _PLAIN_ATTRIBUTES:
                return False
            if (0, node.attr) in self._keys:
                return True
        if isinstance(node, ast.Constant):
            return isinstance(node.value, str) and (0, node.value) in self._keys
        if isinstance(node, ast.Call):
            name = called_name(node)
            if name in _CUTS_GRAPH and not (name == "float" and not node.args):
                return False
            if name in self._returned:
                return True
        return any(self.carries(child, statement) for child in ast.iter_child_nodes(node))

    def _taint(self, target: ast.expr, statement: Statement) -> None:
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            self._keys.add(self._key(target.id, statement))
        elif isinstance(target, ast.Attribute):
            self._keys.add((0, target.attr))

    def _spread(self, statement: Statement) -> None:
        for node in (statement.node, *statement.expressions):
            value = getattr(node, "iter", None) or getattr(node, "value", None)
            if isinstance(node, ast.Return | ast.Yield) and self.carries(value, statement):
                self._returned.add(statement.function_name)
            elif (targets := targets_of(node)) and self.carries(value, statement):
                for target in targets:
                    self._taint(target, statement)
            elif isinstance(node, ast.Call) and self.passes(node, statement):
                name = called_name(node)
                for function in self.functions.get(name, ()):
                    names = (each for each in parameters(function) if each != "self")
                    self._keys.update((id(function), each) for each in names)
                if name[:1].isupper() or name == "setattr":  # it may be kept under any name
                    texts = (part.value for part in node.args if isinstance(part, ast.Constant))
                    words = (*texts, *(keyword.arg for keyword in node.keywords))
                    self._keys.update((0, each) for each in words if isinstance(each, str))
                if isinstance(node.func, ast.Attribute) and name in _CONTAINER_METHODS:
                    self._taint(node.func.value, statement)

    def passes(self, call: ast.Call, statement: Statement) -> bool:
        return any(self.carries(part, statement) for part in (*call.args, *call.keywords))

    def escapes(self) -> bool:
        return not self._returned.isdisjoint(_FRAMEWORK_CALLS)


def follow(sources: Sources, name: str, home: Statement) -> Flow:
    statements = sources.around(name)
    taint = _Taint(statements, name, home)
    backwards = []
    reads_graph = keeps_graphs = needs_tensor = False
    for statement in statements:
        for node in statement.expressions:
            if isinstance(node, ast.keyword) and node.arg in ("retain_graph", "create_graph"):
                keeps_graphs = True
            elif isinstance(node, ast.Attribute) and taint.carries(node.value, statement):
                needs_tensor |= node.attr not in _CONTAINER_METHODS
                reads_graph |= node.attr in _GRAPH_ATTRIBUTES
            elif isinstance(node, ast.Call):
                called = called_name(node)
                if called in _BACKWARD_CALLS and taint.carries(node, statement):
                    backwards.append(statement)
                harmless = called in _TAKES_NUMBERS or called in _CONTAINER_METHODS
                harmless &= not any(keyword.arg == "key" for keyword in node.keywords)
                if "torch" in ast.dump(node.func) or not (harmless or called in taint.functions):
                    needs_tensor |= taint.passes(node, statement)
    escapes = taint.escapes()
    gradient = "maybe" if escapes or backwards else "nowhere"
    # Tensors that are still saved prove that no backward pass came by, unless the program
    # retains its graphs or that pass has yet to run.
    if reads_graph or (
        gradient == "maybe" and (keeps_graphs or not all(map(sources.ran, backwards)))
    ):
        gradient = "backward"
    return Flow(gradient, numeric=not needs_tensor and not escapes)
