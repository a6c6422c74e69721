"""Writes the lines of each block."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from netdsl.analysis.variables import Assignment, Copy, Expression
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Block, BlockCall, Call, OpCall, Value
from netdsl.ir.walking import producers
from netdsl.operators.arguments import TENSOR_INDEX
from netdsl.operators.lowering import ATOM, SIGN, precedences
from netdsl.operators.registry import Registry
from netdsl.printer.arguments import Argument, Settings, Widths, operator_arguments, subscript
from netdsl.printer.definitions import Definitions
from netdsl.printer.lines import (
    Hole,
    Item,
    Iterations,
    LayerName,
    Line,
    Part,
    is_automatic,
    is_listed,
    joined,
    literal,
    outline,
)
from netdsl.printer.plans import Plan, PlannedLoop, Step, unpacks

_SHORTEST_RANGE = 2


class Style(NamedTuple):
    widths: Widths
    #: In loops, keep each layer's line the same in every iteration, by passing it all it needs in variables.
    #: Notation takes no `name=`, so this is the only way to keep its automatic name in an irregular loop.
    indirect: bool


class Statements:
    def __init__(
        self, graph: Graph, definitions: Definitions, plans: Mapping[Block, Plan], style: Style
    ) -> None:
        self.graph, self.definitions, self.plans, self.style = graph, definitions, plans, style
        self.settings, self.registry = Settings(graph), Registry()
        self.blocks = {call: block for block, plan in plans.items() for call in plan.live.times}
        # Both are decided for all the runs of a call together, so that one line can serve them.
        self._explicit = {call.site for call in self.blocks if not self._can_omit_input(call)}
        self._assigned = {call.site for plan in plans.values() for call in self._read_by_variable(plan)}
        self._shared: dict[str, list[Call]] = defaultdict(list)
        for call in self.blocks:
            if call.shared:
                self._shared[definitions.variable_of(call.shared)].append(call)
        self._presets: dict[str, bool] = {}
        self.plan = plans[graph.root]
        #: The variables whose last assignment was left out.
        self._unset: set[str] = set()
        self._temporaries = ["layer", "inputs", "options", "result"]

    def _is_indirect(self, call: Call) -> bool:
        return self.style.indirect and self.plans[self.blocks[call]].is_in_loop(call)

    def _can_omit_input(self, call: Call) -> bool:
        if call not in self.plans[self.blocks[call]].reading_current or self._is_indirect(call):
            return False
        if isinstance(call, BlockCall):
            return len(call.inputs) == 1 and not self.definitions.borrowed(call.block)
        operator = call.operation.operator
        return not operator.notation and operator.implicit_port == call.operation.ports[0]

    def _ends_with_result(self, plan: Plan) -> bool:
        """Whether the current tensor is the result, with no more said."""
        is_root = plan.block is self.graph.root
        if is_root and (list(self.graph.outputs) != ["out"] or "out" in plan.namespace.taken):
            return False
        return plan.block.results == (plan.current,) and bool(plan.steps)

    def _read_by_variable(self, plan: Plan) -> list[Call]:
        read = [x for call in plan.live.times for x in call.inputs[call.site not in self._explicit :]]
        read += () if self._ends_with_result(plan) else plan.block.results
        made = producers(plan.block)
        return [made[value] for value in read if value in made]

    def body(self, block: Block) -> list[Item]:
        plan = self.plan = self.plans[block]
        self._unset = set()
        if self.style.indirect:
            self._temporaries = [plan.namespace.claim(x) for x in ("layer", "inputs", "options", "result")]
        items = list(self._instances(block))
        items += [Line([f"{name} = []"]) for name in dict.fromkeys(name for name, _ in plan.stored.values())]
        if block is self.graph.root:
            inputs = self.graph.inputs.items()
            items += [Line([f"unused({name})"]) for name, value in inputs if not plan.live.reads[value]]
        results = [self._variable(*pair) for pair in zip(block.results, plan.results, strict=True)]
        last, is_root = plan.steps[-1] if plan.steps else None, block is self.graph.root
        is_assigned = isinstance(last, Assignment) and last.value.call.site in self._assigned
        if self._ends_with_result(plan) and not is_assigned:
            if is_root or not isinstance(last, Assignment) or unpacks(last.value.call):
                return items + self._items(plan.steps)
            word = "return " if self._reads_variables(last.value) else ""
            return [*items, *self._items(plan.steps[:-1]), Line([word, *self._expression(last.value)])]
        items += self._items(plan.steps)
        if not is_root:
            return [*items, Line(["return ", *(joined(results) or ["None"])])]
        moves = {name: x for name, x in zip(self.graph.outputs, results, strict=True) if x != [name]}
        return [*items, Line([", ".join(moves), " = ", *joined(list(moves.values()))])] if moves else items

    def _reads_variables(self, expression: Expression) -> bool:
        operands = expression.operands[expression.call.site not in self._explicit :]
        return any(isinstance(x, str) or self._reads_variables(x) for x in operands)

    def _items(self, steps: list[Step]) -> list[Item]:
        items: list[Item] = []
        for step in steps:
            if isinstance(step, PlannedLoop):
                items.append(Iterations(list(map(self._items, step.iterations)), step.loop))
            elif isinstance(step, Copy):
                moves = {to: name for to, name in zip(*step, strict=True) if name not in self._unset}
                self._unset = (self._unset | set(step.targets)) - moves.keys()
                items += [Line([f"{', '.join(moves)} = {', '.join(moves.values())}"])] if moves else []
            elif self._is_indirect(step.value.call):
                items += self._indirect(step)
            else:
                items.append(Line(self._assignment(step, self._expression(step.value))))
        return items

    def _assignment(self, step: Assignment, value: list[Part]) -> list[Part]:
        call, targets = step.value.call, step.targets
        if self.plan.is_unused(call):
            self._unset.update(targets)
            return ["unused(", *value, ")"]
        if call.outputs and call.outputs[0] in self.plan.stored:
            return [f"{self.plan.stored[call.outputs[0]][0]}.append(", *value, ")"]
        if not targets or (not unpacks(call) and call.site not in self._assigned):
            self._unset.update(targets)
            return value
        self._unset.difference_update(targets)
        return [
            f"({targets[0]},)" if unpacks(call) and len(targets) == 1 else ", ".join(targets),
            " = ",
            *value,
        ]

    def _indirect(self, step: Assignment) -> list[Line]:
        call, (layer, inputs, options, result) = step.value.call, self._temporaries
        # What passes through a list does not take the name of that variable.
        lines: list[list[Part]]
        if isinstance(call, OpCall) and call.operation.operator.notation:
            operands = self._notation_operands(step.value)
            lines = [[f"{inputs} = [", *joined(operands), "]"]]
            value = _notation(call, [[f"{inputs}[{at}]"] for at in range(len(operands))])
        else:
            callee, arguments = self._callee(call), self._call_arguments(step.value)
            arguments += (
                []
                if call.shared
                else [
                    Argument(
                        "name",
                        [literal(call.name) if is_listed(call) else Hole(f"f{literal(call.label)}", "label")],
                    )
                ]
            )
            keywords: list[list[Part]] = [
                [f'"{key}": ', *(_required(part) for part in parts)] for key, parts in arguments if key
            ]
            lines = [[f"{inputs} = [", *joined([parts for key, parts in arguments if not key]), "]"]]
            lines.append([f"{options} = {{", *joined(keywords), "}"])
            if "@" not in str(callee[0]):
                lines.append([f"{layer} = [", *callee, "]"])
                callee = [f"{layer}[0]"]
            value = [*callee, f"(*{inputs}, **{options})", LayerName(call, False)]
        lines += [[f"{result} = [", *value, "]"], self._assignment(step, [f"{result}[0]"])]
        return [Line(parts, call.site) for parts in lines if parts != [f"{result}[0]"]]

    def _variable(self, value: Value, name: str) -> list[Part]:
        if value not in self.plan.stored:
            return [name]
        name, index = self.plan.stored[value]
        return [f"{name}[", Hole(str(index), "index"), "]"]

    def _operand(self, expression: Expression, slot: int, precedence: int = 0) -> list[Part]:
        operand = expression.operands[slot]
        if isinstance(operand, str):
            return self._variable(expression.call.inputs[slot], operand)
        parts = self._expression(operand)
        return ["(", *parts, ")"] if _precedence(operand.call) < precedence else parts

    def _notation_operands(self, expression: Expression) -> list[list[Part]]:
        call = expression.call
        assert isinstance(call, OpCall)
        words = str(call.operation.operator.notation).split()
        if len(words) == 1:
            return [
                self._operand(expression, slot, 0 if slot else _precedence(call))
                for slot in range(len(call.inputs))
            ]
        slots = iter(range(len(call.inputs)))
        return [
            _number(call, needed) if word == "number" else self._operand(expression, next(slots), needed)
            for word, needed in zip(words[::2], precedences(words[1])[1:], strict=True)
        ]

    def _expression(self, expression: Expression) -> list[Part]:
        call = expression.call
        if isinstance(call, OpCall) and call.operation.operator.notation:
            return _notation(call, self._notation_operands(expression))
        arguments = _written(self._call_arguments(expression))
        arguments.append([LayerName(call, not call.shared)])
        return [*self._callee(call), "(", *joined(arguments), ")"]

    def _callee(self, call: Call) -> list[Part]:
        if call.shared:
            name = self.definitions.variable_of(call.shared)
            is_in_list = is_listed(call) or is_automatic(call.name)
            return [f"{name}[", Hole(str(call.run or 0), "index"), "]"] if is_in_list else [name]
        if isinstance(call, OpCall):
            # A plugin may have newer versions than the graph shows.
            operator = call.operation.operator
            if not operator.is_built_in or self.registry.find(operator.name) is not operator:
                return [operator.identity]
        return [self.definitions.callee(call)]

    def _call_arguments(self, expression: Expression) -> list[Argument]:
        call = expression.call
        found = self._block_inputs(expression) if isinstance(call, BlockCall) else self._ports(expression)
        found = found if call.site in self._explicit else found[1:]
        if not call.shared:
            found += [*self._values(call), *self._settings(call)]
        elif not self._has_preset(self.definitions.variable_of(call.shared)):
            found += self._values(call)
        return sorted(found, key=lambda argument: bool(argument.keyword))

    def _block_inputs(self, expression: Expression) -> list[Argument]:
        block, definitions = expression.call.block, self.definitions
        assert block is not None
        names, signature = definitions.tensors(block), definitions.of[block].signature
        found = [
            Argument(
                "" if names[: at + 1] == signature[: at + 1] else names[at], self._operand(expression, at)
            )
            for at in range(len(block.parameters))
        ]
        borrowed = [Argument(name, [name]) for name in definitions.borrowed(block)]
        return (found or [Argument(names[0], ["None"])]) + borrowed

    def _ports(self, expression: Expression) -> list[Argument]:
        call = expression.call
        assert isinstance(call, OpCall)
        ports, stored = call.operation.ports, self.plan.stored
        required = [port.name for port in call.operation.operator.declared.inputs if not port.optional]
        found = []
        # Neighbours in a list are passed as a slice of it, so that the line need not grow with the list.
        places = [stored.get(x) if "[" in port else None for x, port in zip(call.inputs, ports, strict=True)]
        keys = [(place[0], place[1] - at) if place else at for at, place in enumerate(places)]
        for key, group in groupby(range(len(ports)), keys.__getitem__):
            at, *others = group
            if isinstance(key, tuple) and len(others) + 1 >= _SHORTEST_RANGE:
                bounds = subscript([slice(key[1] + at, key[1] + others[-1] + 1)])
                found.append(Argument("", [f"*{key[0]}[", *bounds, "]"]))
                continue
            is_positional = "[" in ports[at] or list(ports[: at + 1]) == required[: at + 1]
            found.append(Argument("" if is_positional else ports[at], self._operand(expression, at)))
        return found

    def _values(self, call: Call) -> list[Argument]:
        if isinstance(call, OpCall):
            return operator_arguments(call.operation, self.style.widths)
        definition, found = self.definitions.of[call.block], []
        variables, run = definition.variables, (definition.blocks[call.block],)
        for name in definition.values:
            default = variables.defaults.get(name)
            text = variables.columns[name].get(run, default or "None")
            is_positional = default is None and 0 < len(call.inputs) == len(definition.signature)
            hole = Hole(text, name, default, is_optional=default is not None)
            found.append(Argument("" if is_positional else name, [hole]))
        return found

    def _settings(self, call: Call) -> list[Argument]:
        if isinstance(call, BlockCall):
            return []
        return list(self.settings.of(call, self.definitions.prefixes(self.plan.block)))

    def _has_preset(self, variable: str) -> bool:
        """Whether the arguments can stand in `shared(...)`, as all the calls of an instance agree on them."""
        if variable not in self._presets:
            calls, known = self._shared[variable], dict[str, list[Argument]]()
            self._presets[variable] = (
                len(set(map(self.definitions.callee, calls))) == 1
                and all(
                    known.setdefault(call.path, self._values(call)) == self._values(call) for call in calls
                )
                and len({outline(joined(_written(values))) for values in known.values()}) == 1
            )
        return self._presets[variable]

    def _instances(self, block: Block) -> Iterator[Item]:
        members: dict[str, list[Call]] = defaultdict(list)
        for call in block.members:
            if call.shared and call.path not in self.graph.externs:
                members[self.definitions.variable_of(call.shared)].append(call)
        for variable, calls in members.items():
            is_list, made = is_listed(calls[0]), []
            # One line makes all the instances of a list, so each has every setting that any has.
            settings = [dict(self._settings(call)) for call in calls]
            keys = dict.fromkeys(key for each in settings for key in each)
            for call, own in zip(calls, settings, strict=True):
                arguments = [Argument("", [Hole(self.definitions.callee(call), "kind")])]
                arguments += self._values(call) if self._has_preset(variable) else []
                arguments += [Argument(key, own.get(key, [Hole("None", f"{key}_setting")])) for key in keys]
                written = _written(arguments)
                if is_automatic(call.name):
                    written.append([LayerName(call, True, is_instance=True)])
                elif is_list or variable != call.label:
                    written.append([f"name={literal(call.name if is_list else call.label)}"])
                made.append(["shared(", *joined(written), ")"])
            if is_list:
                yield Line([f"{variable} = []"])
                yield Iterations([[Line([f"{variable}.append(", *each, ")"])] for each in made])
            elif is_automatic(calls[0].name):
                # In a list, it does not take the variable's name.
                yield Line([f"{variable} = [", *made[0], "]"])
            else:
                yield Line([f"{variable} = ", *made[0]])


def _written(arguments: list[Argument]) -> list[list[Part]]:
    """Those that may be left out come last."""
    written = [parts if not key or _is_optional(parts) else [f"{key}=", *parts] for key, parts in arguments]
    return sorted(written, key=_is_optional)


def _is_optional(parts: list[Part]) -> bool:
    return isinstance(parts[0], Hole) and parts[0].is_optional


def _required(part: Part) -> Part:
    return part._replace(is_optional=False) if isinstance(part, Hole) else part


def _precedence(call: Call) -> int:
    notation = call.operation.operator.notation if isinstance(call, OpCall) else None
    if notation and " " in notation:
        return precedences(notation.split()[1])[0]
    return SIGN if notation in ("-tensor", "~tensor") else ATOM


def _number(call: OpCall, precedence: int) -> list[Part]:
    hole = Hole(literal(call.operation.arguments["operand"]), "amount", is_operand=True)
    return ["(", hole, ")"] if precedence > SIGN and hole.text[0] == "-" else [hole]


def _notation(call: OpCall, operands: list[list[Part]]) -> list[Part]:
    notation, name = str(call.operation.operator.notation), LayerName(call, False)
    if notation in ("-tensor", "~tensor"):
        return [notation[0], *operands[0], name]
    if notation in ("tensor[items]", "tensor[indices]"):
        indices = iter(operands[1:])
        items = [
            next(indices) if item == TENSOR_INDEX else subscript([item])
            for item in call.operation.arguments["subscript"]
        ]
        return [*operands[0], "[", *joined(items), "]", name]
    return [*operands[0], f" {notation.split()[1]} ", *operands[1], name]
