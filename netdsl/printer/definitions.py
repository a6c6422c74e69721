"""Writes a `def` for each family of blocks, and then the network's own statements."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter

from netdsl.evaluator.builtins import BUILTINS
from netdsl.ir.names import RESERVED, Namespace
from netdsl.operators.arguments import REQUIRED
from netdsl.operators.declaration import Operator
from netdsl.operators.registry import Registry
from netdsl.operators.validation import SETTINGS
from netdsl.printer.bodies import BodyWriter, indented
from netdsl.printer.calls import Definition
from netdsl.printer.columns import Column, Scope, Use, Variable, VariantScope
from netdsl.printer.literals import as_name, literal
from netdsl.printer.outline import Body, all_steps, steps_in
from netdsl.printer.params import SIZE, Params

#: The usual names of the axes, by the rank and the axis of the features.
_AXES = {(2, 1): "BD", (3, 1): "BCT", (3, 2): "BTD", (4, 1): "BCHW", (4, 3): "BHWC", (5, 1): "BCDHW"}
_WORDS = re.compile(r'(?<!f)"(?:\\.|[^"\\])*"|\w+')


class Definitions:
    def __init__(self, roots: Sequence[Body], free: Sequence[str], params: Params) -> None:
        self.roots, self.free, self.params, self.registry = roots, free, params, Registry()
        steps = [step for root in roots for step in all_steps(root.items)]
        self.families: dict[Hashable, list[Body]] = defaultdict(list)
        for step in steps:
            if isinstance(step.target, Body) and not step.is_sharing:
                self.families[step.target.family].append(step.target)
        called = {step.target.name for step in steps if isinstance(step.target, Operator)}
        self.inputs = [name for root in roots for name in root.parameters]
        #: What has a meaning already, so a `def` of that name would hide it.
        self.callable = {*BUILTINS, *called}
        self.defined = {*self.callable, *free, *self.inputs}
        params.namespace.taken |= {*BUILTINS, *called, *free, *SETTINGS, "_"}
        self.definitions: dict[Hashable, Definition] = {}

    def lines(self, given: list[Mapping[str, bool]]) -> Iterator[str]:
        """`given` tells the roots apart."""
        order: TopologicalSorter[Hashable] = TopologicalSorter()
        for family, bodies in self.families.items():
            inner = (step.target for body in bodies for step in steps_in(body.items))
            order.add(family, *(each.family for each in inner if isinstance(each, Body)))
        sorted_families = list(order.static_order())
        taken = self.params.namespace.taken
        names = Namespace({*taken, *self.inputs})
        variables = {x: names.claim(as_name(self.families[x][0].name)) for x in sorted_families}
        taken.update(variables.values())
        self.callable -= {x.name for x in self.params.offered}
        for family in sorted_families:
            yield from [*self._definition(family, variables[family]), ""]
        outputs = [name for root in self.roots for name in root.results]
        scope = VariantScope(given, Namespace({*self.inputs, *outputs, "out"}), self.params)
        self.params.local_names |= {*self.inputs, *outputs}
        inputs = {name: name for name in self.inputs}
        yield from BodyWriter(
            self.roots, scope, inputs, self.definitions, self._spelling, is_root=True
        ).lines()

    def _spelling(self, operator: Operator) -> str:
        """A plugin may have newer versions than the one that ran."""
        latest = self.registry.find(operator.name)
        is_latest = operator.is_built_in and latest is not None and latest.identity == operator.identity
        return operator.name if is_latest or operator.category == "extern" else operator.identity

    def _definition(self, family: Hashable, variable: str) -> list[str]:
        bodies = self.families[family]
        scope = Scope([(at,) for at in range(len(bodies))], Namespace(), self.params)
        keys = list(dict.fromkeys(key for body in bodies for key in body.parameters)) or ["x"]
        # The table shows these names, and a tensor hides no operator.
        spare = Namespace()
        spare.taken = self.params.namespace.taken - self.callable - RESERVED
        names = {key: spare.claim(as_name(key)) for key in keys}
        scope.namespace.taken.update(names.values())
        self.params.local_names.update(names.values())
        required = {key: name for key, name in names.items() if all(key in x.parameters for x in bodies)}
        optional = {key: name for key, name in names.items() if key not in required}
        definition = Definition(variable, {body: at for at, body in enumerate(bodies)}, required, optional)
        for key, name in optional.items():
            column: Column = {(at,): key in body.parameters for at, body in enumerate(bodies)}
            scope.known.append(Variable(name, column, Use("given", (name,))))
        sizes = {key: self._offer_sizes(key, bodies, scope) for key in required}
        scope.offered = {
            name: {(at,): body.arguments[name] for at, body in enumerate(bodies)}
            for name in bodies[0].arguments
            if all(name in body.arguments for body in bodies)
        }
        results = {(at,): body.results.get("0") for at, body in enumerate(bodies)}
        scope.result_widths = {
            run: x.shape[x.features] for run, x in results.items() if x and x.shape and x.features
        }
        lines = BodyWriter(bodies, scope, names, self.definitions, self._spelling, is_root=False).lines()
        definition.values = scope.variables
        self.definitions[family] = definition

        parameters: list[str] = []
        for key, name in required.items():
            annotation, lines = self._annotation(sizes[key], lines, parameters)
            parameters.append(name + annotation)
        defaults = {each.text: definition.default_of(each) for each in definition.values}
        parameters += [name for name, default in defaults.items() if default is REQUIRED and required]
        parameters += [f"{name}=None" for name in optional.values()]
        for name, default in defaults.items():
            if default is not REQUIRED or not required:
                parameters.append(f"{name}={literal(None if default is REQUIRED else default)}")
        name = variable if self.params.may_add else as_name(bodies[0].name)
        lines = [f"def {name}({', '.join(parameters)}):", *indented(lines or ["pass"])]
        # The table shows a block's own name, so that is kept, and whatever it hides is put back.
        hides = name in self.defined
        self.defined |= {name, variable}
        if name == variable:
            return lines
        return (
            [f"_ = {name}", *lines, f"{variable}, {name} = {name}, _"]
            if hides
            else [*lines, f"{variable} = {name}"]
        )

    def _offer_sizes(self, key: str, bodies: list[Body], scope: Scope) -> list[Variable]:
        """The sizes of a tensor are there for formulas, at the price of an annotation."""
        tensors = [body.parameters[key] for body in bodies]
        shapes = [tensor.shape for tensor in tensors if tensor.shape]
        if len(shapes) < len(bodies) or len(set(map(len, shapes))) > 1 or len(scope.known) > 8:
            return []
        rank, features = len(shapes[0]), tensors[-1].features
        if features is None:
            features = 1 if rank > 3 and isinstance(shapes[0][1], int) else rank - 1
        found = []
        for axis, letter in enumerate(_AXES.get((rank, features), "B" + "N" * (rank - 1))):
            column: Column = {(at,): shape[axis] for at, shape in enumerate(shapes)}
            hint = "features" if axis == features else "size"
            found.append(Variable(scope.claim(letter), column, Use(SIZE, (hint, letter))))
        scope.known += sorted(found[1:], key=lambda variable: variable.use.hints[0] != "features")
        return found

    def _annotation(
        self, sizes: list[Variable], lines: list[str], before: list[str]
    ) -> tuple[str, list[str]]:
        """An axis takes its usual name, even that of a free dimension, unless the body means that one."""
        if not any(size.is_used for size in sizes):
            return "", lines
        words, axes = {word for line in (*lines, *before) for word in _WORDS.findall(line)}, []
        renamed = {}
        for size in sizes:
            letter = size.use.hints[1]
            is_free = letter in self.free or letter not in {*self.params.namespace.taken, *self.inputs}
            if is_free and letter not in words and letter not in axes:
                renamed[size.text] = letter
            axes.append(renamed.get(size.text, size.text if size.is_used else "_"))
        lines = [_WORDS.sub(lambda word: renamed.get(word[0], word[0]), line) for line in lines]
        return f": [{', '.join(axes)}]", lines
