"""Writes the lines of a `forward`, given the code of each call."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property

from netdsl.analysis.liveness import liveness
from netdsl.analysis.repeats import Repeat, roll
from netdsl.analysis.variables import Assignment, Copy, Expression, ForLoop, Statement, schedule
from netdsl.codegen.attributes import attribute
from netdsl.codegen.printing import Code, Member, Use, literal
from netdsl.codegen.wrapping import indented
from netdsl.ir.names import RUN, Namespace, identifier, labelled
from netdsl.ir.nodes import Block, Call, Value
from netdsl.operators.lowering import ANY

_LONGEST_NESTED = 64
_MOST_ZIPPED = 3
_MOST_SHAPES = 3


class CallCode:
    """The code of one call, whose tensors have no variables yet."""

    def __init__(self, code: Code, unpacks: bool, shapes: list[list[str]]) -> None:
        #: `unpacks` says that it gives a tuple. `shapes` has the shape of each output, for the comment.
        self.code, self.unpacks, self.shapes = code, unpacks, shapes

    @property
    def key(self) -> Hashable:
        """Equal for calls that one line of a loop can make."""
        parts = [part._replace(run=None) if isinstance(part, Member) else part for part in self.code.parts]
        return self.unpacks, *parts

    @cached_property
    def width(self) -> int:
        """About how many characters it takes."""
        return sum(
            len(part) if isinstance(part, str) else 2 if isinstance(part, Use) else 7 + len(part.name)
            for part in self.code.parts
        )


class ForwardWriter:
    """The variables of the `kept` parameters are never assigned to."""

    def __init__(
        self, block: Block, codes: dict[Call, CallCode], namespace: Namespace, kept: Sequence[Value] = ()
    ) -> None:
        self.block, self.codes, self.namespace, self.kept = block, codes, namespace, kept
        #: For an arm of a branch: the one variable that it returns, which the caller declares a tensor.
        self.undeclared: list[str] = []
        #: How many layers are in each container.
        labels = [call.label for call in block.members]
        self._lengths = Counter(
            label[:at] for label in labels for at, sign in enumerate(label) if sign == "."
        )
        self._loop_variables: dict[object, str] = {}
        #: Inside a loop: the text of each submodule that changes, and each call's last counterpart.
        self._modules: dict[tuple[Call, int], str] = {}
        self._last_calls: dict[Call, Call] = {}

    def lines(
        self, parameters: dict[Value, str], keys: Sequence[str], contiguous: Sequence[Value]
    ) -> list[str]:
        """With `keys`, several results are returned as a dict. Those in `contiguous` are made so."""
        needed = self.block._replace(results=(*self.block.results, *self.kept))
        live = liveness(needed)
        rolled = roll(self.block.body, live, lambda call: self.codes[call].key)
        statements, results = schedule(needed, rolled, live, parameters, self.namespace, self._may_nest)
        results = results[: len(self.block.results)]
        if self.block.branch and len(results) == 1:
            self.undeclared = results
        # After a loop, a type checker still allows for the parameter, in case the loop never ran.
        assigned = {name for each in statements if not isinstance(each, ForLoop) for name in each.targets}
        known = set(parameters.values()) - assigned
        last = statements[-1] if statements else None
        if (
            isinstance(last, Assignment)
            and not (contiguous or self.block.branch)
            and last.value.call.outputs == self.block.results
            and not self.codes[last.value.call].unpacks
        ):
            lines = self._lines_of(statements[:-1])
            return [*lines, *self._return(self._text(last.value), self._comment(last.value.call), known)]
        pairs = zip(self.block.results, results, strict=True)
        results = [f"{name}.contiguous()" if value in contiguous else name for value, name in pairs]
        returned = ", ".join(results)
        if len(keys) > 1:
            items = (f"{literal(key)}: {name}" for key, name in zip(keys, results, strict=True))
            returned = f"{{{', '.join(items)}}}"
        lines = self._lines_of(statements)
        if len(results) == 1:
            return [*lines, *self._return(returned, "", known)]
        return [*lines, f"return {returned}" if results else "pass"]

    def _return(self, value: str, comment: str, known: set[str]) -> list[str]:
        """To a type checker, a module's result is `Any`. It takes only the `known` variables for tensors."""
        if value in known or self.block.branch:
            return [f"return {value}{comment}"]
        name = self.namespace.claim("out", "result")
        return [f"{name}: Tensor = {value}{comment}", f"return {name}"]

    def _may_nest(self, inner: Sequence[Call], outer: Sequence[Call]) -> bool:
        if self.codes[inner[0]].unpacks or len(self.codes[inner[0]].code.parts) > _LONGEST_NESTED:
            return False
        if sum(self.codes[call].width - 2 for call in (*inner, *outer)) > _LONGEST_NESTED:
            return False
        slot = outer[0].inputs.index(inner[0].outputs[0])
        return (
            sum(isinstance(part, Use) and part.slot == slot for part in self.codes[outer[0]].code.parts) == 1
        )

    def _lines_of(self, statements: Sequence[Statement]) -> list[str]:
        lines = []
        for statement in statements:
            if isinstance(statement, ForLoop):
                lines += self._loop(statement)
            elif isinstance(statement, Copy):
                lines.append(f"{', '.join(statement.targets)} = {', '.join(statement.sources)}")
            else:
                lines += self._assignment(statement)
        return lines

    def _assignment(self, statement: Assignment) -> list[str]:
        targets, call, value = statement.targets, statement.value.call, self._text(statement.value)
        target = f"({targets[0]},)" if self.codes[call].unpacks and len(targets) == 1 else ", ".join(targets)
        return [] if target == value else [f"{target} = {value}{self._comment(call)}"]

    def _text(self, operand: str | Expression, precedence: int = ANY) -> str:
        if isinstance(operand, str):
            return operand
        call, texts = operand.call, []
        for part in self.codes[call].code.at(precedence):
            if isinstance(part, Use):
                texts.append(self._text(operand.operands[part.slot], part.precedence))
            elif isinstance(part, Member):
                texts.append(
                    self._modules.get((call, part.number)) or attribute(labelled(part.name, part.run))
                )
            else:
                texts.append(part)
        return "".join(texts)

    def _comment(self, call: Call) -> str:
        ends = self.codes[call].shapes, self.codes[self._last_calls.get(call, call)].shapes
        shapes = [f"[{', '.join(_merged_shape(first, last))}]" for first, last in zip(*ends, strict=True)]
        return "  # " + ", ".join(shapes if len(shapes) <= _MOST_SHAPES else [shapes[0], "..."])

    def _loop(self, loop: ForLoop) -> list[str]:
        self._last_calls = dict(zip(loop.repeat.body, loop.repeat.iterations[-1], strict=True))
        header = self._header(loop.repeat)
        body = self._lines_of(loop.body)
        self._modules, self._last_calls = {}, {}
        return [header, *indented(body or ["pass"])]

    def _header(self, repeat: Repeat) -> str:
        """The `for` line. It also decides how the body names its submodules."""
        times = len(repeat.iterations)
        moving = [
            (call, part, stride)
            for call in repeat.body
            for part in self.codes[call].code.parts
            if isinstance(part, Member) and (stride := repeat.strides[call][part.number])
        ]
        if not moving:
            return f"for _ in range({times}):"
        kinds = {_list_of(member): member.kind for _, member, _ in moving}
        are_whole = all(
            (m.run, stride, self._lengths[_list_of(m)]) == (0, 1, times) for _, m, stride in moving
        )
        if are_whole and len(kinds) <= _MOST_ZIPPED:
            names = {name: self._loop_variable(name, kind, f"{name}_layer") for name, kind in kinds.items()}
            self._modules = {(call, member.number): names[_list_of(member)] for call, member, _ in moving}
            lists = ", ".join(map(attribute, names))
            items = lists if len(names) == 1 else f"zip({lists}, strict=True)"
            return f"for {', '.join(names.values())} in {items}:"
        index = self._loop_variable(None, "i")
        first = min(m.run or 0 for _, m, _ in moving) if all(stride == 1 for *_, stride in moving) else 0
        for call, member, stride in moving:
            position = _position((member.run or 0) - first, stride, index)
            self._modules[call, member.number] = attribute(labelled(member.name, RUN), position)
        bounds = f"{first}, {first + times}" if first else times
        return f"for {index} in range({bounds}):"

    def _loop_variable(self, key: object, *wishes: str) -> str:
        if key not in self._loop_variables:
            self._loop_variables[key] = self.namespace.claim(*map(identifier, wishes))
        return self._loop_variables[key]


def _list_of(member: Member) -> str:
    """The path of its list. If its number is not last in its name, no container has this path."""
    return member.name.removesuffix(f".{RUN}")


def _position(offset: int, stride: int, index: str) -> str:
    scaled = index if abs(stride) == 1 else f"{abs(stride)} * {index}"
    if stride < 0:
        return f"{offset} - {scaled}"
    return f"{scaled} + {offset}" if offset else scaled


def _merged_shape(first: list[str], last: list[str]) -> list[str]:
    """One comment for the first and last iterations: `_` is a size that differs between them."""
    if len(first) != len(last):
        return ["..."]
    return [size if size == other else "_" for size, other in zip(first, last, strict=True)]
