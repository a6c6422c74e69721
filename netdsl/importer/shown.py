"""Tells whether a number or text that Python takes out of a capture is only shown, as in a message.

Once a size or a tensor's value is a plain string or number, nothing can watch what becomes of it. So this
reads the source from that place on. Whatever it cannot prove to end in a message may steer the computation.
"""

import ast
import builtins
import inspect
import io
import json
import logging
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import dropwhile, islice
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from netdsl.importer.places import callers, is_users_file, source_of

#: The functions of these packages show their arguments and give nothing back that depends on them.
_SHOWING_PACKAGES = ("logging", "warnings", "_warnings", "loguru", "_pytest")
_SHOWING_PREFIXES = ("builtins.print", "pprint.pprint", "torch._assert", "torch._check")
_PROFILER_LABELS = ("torch.autograd.profiler.record_function", "torch.cuda.nvtx.range")
#: These do nothing but compute their result.
_PURE = (str, repr, format, int, float, round, len, list, tuple, map, zip, sum, min, max, json.dumps)
_PURE_METHODS = ("format", "join", "item", "tolist")
_STORING_METHODS = ("append", "extend", "add")
_PASSING_ON = (
    *(ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Starred, ast.keyword),
    *(ast.Tuple, ast.List, ast.ListComp, ast.GeneratorExp),
)
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
#: These pass a method of a tensor on to the recorder.
_DISPATCHING = ("torch.overrides", "torch._tensor")
_UNKNOWN = object()


class _File(NamedTuple):
    parents: dict[ast.AST, ast.AST]
    #: By their first and last lines and columns.
    expressions: dict[tuple[int | None, ...], ast.AST]
    #: By their last line and column.
    calls: dict[tuple[int | None, ...], ast.AST]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])


@lru_cache(maxsize=64)
def _parsed(text: str) -> _File:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # As for a notebook's cell with a magic command.
        nodes = []
    return _File(
        {child: node for node in nodes for child in ast.iter_child_nodes(node)},
        {
            (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset): node
            for node in reversed(nodes)
            if isinstance(node, ast.expr | ast.AugAssign)
        },
        {(node.end_lineno, node.end_col_offset): node for node in nodes if isinstance(node, ast.Call)},
    )


def _file_of(code: CodeType) -> _File:
    return _parsed(source_of(code.co_filename).text)


def _running(frame: FrameType) -> ast.AST | None:
    # An instruction takes two bytes.
    position = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    file = _file_of(frame.f_code)
    # Python starts a method call that spans several lines at the method's name.
    return file.expressions.get(position) or file.calls.get(position[1::2])


def _resolved(node: ast.AST, names: Mapping[str, Any]) -> Any:
    """What a dotted name stands for. No property runs."""
    if isinstance(node, ast.Name):
        return names.get(node.id, getattr(builtins, node.id, _UNKNOWN))
    if isinstance(node, ast.Attribute):
        owner = _resolved(node.value, names)
        return inspect.getattr_static(owner, node.attr, _UNKNOWN)
    if isinstance(node, ast.Call) and _resolved(node.func, names) is logging.getLogger:
        return logging.root  # Which logger it is does not matter.
    return _UNKNOWN


def is_calling_cache() -> bool:
    """Whether the innermost line calls a function that `functools` memoises."""
    frame = next(iter(callers()), None)
    if frame is None or not isinstance(call := _running(frame), ast.Call):
        return False
    return hasattr(_resolved(call.func, ChainMap(frame.f_locals, frame.f_globals)), "cache_info")


def is_only_shown(module: nn.Module) -> bool:
    """For the result of what the innermost line of the running module now computes."""
    frames = list(dropwhile(lambda frame: frame.f_globals.get("__name__") in _DISPATCHING, callers()))
    for frame in frames:
        # As when a logger formats its arguments, which it may do through the standard library.
        home = frame.f_globals.get("__name__", "")
        if _is_showing(home, frame.f_code.co_name):
            return True
        if home.partition(".")[0] not in sys.stdlib_module_names:
            break
    files = _files(module, [frame.f_code for frame in frames])
    for at, frame in enumerate(frames):
        if (node := _running(frame)) is None:
            return False
        # A comprehension has a frame of its own, which lacks the variables that it does not use.
        is_nested = frame.f_code.co_name in ("<listcomp>", "<genexpr>") and at + 1 < len(frames)
        names = ChainMap(frame.f_locals, frames[at + is_nested].f_locals, frame.f_globals)
        flow = _Flow(_file_of(frame.f_code), names, files, set())
        # Further out, the value is the result of the call that is running.
        is_argument = at == 0 and isinstance(node, ast.Call)
        if not (flow.as_argument(node, None) if is_argument else flow.is_harmless(node)):
            return False
        if not flow.is_returned:
            return True
    return False


def is_attribute_only_shown(module: nn.Module, name: str, owner: nn.Module) -> bool:
    """`owner` is the part of the module that has the attribute."""
    forward = inspect.unwrap(type(owner).forward)
    files = _files(module, [])
    flow = _Flow(_file_of(forward.__code__), {**forward.__globals__, "self": owner}, files, set())
    return all(source_of(file).text for file in files) and flow.in_attribute(name)


def _files(module: nn.Module, running: list[CodeType]) -> set[str]:
    """Those with code that may read an attribute of the module."""
    classes = {kind for part in module.modules() for kind in type(part).__mro__}
    members = [each for owner in (*classes, *module.modules()) for each in vars(owner).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    codes = [*running, *(each.__code__ for each in functions if inspect.isfunction(each))]
    return {code.co_filename for code in codes if is_users_file(code.co_filename)}


class _Flow:
    """Follows a value through the code of one function."""

    def __init__(self, file: _File, names: Mapping[str, Any], files: set[str], seen: set[object]) -> None:
        #: `files` are those whose code may read an attribute.
        self.file, self.names, self.files, self.seen = file, names, files, seen
        self.is_returned = False

    def is_harmless(self, node: ast.AST) -> bool:
        if isinstance(node, ast.AugAssign):
            # A tensor or a list would change under its other names too.
            return isinstance(_resolved(node.target, self.names), str | int | float) and self._in(node.target)
        match parent := self.file.parents[node]:
            case ast.Expr() | ast.Raise():
                return True
            case ast.Assert():
                return node is parent.msg
            case ast.Return() | ast.Lambda():
                self.is_returned = True
                return True
            case ast.Assign():
                return all(map(self._in, parent.targets))
            case ast.AnnAssign():
                return self._in(parent.target)
            case ast.IfExp():
                return node is not parent.test and self.is_harmless(parent)
            case ast.Subscript():
                return node is parent.value and self.is_harmless(parent)
            case ast.Dict():
                return node in parent.values and self.is_harmless(parent)
            case ast.Call() if node is not parent.func:
                return self.as_argument(parent, node)
        return isinstance(parent, (*_PASSING_ON, ast.Call, ast.AugAssign)) and self.is_harmless(parent)

    def as_argument(self, call: Any, argument: ast.AST | None) -> bool:
        """None stands for an argument that the function itself takes out of the capture."""
        function = _resolved(call.func, self.names)
        method = call.func.attr if isinstance(call.func, ast.Attribute) else None
        owner = _resolved(call.func.value, self.names) if method else _UNKNOWN
        if _shows(function, owner):
            return True
        if inspect.isfunction(function) and function not in _PURE and argument:
            is_bound = method is not None and not isinstance(owner, ModuleType | type)
            is_bound = is_bound and method not in getattr(owner, "__dict__", ())
            return self._inside(function, call, argument, {"self": owner} if is_bound else {})
        if method in _STORING_METHODS:
            return isinstance(owner, list | set) and self._in_container(call.func.value)
        is_error = isinstance(function, type) and issubclass(function, BaseException)
        is_pure = is_error or method in _PURE_METHODS or any(function is each for each in _PURE)
        return is_pure and self.is_harmless(call)

    def _inside(self, function: Any, call: ast.Call, argument: ast.AST, bound: dict[str, Any]) -> bool:
        code, file = function.__code__, _file_of(function.__code__)
        definitions = [
            node
            for node in file.parents
            if isinstance(node, ast.FunctionDef)
            and (node.name, node.lineno) == (code.co_name, code.co_firstlineno)
        ]
        try:
            keywords = {each.arg or "": each for each in call.keywords}
            given = inspect.signature(function).bind(*bound.values(), *call.args, **keywords).arguments
        except TypeError:
            return False
        if not definitions or any(isinstance(each, ast.Starred) for each in call.args):
            return False
        own = dict(zip(given, bound.values(), strict=False))
        flow = _Flow(file, ChainMap(own, function.__globals__), self.files, self.seen)
        for name, value in given.items():
            nodes = (
                value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
            )
            if argument in nodes and not flow._in_variable(name, definitions[0]):
                return False
        # Another call of it may be the one that is found to return the value.
        return (not flow.is_returned and ("returns", code) not in self.seen) or self._returned(code, call)

    def _returned(self, code: CodeType, call: ast.Call) -> bool:
        self.seen.add(("returns", code))
        return self.is_harmless(call)

    def _in(self, target: ast.AST) -> bool:
        """For a value that is assigned to this."""
        match target:
            case ast.Name():
                scope = next(
                    (each for each in self.file.around(target) if isinstance(each, _FUNCTIONS)), None
                )
                return scope is not None and self._in_variable(target.id, scope)
            case ast.Attribute():
                return self.in_attribute(target.attr)
            case ast.Subscript():
                return isinstance(_resolved(target.value, self.names), dict) and self._in_container(
                    target.value
                )
        return isinstance(target, ast.Tuple) and all(map(self._in, target.elts))

    def _in_container(self, container: ast.AST) -> bool:
        """A variable must be made empty in this function, or it may be another name for something."""
        if not isinstance(container, ast.Name):
            return self._in(container)
        scope = next(
            each for each in self.file.around(container) if isinstance(each, (*_FUNCTIONS, ast.Module))
        )
        stores = [self.file.parents[each] for each in _uses(container.id, scope, ast.Store)]
        is_own = all(isinstance(getattr(each, "value", None), ast.List | ast.Dict) for each in stores)
        targets = [target for each in stores for target in getattr(each, "targets", [container])]
        return bool(stores) and is_own and all(map(self._in, targets))

    def _in_variable(self, name: str, scope: ast.AST) -> bool:
        if (name, scope) in self.seen:
            return True
        self.seen.add((name, scope))
        if any(
            isinstance(each, ast.Global | ast.Nonlocal) and name in each.names for each in ast.walk(scope)
        ):
            return False
        # What a nested function returns goes to places that are not known.
        nested = [each for each in ast.walk(scope) if isinstance(each, _FUNCTIONS) and each is not scope]
        if any(_uses(name, each, ast.Load) for each in nested):
            return False
        return all(map(self.is_harmless, _uses(name, scope, ast.Load)))

    def in_attribute(self, name: str) -> bool:
        if name in self.seen:
            return True
        self.seen.add(name)
        for text in [text for file in self.files if name in (text := source_of(file).text)]:
            flow = _Flow(_parsed(text), self.names, self.files, self.seen)
            for node in flow.file.parents:
                # A string may be for `getattr`.
                if isinstance(node, ast.Constant) and node.value == name:
                    return False
                is_read = (
                    isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Load)
                )
                if is_read and (not flow._is_written_or_harmless(node) or flow.is_returned):
                    return False
        return True

    def _is_written_or_harmless(self, node: ast.AST) -> bool:
        return isinstance(getattr(self.file.parents[node], "ctx", None), ast.Store) or self.is_harmless(node)


def _uses(name: str, scope: ast.AST, kind: type[ast.expr_context]) -> list[ast.Name]:
    names = (node for node in ast.walk(scope) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, kind)]


def _shows(function: Any, owner: Any) -> bool:
    if isinstance(owner, logging.Logger | logging.LoggerAdapter | io.TextIOWrapper):
        return True
    return _is_showing(str(getattr(function, "__module__", "")), str(getattr(function, "__name__", "")))


def _is_showing(module: str, function: str) -> bool:
    is_listed = f"{module}.{function}".startswith((*_SHOWING_PREFIXES, *_PROFILER_LABELS))
    return is_listed or module.partition(".")[0] in _SHOWING_PACKAGES
