"""Evaluates expressions. One that fails is reported and gives POISON, and the others are still checked."""

from collections.abc import Callable, Iterable
from typing import Any

from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.builder.requests import Request
from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.wording import listing
from netdsl.evaluator import arithmetic, other_libraries
from netdsl.evaluator.builtins import (
    BUILTINS,
    CONSTANTS,
    ITERATORS,
    ON_NUMBERS,
    call_builtin,
    method_of,
)
from netdsl.evaluator.calls import Calls
from netdsl.evaluator.sites import SyntaxSite, is_literal
from netdsl.evaluator.values import CALLABLES, Builtin, Environment
from netdsl.operators.arguments import TENSOR_INDEX
from netdsl.operators.declaration import Operator
from netdsl.operators.registry import Registry, built_in_versions
from netdsl.shapes.dims import Poly
from netdsl.syntax import tree

_ROUND = BUILTINS["round"]
#: Each comparison that tensors have, and the one that says the same with its sides swapped.
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


class Expressions:
    def __init__(
        self, calls: Calls, registry: Registry, comprehend: Callable[[tree.Comprehension], Any]
    ) -> None:
        self.state, self.calls, self.registry = calls.state, calls, registry
        self.environment = Environment()
        #: Words in lines that did not parse or run, which may have defined them.
        self.maybe_defined: set[str] = set()
        #: How many choices the program has made. Loop iterations that make none are all alike.
        self.choices = 0
        #: The expression that is a statement by itself, and so is of use only as a layer.
        self.standalone: tree.Expression | None = None
        self._sites: dict[int, SyntaxSite] = {}
        self._methods: dict[type, Callable[[Any], Any]] = {
            tree.Name: self._name,
            tree.Group: lambda node: self.evaluate(node.inner),
            tree.Sequence: self._sequence,
            tree.Dictionary: self._dictionary,
            tree.Unary: self._unary,
            tree.Binary: self._binary,
            tree.Logical: self._logical,
            tree.Comparison: self._comparison,
            tree.Conditional: self._conditional,
            tree.Call: self._call,
            tree.Index: self._index,
            tree.Slice: self._slice,
            tree.Attribute: self._attribute,
            tree.FormattedString: lambda node: calls.texts.formatted(node.parts, self.evaluate, False),
            tree.Comprehension: comprehend,
        }

    def evaluate(self, node: tree.Expression) -> Any:
        self.state.budget.steps_left -= 1
        if type(node) is tree.Literal:
            return node.value
        if type(node) is tree.Name and node.name in self.environment.values:
            return self.environment.values[node.name]
        try:
            return self._methods[type(node)](node)
        except (Refusal, AlreadyReported) as error:
            return self.state.reporter.fail(error)

    def evaluate_lazily(self, node: tree.Expression) -> Any:
        """For the head of a loop, where `enumerate`, `zip` and the like follow changes to their lists."""
        if type(node) is tree.Group:
            return self.evaluate_lazily(node.inner)
        if type(node) is not tree.Call:
            return self.evaluate(node)
        self.state.budget.steps_left -= 1
        try:
            return self._call(node, lazy=True)
        except (Refusal, AlreadyReported) as error:
            return self.state.reporter.fail(error)

    def _request(self, node: tree.Expression, positional: list[Any], keywords: dict[str, Any]) -> Request:
        site = self._sites.get(id(node))
        if site is None:
            site = self._sites[id(node)] = SyntaxSite(node)
        return tuple.__new__(Request, (site, positional, keywords))

    def _notation(self, notation: str, node: tree.Expression, *operands: Any) -> Any:
        operator = self.registry.find(notation)
        if operator is None:
            advice = "`@` takes two tensors; scale with `*`"
            self.state.reporter.fail(argument_error(f"there is no `{notation}`", node.span, advice))
        return self.calls.call(operator or POISON, self._request(node, list(operands), {}))

    def _name(self, node: tree.Name) -> Any:
        name = node.name
        if owner := self.environment.owner(name):
            return owner.values[name]
        if name in self.maybe_defined:
            raise AlreadyReported
        if found := BUILTINS.get(name) or CONSTANTS.get(name) or self.registry.find(name):
            return found
        fix = other_libraries.name_respelling(node.span, self.environment.names())
        raise Refusal("E_NAME", f"`{node.span.brief}` is not defined", node.span, fix)

    def _spread(self, nodes: Iterable[tree.Expression], lazy: bool = False) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if type(node) is tree.Starred:
                items = arithmetic.items_of(self.state, self.evaluate(node.inner), node.span)
                arithmetic.allow_items(self.state, len(values) + len(items))
                values += items
            else:
                values.append(self.evaluate_lazily(node) if lazy else self.evaluate(node))
        return values

    def _sequence(self, node: tree.Sequence) -> Any:
        items = self._spread(node.items)
        return items if node.is_list else tuple(items)

    def _dictionary(self, node: tree.Dictionary) -> Any:
        pairs = [(key.span, self.evaluate(key), self.evaluate(value)) for key, value in node.pairs]
        return {arithmetic.dict_key(self.state, key, span): value for span, key, value in pairs}

    def _unary(self, node: tree.Unary) -> Any:
        operand = self.evaluate(node.operand)
        if node.sign == "not":
            return not arithmetic.truth(self.state, operand, node.operand.span)
        if type(operand) is Tensor or operand is POISON:
            return operand if node.sign == "+" else self._notation(f"{node.sign}tensor", node, operand)
        if node.sign == "~":
            if type(operand) not in (int, Poly):
                advice = "write `not`" if type(operand) is bool else None
                raise argument_error(
                    f"`~` takes a tensor or an int, not {describe(operand)}", node.span, advice
                )
            return arithmetic.bounded(-1 - operand)
        if type(operand) not in (int, float, bool, Poly):
            raise argument_error(f"{describe(operand)} has no sign", node.span)
        return operand * (-1 if node.sign == "-" else 1)

    def _binary(self, node: tree.Binary) -> Any:
        # A loop, so that a long sum does not recurse.
        chain = [node]
        while type(chain[-1].left) is tree.Binary:
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        self.state.budget.steps_left -= len(chain)
        for link in reversed(chain):
            value = self.combine(link, value, self.evaluate(link.right))
        return value

    def combine(self, node: tree.Binary, left: Any, right: Any) -> Any:
        try:
            return self._combine(node, left, right)
        except (Refusal, AlreadyReported) as error:
            return self.state.reporter.fail(error)

    def _combine(self, node: tree.Binary, left: Any, right: Any) -> Any:
        if left is POISON or right is POISON:
            if Tensor in (type(left), type(right)):
                return self.calls.call(POISON, self._request(node, [left, right], {}))
            self.state.poison([left, right])
            raise AlreadyReported
        if type(left) is Tensor:
            if type(right) is Tensor:
                return self._notation(f"tensor {node.sign} tensor", node, left, right)
            return self._notation(f"tensor {node.sign} number", node, left, right)
        if type(right) is Tensor:
            return self._notation(f"number {node.sign} tensor", node, right, left)
        if type(left) is type(right) is str and node.sign == "+":
            texts = self.calls.texts
            if texts.made(left) or texts.made(right):
                return texts.joined([left, right])
        return arithmetic.arithmetic(self.state, left, node.sign, right, node.span)

    def test(self, node: tree.Expression) -> bool:
        self.choices += 1
        return arithmetic.truth(self.state, self.evaluate(node), node.span)

    def _logical(self, node: tree.Logical) -> Any:
        self.choices += 1
        left = self.evaluate(node.left)
        is_decided = arithmetic.truth(self.state, left, node.left.span) == (node.word == "or")
        return left if is_decided else self.evaluate(node.right)

    def _comparison(self, node: tree.Comparison) -> Any:
        left = self.evaluate(node.operands[0])
        for sign, operand in zip(node.signs, node.operands[1:], strict=True):
            right = self.evaluate(operand)
            self.state.budget.steps_left -= 2
            has_tensor = type(left) is Tensor or type(right) is Tensor
            if has_tensor and sign in _MIRRORED and left is not None and right is not None:
                return self._compare_elements(node, left, sign, right)
            if not arithmetic.compare(self.state, left, sign, right, node.span):
                return False
            left = right
        return True

    def _compare_elements(self, node: tree.Comparison, left: Any, sign: str, right: Any) -> Any:
        if len(node.signs) > 1:
            advice = "put each in brackets, and join them with `&` or `|`: `(0 < x) & (x < 1)`"
            self.state.reporter.fail(argument_error("comparisons of tensors do not chain", node.span, advice))
            return self.calls.call(POISON, self._request(node, [left, right], {}))
        if type(left) is not Tensor:
            left, sign, right = right, _MIRRORED[sign], left
        return self._notation(
            f"tensor {sign} {'tensor' if type(right) is Tensor else 'number'}", node, left, right
        )

    def _conditional(self, node: tree.Conditional) -> Any:
        return self.evaluate(node.then if self.test(node.condition) else node.otherwise)

    def _call(self, node: tree.Call, lazy: bool = False) -> Any:
        keywords: dict[str, Any] = {}
        try:
            callee = self._callee(node)
        except (Refusal, AlreadyReported) as error:
            callee = self.state.reporter.fail(error)
        lazy = lazy and type(callee) is Builtin and callee.name in ITERATORS
        positional = self._spread(node.arguments, lazy) if node.arguments else []
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if (name := keyword.key.name) != "**":
                if name in keywords:
                    raise argument_error(f"`{name}` is given twice", keyword.span)
                self.state.budget.steps_left -= 1
                keywords[name] = value
                continue
            if value is POISON:
                value, callee = {}, POISON
            elif type(value) is not dict or not all(type(key) is str for key in value):
                raise argument_error(
                    f"`**` takes a dict with string keys, not {describe(value)}", keyword.span
                )
            if not keywords.keys().isdisjoint(value):
                raise argument_error(f"`{min(keywords.keys() & value.keys())}` is given twice", keyword.span)
            self.state.budget.steps_left -= len(value)
            keywords |= value
        request = self._request(node, positional, keywords)
        if lazy:
            return call_builtin(self.state, callee, request, lazy=True)
        if callee is _ROUND and (not positional or type(positional[0]) is Tensor):
            callee = self.registry.find("round") or callee
        is_operand = positional and node is not self.standalone
        if is_operand and type(positional[0]) is not Tensor and isinstance(callee, Operator):
            callee = self._layer_or_arithmetic(callee, node, request)
        return self.calls.call(callee, request)

    def _layer_or_arithmetic(self, operator: Operator, node: tree.Call, request: Request) -> Any:
        """`sum(depths)` and `abs(-3)` mean what they do in Python, not a layer on the current tensor."""
        first, written = request.positional[0], node.arguments[0]
        if not request.keywords.keys() <= {"start"}:
            return operator
        is_sequence = type(first) in (list, tuple, range, dict)
        if operator.name in ON_NUMBERS:
            takes_axes = bool(operator.positional) and (operator.name, len(request.positional)) != ("pow", 2)
            is_axes = takes_axes and (not is_sequence or (type(first) is tuple and is_literal(written)))
            return operator if is_axes and first is not POISON else ON_NUMBERS[operator.name]
        axes = operator.positional[0] if operator.positional else None
        is_list_of_axes = type(first) is list and axes and axes.alias == "axis" and axes.accepts(first)
        if not axes or not is_list_of_axes or is_literal(written) or len(node.arguments) > 1:
            return operator
        edit = Edit(written.span, f"{axes.name}={written.span.text}")
        fix = Fix(f"if they are axes, write `{axes.name}={written.span.brief}`", (edit,))
        message = f"`{operator.name}` is a layer, so it would take these numbers for axes"
        advice = "for plain numbers there are `sum`, `len`, `min` and `max`"
        return self.state.reporter.fail(Refusal("E_ARGUMENT", message, written.span, fix, advice))

    def _callee(self, call: tree.Call) -> Any:
        node, registry = call.callee, self.registry
        if type(node) is tree.Name:
            found = (
                self.environment.callable(node.name) or BUILTINS.get(node.name) or registry.find(node.name)
            )
            if found:
                return found
            if not self.environment.owner(node.name):
                if node.name in self.maybe_defined:
                    raise AlreadyReported
                raise self._unknown_operator(call, node.name)
        if isinstance(node, tree.Attribute):
            root = node.base
            while isinstance(root, tree.Attribute):
                root = root.base
            if root.span.text in other_libraries.MODULES and not self.environment.owner(root.span.text):
                raise self._unknown_operator(call, node.member.name)
        else:
            self.choices += 1
        value = self.evaluate(node)
        if value is not POISON and not isinstance(value, CALLABLES):
            message = f"`{node.span.brief}` is {describe(value)}, not an operator or a block"
            raise Refusal("E_OPERATOR", message, node.span)
        return value

    def _unknown_operator(self, call: tree.Call, written: str) -> Refusal:
        registry, span = self.registry, call.callee.span
        name, _, pin = written.partition("@")
        if pin and (versions := registry.versions(name)):
            advice = f"there is {listing(operator.identity for operator in versions.values())}"
            return Refusal(
                "E_OPERATOR", f"`{name}` has no version {span.brief.partition('@')[2]}", span, advice
            )
        if built_in_versions(name):
            message = f"`{name}` may be the operator of a plugin that is not loaded, and not the built-in one"
            return Refusal("E_OPERATOR", message, span, notes=tuple(registry.failures))
        known = [*(o.name for o in registry.operators()), *BUILTINS, *self.environment.names(callables=True)]
        fix = other_libraries.operator_respelling(call, name, known) or "`netdsl ops` lists the operators"
        return Refusal(
            "E_OPERATOR", f"there is no operator `{span.brief}`", span, fix, notes=tuple(registry.failures)
        )

    def _index(self, node: tree.Index) -> Any:
        base = self.evaluate(node.base)
        items = tuple([self.evaluate(item) for item in node.items])
        return self.item(node, base, items)

    def item(self, node: tree.Index, base: Any, items: tuple[Any, ...]) -> Any:
        if not items:
            raise Refusal("E_SYNTAX", "there is nothing between these brackets", node.span)
        if type(base) is Tensor:
            for written, item in zip(node.items, items, strict=True):
                if problem := _subscript_problem(item):
                    self.state.reporter.fail(argument_error(problem, written.span))
                    return self.calls.call(POISON, self._request(node, [base, items], {}))
            if indices := [item for item in items if type(item) is Tensor]:
                marked = tuple([TENSOR_INDEX if type(item) is Tensor else item for item in items])
                return self._notation("tensor[indices]", node, base, *indices, marked)
            return self._notation("tensor[items]", node, base, items)
        if base is POISON or any(item is POISON for item in items):
            raise AlreadyReported
        return arithmetic.item(self.state, base, items[0] if len(items) == 1 else items, node.span)

    def _slice(self, node: tree.Slice) -> slice:
        return slice(*[bound and self.evaluate(bound) for bound in node.bounds])

    def _attribute(self, node: tree.Attribute) -> Any:
        base, name = self.evaluate(node.base), node.member.name
        if base is POISON:
            raise AlreadyReported
        if type(base) is not Tensor:
            if method := method_of(base, name):
                return method
            advice = "lists have `append` and `pop`" if type(base) is list else None
        elif name in ("shape", "ndim"):
            if base.type.is_unknown:
                raise AlreadyReported
            if self.state.optional:
                self.state.optional.require(base, node.span)
            return self.state.refreshed(base).shape if name == "shape" else len(base.shape)
        elif operator := self.registry.find({"view": "reshape"}.get(name, name)):
            advice = f"layers are functions: write `{operator.name}({node.base.span.brief}, ...)`"
        else:
            advice = "a tensor has `.shape` and `.ndim`"
        raise Refusal("E_NAME", f"{describe(base)} has no attribute `{name}`", node.member.span, advice)


def _subscript_problem(item: Any) -> str | None:
    """Why this cannot stand between a tensor's brackets."""
    if type(item) is not slice:
        if item is None or item is ... or item is POISON or type(item) in (int, Poly, Tensor):
            return None
        kinds = {type(x) for x in item if x is not POISON} if type(item) is list and item else None
        if kinds in (set(), {int}, {bool}):
            return None
        return f"an index is an int, a slice, a tensor, a list of ints, None or `...`, not {describe(item)}"
    for bound in (item.start, item.stop):
        if bound is not None and bound is not POISON and type(bound) not in (int, Poly):
            return f"a slice starts and stops at an int, not at {describe(bound)}"
    if item.step is None or item.step is POISON or (type(item.step) is int and item.step != 0):
        return None
    return f"the step of a tensor's slice is a fixed int other than 0, not {describe(item.step)}"
