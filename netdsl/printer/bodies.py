"""Writes one text for all the bodies of a `def`, or for the variants of the whole network."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby

from netdsl.formatter.wrapping import INDENT, WIDTH
from netdsl.ir.names import identifier, is_automatic
from netdsl.operators.declaration import Operator
from netdsl.printer import calls
from netdsl.printer.calls import Definition, Written, name_hint
from netdsl.printer.columns import Scope, Use, is_constant
from netdsl.printer.dataflow import Dataflow, Operand, Origin, Read, TensorList, TensorVariable, Write
from netdsl.printer.literals import atom, literal
from netdsl.printer.loops import LoopScope
from netdsl.printer.merging import Line, Loop, Run, Statement, lines_in, merge
from netdsl.printer.outline import INSTANCE, Body, Item, Step, Tensor, is_light
from netdsl.printer.params import NUMBER

_MOST_NESTED = 5


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line for line in lines]


def _start_of_filling(lines: list[str], tensors: TensorList) -> int:
    """The first line of the outermost statement that first appends to a list."""
    at = next(at for at, line in enumerate(lines) if line.lstrip().startswith(f"{tensors.name}.append("))
    while lines[at].startswith((INDENT, "elif ", "else:")):
        at -= 1
    return at


class BodyWriter:
    def __init__(
        self,
        bodies: Sequence[Body],
        scope: Scope,
        parameters: Mapping[str, str],
        definitions: Mapping[Hashable, Definition],
        spelling: Callable[[Operator], str],
        *,
        is_root: bool,
    ) -> None:
        """`parameters` has the variable of each of the bodies' tensors."""
        self.bodies, self.scope, self.parameters, self.is_root = bodies, scope, parameters, is_root
        self.definitions, self.spelling = definitions, spelling
        runs: dict[Run, list[Item]] = {
            (at,): [*body.items, Step(None, dict(body.results))] for at, body in enumerate(bodies)
        }
        self.statements = merge(runs, fills_rates=scope.params.may_add)
        self.flow = Dataflow(bodies, self.statements, lambda line: self._ports(line)[0])
        self.scopes: dict[Statement, Scope] = {}
        self.loops: dict[Loop, LoopScope] = {}
        self.written: dict[Line, Written] = {}
        #: All the lines that a line's text holds, itself included.
        self.trees: dict[Line, list[Line]] = {line: [line] for line in self.flow.operands}
        self._misnamed, self._counted = self._review_labels()

    def lines(self) -> list[str]:
        self._write_values(self.statements, self.scope)
        self.flow.nest(self.statements, self._may_nest)
        self.flow.allocate(self._may_omit, self._unpacks)
        self._name_variables()
        text = self._text(self.statements, self.scope)
        for tensors in dict.fromkeys(self.flow.lists.values()):
            first = [self.parameters[origin] for origin in tensors.origins if isinstance(origin, str)]
            text.insert(
                0 if first else _start_of_filling(text, tensors), f"{tensors.name} = [{', '.join(first)}]"
            )
        return [*self._opening(), *text]

    def _definition(self, line: Line) -> Definition | None:
        target = line.first.target
        return self.definitions[target.family] if isinstance(target, Body) else None

    def _ports(self, line: Line) -> tuple[list[str], int]:
        return calls.ports_in_order(line, self._definition(line))

    def _unpacks(self, line: Line) -> bool:
        step = line.first
        is_variadic = isinstance(step.target, Operator) and step.target.declared.outputs[0].variadic
        return len(step.outputs) > 1 or (is_variadic and not step.is_sharing)

    def _review_labels(self) -> tuple[set[Line], set[Line]]:
        """The lines whose automatic names would be wrong, and those whose labels end in their run counts."""
        misnamed, uncounted = set[Line](), set[Line]()
        for events in self.flow.events:
            numbers, counts, unnamed = dict[Line, int](), Counter[Line](), dict[Tensor, tuple[Line, Run]]()
            for event in events:
                line, step = event[0], event[0].steps[event[1]]
                if step.is_sharing and is_automatic((step.label or "").partition(".")[0]):
                    # It takes its number when it is first called.
                    unnamed[step.outputs[0]] = event
                    continue
                for each, run in [event, *(unnamed.pop(x) for x in step.inputs if x in unnamed)]:
                    label, count = each.steps[run].label, f".{counts[each]}" if len(run) > 1 else ""
                    is_numbered = each is not line or not step.is_sharing
                    number = numbers.setdefault(each, len(numbers)) if is_numbered else None
                    counts[each] += 1
                    if label and label != f"n{number}{count}":
                        misnamed.add(each)
                    if label and not (count and label.endswith(count)):
                        uncounted.add(each)
        return misnamed, misnamed - uncounted

    def _write_values(self, statements: list[Statement], scope: Scope) -> None:
        # Those that always run come first, so that the others can use their variables.
        for statement in sorted(statements, key=lambda statement: len(statement.runs) < len(scope.runs)):
            self.scopes[statement] = scope
            if isinstance(statement, Loop):
                labels = (line.first.label for line in lines_in(statement.body))
                self.loops[statement] = LoopScope(scope, statement.counts, next(filter(None, labels), ""))
                self._write_values(statement.body, self.loops[statement])
                continue
            target = statement.first.target
            if definition := self._definition(statement):
                written = calls.block_call(statement, scope, definition)
            elif isinstance(target, Operator):
                written = calls.operator_call(statement, scope, self.spelling(target))
            else:
                written = Written("return", [], [])
            written.keywords.extend(calls.settings(statement, scope))
            has_name = INSTANCE not in statement.first.tensors and not self._is_notation(statement)
            if has_name and statement in self._misnamed:
                written.keywords.append(f"name={self._label(statement, scope)}")
            self.written[statement] = written

    def _label(self, line: Line, scope: Scope) -> str:
        labels = {run: step.label or "" for run, step in line.steps.items()}
        stems = {run: label.rpartition(".")[0] for run, label in labels.items()}
        if line in self._counted and is_constant(stems):
            return literal(next(iter(stems.values())))
        return calls.text_of(labels, scope, Use("label", ("label",)), is_whole=scope.depth > 0)

    def _may_nest(self, inner: Line, operand: Operand) -> bool:
        if inner.first.is_sharing or self._unpacks(inner) or not self._reads_well(inner, operand.line):
            return False
        self.trees[operand.line] += self.trees[inner]
        return True

    def _reads_well(self, inner: Line, outer: Line) -> bool:
        """A line holds one layer of substance and what adjusts it, or joins short, nameless branches."""
        operands, tree = self.flow.operands, [*self.trees[outer], *self.trees[inner]]
        if outer.first.target is None:
            return len(operands[outer]) == 1
        room = WIDTH - len(INDENT) * (self.scopes[outer].depth + (not self.is_root))
        reads = [read for write in self.flow.writes[outer, 0][:1] for read in write.reads]
        if len(reads) != 1 or len(operands[reads[0].operand.line]) > 1:
            room -= len("x = ")
        layers = [line for line in tree if not is_light(line.first)]
        if self._length([inner]) > room and len(tree) == 2:
            # It takes several lines anyway.
            return self._is_notation(outer) and len(operands[outer]) == 2
        if self._length(tree) > room or len(tree) > _MOST_NESTED + 2 * (not layers):
            return False
        if is_light(outer.first):
            return len(layers) <= 1 or (len(operands[outer]) > 1 and inner.first.outputs[0].name is None)
        # What follows a layer stays with it, and is not drawn into the next.
        sources = [x.reads[0].writes[0] for x in operands[self.trees[inner][-1]] if x.reads]
        follows = any(len(write.reads) == 1 and not isinstance(write.origin, str) for write in sources)
        is_joined = len(operands[inner]) > 1 and len(self.trees[inner]) > 1
        return len(layers) <= 1 and not follows and not is_joined

    def _length(self, lines: list[Line]) -> int:
        """About how long they are as one expression. Variables have no names yet."""
        operands = [operand for line in lines for operand in self.flow.operands[line]]
        choices = sum(len(x.origins) > 1 and not self.flow.optional.isdisjoint(x.origins) for x in operands)
        names = sum(2 * len(operand.port) for operand in operands)
        names += choices * len("(a if a is not None else b)")
        return sum(self.written[line].length for line in lines) + names + 1

    def _is_notation(self, line: Line) -> bool:
        return isinstance(line.first.target, Operator) and bool(line.first.target.notation)

    def _may_omit(self, operand: Operand) -> bool:
        """Arithmetic names what it reads and what it gives."""
        target, line = operand.line.first.target, operand.line
        while line in self.flow.outer:
            line = self.flow.outer[line]
            first, *others = self.flow.operands[line]
            if others and (first.position is not None or self._ports(line)[1] > 1):
                return False
        if any(isinstance(origin, tuple) and self._is_notation(origin[0]) for origin in operand.origins):
            return False
        if target is None:
            names = list(operand.line.first.tensors)
            is_alone = names == ["out"] if self.is_root else len(names) == 1
            return (
                is_alone
                and all(body.items for body in self.bodies)
                and operand.origins != list(self.parameters)[:1]
            )
        if definition := self._definition(operand.line):
            return list(definition.required) == [operand.port]
        # Without its tensor, a `buffer` would be one that has no value.
        assert isinstance(target, Operator)
        return not (target.notation or target.is_tensor) and target.implicit_port == operand.port

    def _name_variables(self) -> None:
        flow, scope, in_use = self.flow, self.scope, dict[str, TensorVariable]()
        for key, name in self.parameters.items():
            if key in flow.variables:
                flow.variables[key].name = name
                in_use[name] = TensorVariable(list(flow.variables[key].lifetimes), [])
        copies = {copy.final: origin for origin, each in flow.copies.items() for copy in each}
        variables = dict.fromkeys([*flow.variables.values(), *copies])
        for variable in sorted(variables, key=lambda variable: variable.lifetimes[0]):
            if variable.name:
                continue
            wishes = list(self._wishes(variable.origins or [copies[variable]], variable in copies))
            for wish in wishes:
                if wish not in in_use and wish not in scope.namespace.taken | scope.params.namespace.taken:
                    in_use[scope.claim(wish)] = TensorVariable([], [])
                elif wish in self._outputs(variable.origins) and wish not in scope.params.namespace.taken:
                    in_use.setdefault(wish, TensorVariable([], []))
                if wish in in_use and in_use[wish].take(variable.lifetimes):
                    variable.name = wish
                    break
            else:
                variable.name = scope.claim(wishes[-1])
                in_use[variable.name] = TensorVariable(list(variable.lifetimes), [])
        for tensors in dict.fromkeys(flow.lists.values()):
            lines = [origin[0] for origin in tensors.origins if isinstance(origin, tuple)]
            if any(line.first.is_sharing for line in lines):
                tensors.name = scope.claim("instances")
            else:
                tensors.name = scope.claim(*(["skips"] if tensors.is_stack else []), "features", "results")

    def _outputs(self, origins: list[Origin]) -> list[str]:
        """The network's outputs that these tensors are."""
        if not self.is_root or len(self.bodies) > 1 or list(self.bodies[0].results) == ["out"]:
            return []
        reads = (read for origin in origins for write in self.flow.writes[origin] for read in write.reads)
        return [read.operand.port for read in reads if read.operand.line.first.target is None]

    def _wishes(self, origins: list[Origin], is_copy: bool) -> Iterator[str]:
        writes = [write for origin in origins for write in self.flow.writes[origin]]
        steps = [origin[0].first for origin in origins if isinstance(origin, tuple)]
        layers = [name for step in steps if (name := name_hint(step.label)) and not is_automatic(name)]
        names = [identifier(x.tensor.name) for x in writes if x.tensor and x.tensor.name]
        names = [re.sub(r"(_\d+)+$", "", name) for name in dict.fromkeys(names)]
        if any(step.is_sharing for step in steps):
            yield from [*layers[:1], "layer"]
            return
        if steps and not any(step.tensors for step in steps):
            yield from layers[:1]
        ports = {read.operand.port: read.operand for write in writes for read in write.reads}
        if len(ports) == 1 and (operand := next(iter(ports.values()))).line.first.target:
            line_ports, positional = self._ports(operand.line)
            is_side = line_ports.index(operand.port) >= (1 if self._definition(operand.line) else positional)
            yield from [identifier(operand.port)] if is_side else []
        # A tensor that passes along, or is read at once, needs no name of its own.
        if len(origins) == 1 and not is_copy:
            yield from self._outputs(origins)
            is_brief = all(self._is_next(write, read) for write in writes for read in write.reads)
            yield from [] if is_brief else names
        readers = [read.operand.line for write in writes for read in write.reads]
        yield from ["shortcut"] if is_copy and steps and all(map(self._is_notation, readers)) else []
        is_numbered = any((step.label or "")[-2:-1] == "." for step in steps)
        yield from ["x", "h", *([] if is_numbered else layers[:1]), "y", "z", "h_2", "h_3", "h_4", "h_5", "h"]

    def _is_next(self, write: Write, read: Read) -> bool:
        """Whether the statement after a write reads it, and at most one other variable."""
        tree = [line for line in self.trees[self.flow.outermost(read.operand.line)] if line.first.target]
        variables = sum(not operand.nested for line in tree for operand in self.flow.operands[line])
        return read.time - write.time <= max(len(tree), 1) and variables <= 2

    def _opening(self) -> Iterator[str]:
        flow = self.flow
        for name in flow.parameters if self.is_root else ():
            if not any(write.reads for write in flow.writes[name]):
                yield f"unused({name})"
        for key in flow.parameters:
            yield from (f"{copy.final.name} = {self.parameters[key]}" for copy in flow.copies[key])

    def _text(self, statements: list[Statement], scope: Scope) -> list[str]:
        text: list[str] = []
        #: The runs that the branches of the `if` above have not taken.
        left: set[Run] = set()
        for runs, group in groupby([x for x in statements if x not in self.flow.outer], lambda x: x.runs):
            branch = list(group)
            lines = [line for statement in branch for line in self._statement(statement)]
            if len(runs) == len(scope.runs) or not lines:
                text, left = [*text, *lines], set()
                continue
            if runs == left:
                header = "else:"
            elif runs < left:
                header = f"elif {scope.condition(runs, self._flag_hint(branch), sorted(left))}:"
            else:
                header, left = f"if {scope.condition(runs, self._flag_hint(branch))}:", set(scope.runs)
            text += [header, *indented(lines)]
            left -= runs
        return text

    def _flag_hint(self, branch: list[Statement]) -> str:
        steps = [x.first for each in branch if isinstance(each, Line) for x in self.trees[each][::-1]]
        # A name that both branches have does not tell them apart.
        uses = Counter(line.first.label for line in self.trees if isinstance(line.first.target, Operator))
        labels = [step.label for step in steps if step.label and uses[step.label] <= 1]
        modules = (name_hint(label.partition(".")[0]) or name_hint(label) for label in labels)
        names = [name for name in modules if name and not is_automatic(name)]
        if not names and any(getattr(step.target, "notation", None) == "tensor + tensor" for step in steps):
            return "has_residual"
        names += [step.target.name for step in steps if step.target]
        return f"has_{identifier(names[0])}" if names else "variant"

    def _statement(self, line: Statement) -> list[str]:
        if isinstance(line, Loop):
            lines = self.loops[line].finished(indented(self._text(line.body, self.loops[line])))
            last = [origin for origin, loop in self.flow.appended_after.items() if loop is line]
            return lines + [f"{self.flow.lists[x].name}.append({self.flow.variables[x].name})" for x in last]
        if line.first.target is None:
            return self._results(line)
        flow, text, unread = self.flow, self._expression(line), self.flow.unread(line)
        origins: list[Origin] = [(line, at) for at in range(len(line.first.outputs))]
        names = [flow.variables[origin].name if origin in flow.variables else "_" for origin in origins]
        if set(names) <= {"_"}:
            if origins and origins[0] in flow.lists:
                return [f"{flow.lists[origins[0]].name}.append({text})"]
            return [f"unused({text})" if unread and all(unread) else text]
        targets = f"({names[0]},)" if self._unpacks(line) and len(names) == 1 else ", ".join(names)
        if line.first.is_sharing and line not in self._misnamed:
            # Assigned to a variable, it would take that name. In a list it does not.
            text = f"[{text}]"
            names[0] = flow.variables[origins[0]].name = f"{targets}[0]"
        lines = [f"{targets} = {text}", *([f"unused({names[0]})"] if any(unread) else [])]
        for origin, name in zip(origins, names, strict=True):
            if origin in flow.lists and origin not in flow.appended_after:
                lines.append(f"{flow.lists[origin].name}.append({name})")
            lines += [f"{copy.final.name} = {name}" for copy in flow.copies[origin]]
        return lines

    def _results(self, line: Line) -> list[str]:
        operands = self.flow.operands[line]
        if operands and operands[0].is_current:
            return []
        texts = {operand.port: self._operand(operand) for operand in operands}
        if self.is_root and not (
            list(texts) == ["out"] and (last := operands[0].nested) and not self._is_notation(last)
        ):
            moves = {name: text for name, text in texts.items() if name != text}
            return [f"{', '.join(moves)} = {', '.join(moves.values())}"] if moves else []
        inner = [x for each in self.trees[line][1:] for x in self.flow.operands[each]]
        is_bare = len(self.trees[line]) > 1 and (self.is_root or all(x.is_current or x.nested for x in inner))
        return [("" if is_bare else "return ") + (", ".join(texts.values()) or "None")]

    def _expression(self, line: Line) -> str:
        (callee, positional, keywords), step = self.written[line], line.first
        operands, definition = self.flow.operands[line], self._definition(line)
        if isinstance(step.target, Operator) and step.target.notation:
            sides = [partial(self._operand, operand) for operand in operands]
            return calls.in_notation(step.target.notation, self.written[line], list(sides))
        if step.is_sharing:
            return f"shared({', '.join([callee, *positional, *keywords])})"
        ports, count = self._ports(line)
        names = definition.required | definition.optional if definition else {}
        first, named = list[str](), list[str]()
        if definition and not definition.required and next(iter(names), None) not in ports:
            named.append(f"{next(iter(names.values()))}=None")
        for operand in operands:
            if operand.port == INSTANCE:
                callee = atom(self._operand(operand))
            elif operand.is_current:
                continue
            elif ports.index(operand.port) < count:
                first.append(self._operand(operand))
            else:
                named.append(f"{names.get(operand.port, operand.port)}={self._operand(operand)}")
        late = [each for each in keywords if each.startswith("name=")]
        keywords = [each for each in keywords if each not in late]
        return f"{callee}({', '.join([*first, *positional, *keywords, *named, *late])})"

    def _operand(self, operand: Operand, precedence: int = 0) -> str:
        if operand.nested:
            text = self._expression(operand.nested)
            return f"({text})" if calls.precedence(operand.nested) < precedence else text
        if operand.variable:
            return operand.variable.final.name
        scope, choices = self.scopes[operand.line], dict[str, list[Run]]()
        from_list = self._from_list(operand, operand.in_list) if operand.in_list else None
        for read in operand.reads:
            choices.setdefault(from_list or self.flow.variables[read.writes[0].origin].name, []).append(
                read.run
            )
        left = operand.line.runs
        if absent := left - {read.run for read in operand.reads}:
            choices["None"] = list(absent)
        *first, last = choices
        text = ""
        for name in first:
            text += f"{name} if {scope.condition(set(choices[name]), f'uses_{name}', sorted(left))} else "
            left -= set(choices[name])
        return f"({text}{last})" if first and precedence else text + last

    def _from_list(self, operand: Operand, tensors: TensorList) -> str:
        if tensors.is_stack:
            return f"{tensors.name}.pop()"
        scope, use = self.scopes[operand.line], Use(NUMBER, ("index",))
        places = {read.run: [tensors.places[write] for write in read.writes] for read in operand.reads}
        lengths = {read.run: tensors.length_at(read) for read in operand.reads}
        if not operand.is_starred:
            starts = {run: each[0] for run, each in places.items()}
            ends = {run: at - lengths[run] for run, at in starts.items()}
            is_from_end = is_constant(ends) and not is_constant(starts)
            return f"{tensors.name}[{scope.expression(ends if is_from_end else starts, use)}]"
        if all(each == list(range(lengths[run])) for run, each in places.items()):
            return f"*{tensors.name}"
        if all(each == list(range(each[0], each[-1] + 1)) for each in places.values()):
            start = scope.expression({run: each[0] for run, each in places.items()}, use)
            if all(each[-1] + 1 == lengths[run] for run, each in places.items()):
                return f"*{tensors.name}[{start}:]"
            stop = scope.expression({run: each[-1] + 1 for run, each in places.items()}, use)
            return f"*{tensors.name}[{start}:{stop}]"
        chosen = scope.expression(
            {run: tuple(each) for run, each in places.items()}, Use(NUMBER, ("chosen",))
        )
        at = scope.claim("at")
        return f"*[{tensors.name}[{at}] for {at} in {atom(chosen)}]"
