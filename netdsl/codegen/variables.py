"""Gives the tensors of a `forward` their variables, and writes its lines."""

from collections import Counter
from collections.abc import Iterable

from netdsl.codegen.layout import indented
from netdsl.codegen.names import Namespace, identifier
from netdsl.codegen.printing import Code, Member, Part, Use, literal
from netdsl.codegen.statements import Item, Repeat, Statement, Stride, arranged
from netdsl.graph.nodes import Tensor

_MOST_ZIPPED = 3


class ForwardWriter:
    """A variable is used again once its tensor is dead, as in `x = self.fc(x)`."""

    def __init__(self, namespace: Namespace, parameters: dict[Tensor, str], lengths: Counter[str]) -> None:
        self.namespace = namespace
        #: The length of each `ModuleList`.
        self.lengths = lengths
        self.names = dict(parameters)
        self.holders = {name: tensor for tensor, name in parameters.items()}
        self.last_use: dict[Tensor, float] = {}
        self.loop_variables: dict[object, str] = {}
        #: Inside a loop: its submodules, the variable that each carried tensor should get, and when it ends.
        self.modules: dict[Member, str] = {}
        self.carriers: dict[Tensor, str] = {}
        self.body_end = 0.0

    def write(self, items: list[Item], results: list[Tensor], keys: list[str] | None) -> list[str]:
        """With `keys`, several results are returned as a dict."""
        statements, self.last_use = arranged(items, results)
        last = statements[-1] if statements else None
        is_returned = isinstance(last, Statement) and last.outputs == results and not last.unpacks
        lines: list[str] = []
        for statement in statements[: -1 if is_returned else None]:
            lines += self._loop(statement) if isinstance(statement, Repeat) else self._assignment(statement)
        if isinstance(last, Statement) and is_returned:
            return [*lines, f"return {self._text(last.code)}{_comment(last)}"]
        names = [self.names[tensor] for tensor in results]
        if keys and len(keys) > 1:
            names = [
                f"{{{', '.join(f'{literal(key)}: {name}' for key, name in zip(keys, names, strict=True))}}}"
            ]
        return [*lines, f"return {', '.join(names)}" if names else "pass"]

    def _text(self, code: Code) -> str:
        return "".join(map(self._part, code.parts))

    def _part(self, part: Part) -> str:
        if isinstance(part, Use):
            return self.names[part.tensor]
        if isinstance(part, Member):
            return self.modules.get(part) or f"self.{part.name}" + (
                "" if part.run is None else f"[{part.run}]"
            )
        return part

    def _assignment(self, statement: Statement) -> list[str]:
        value = self._text(statement.code)
        spent = [self.names[tensor] for tensor in statement.inputs if not (tensor.name and tensor.step)]
        targets = [self._variable(tensor, spent, statement.time) for tensor in statement.outputs]
        target = f"({targets[0]},)" if statement.unpacks and len(targets) == 1 else ", ".join(targets)
        return [f"{target} = {value}{_comment(statement)}"] if target != value else []

    def _variable(self, tensor: Tensor, spent: list[str], time: float) -> str:
        if tensor not in self.last_use:
            return "_"
        wishes = [identifier(tensor.name)] if tensor.name else ["x", *spent, "h"]
        wishes += [f"{wishes[-1]}_{number}" for number in range(2, 10)]
        carrier = self.carriers.get(tensor)
        outlives_body = self.last_use[tensor] > self.body_end
        barred = set(self.carriers.values()) - {carrier} if outlives_body else set()
        return self._hold(
            tensor, (name for name in [*filter(None, [carrier]), *wishes] if name not in barred), time
        )

    def _hold(self, tensor: Tensor, wishes: Iterable[str], time: float) -> str:
        for name in wishes:
            holder = self.holders.get(name)
            if name not in self.namespace.taken if holder is None else self.last_use.get(holder, -1) <= time:
                self.namespace.taken.add(name)
                break
        else:
            name = self.namespace.claim(identifier(tensor.name or "h"))
        self.names[tensor], self.holders[name] = name, tensor
        return name

    def _loop(self, loop: Repeat) -> list[str]:
        start, end = loop.body[0].time, loop.body[-1].time
        lines, starts = [], Counter(initial for _, initial, _ in loop.carried)
        for stand_in, initial, made in loop.carried:
            self.last_use[stand_in] = max(s.time for s in loop.body if stand_in in s.inputs)
            if starts[initial] == 1 and self.last_use[initial] <= end:
                self.names[stand_in] = self.names[initial]
                self.holders[self.names[initial]] = stand_in
            else:
                name = self._hold(stand_in, [identifier(made.name or "h")], start - 1)
                lines.append(f"{name} = {self.names[initial]}")
            self.carriers[made] = self.names[stand_in]
        for made, final in loop.finals.items():
            if self.last_use.get(final, -1) > end + (loop.times - 1) * len(loop.body):
                self.last_use[made] = end + 1
        self.body_end = end
        lines.append(self._header(loop))
        body = [line for statement in loop.body for line in self._assignment(statement)]
        if moves := {
            name: self.names[made] for made, name in self.carriers.items() if self.names[made] != name
        }:
            body.append(f"{', '.join(moves)} = {', '.join(moves.values())}")
        for made, final in loop.finals.items():
            if self.last_use.get(made, -1) > end:
                name = self.names[final] = self.carriers.get(made) or self.names[made]
                self.holders[name] = final
        self.modules, self.carriers = {}, {}
        return lines + indented(body or ["pass"])

    def _header(self, loop: Repeat) -> str:
        strides = loop.strides
        if not strides:
            return f"for _ in range({loop.times}):"
        is_whole = all(
            s.start == 0 and s.stride == 1 and self.lengths[s.name] == loop.times for s in strides.values()
        )
        if is_whole and len(strides) <= _MOST_ZIPPED:
            for member, stride in strides.items():
                self.modules[member] = self._loop_variable(stride.name, stride.kind, f"{stride.name}_layer")
            lists = ", ".join(f"self.{stride.name}" for stride in strides.values())
            items = lists if len(strides) == 1 else f"zip({lists}, strict=True)"
            return f"for {', '.join(self.modules.values())} in {items}:"
        index = self._loop_variable(None, "i")
        first = min(s.start for s in strides.values()) if all(s.stride == 1 for s in strides.values()) else 0
        self.modules = {
            member: f"self.{s.name}[{_position(s, index, first)}]" for member, s in strides.items()
        }
        return f"for {index} in range({f'{first}, ' * bool(first)}{first + loop.times}):"

    def _loop_variable(self, key: object, *wishes: str) -> str:
        if key not in self.loop_variables:
            self.loop_variables[key] = self.namespace.claim(*map(identifier, wishes))
        return self.loop_variables[key]


def _position(stride: Stride, index: str, first: int) -> str:
    scaled = index if stride.stride == 1 else f"{stride.stride} * {index}"
    return f"{scaled} + {stride.start - first}" if stride.start != first else scaled


def _comment(statement: Statement) -> str:
    shapes = statement.shapes if len(statement.shapes) <= 3 else [*statement.shapes[:1]]
    return (
        "  # "
        + ", ".join(f"[{', '.join(shape)}]" for shape in shapes)
        + ", ..." * (shapes != statement.shapes)
    )
