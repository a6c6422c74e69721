"""Finds an expression for a column: the values that one argument takes in the runs of its line."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any, NamedTuple, TypeAlias

from netdsl.ir.names import Namespace, identifier
from netdsl.operators.arguments import REQUIRED
from netdsl.printer.literals import Code, atom, literal, short_list
from netdsl.printer.merging import Run
from netdsl.printer.params import NUMBER, SIZE, SIZES, WIDTH, Params
from netdsl.shapes.dims import Dim, Poly, divide_exactly, floors

#: A run that is missing does not reach the line, so any value will do for it.
Column: TypeAlias = Mapping[Run, Any]

_MOST_COMPARED = 24
_LONGEST_INLINE = 60


class Use(NamedTuple):
    """What a column is for."""

    role: str
    #: Names for the variable that it may become. A param for a depth takes those after the first two.
    hints: tuple[str, ...]
    default: Any = REQUIRED


@dataclass(eq=False)
class Variable:
    """Or an expression that has been written once, and may serve again."""

    text: str
    column: Column
    use: Use
    is_used: bool = False

    def read(self) -> str:
        self.is_used = True
        return self.text


def exact(value: Any) -> Any:
    """Tells 1 from 1.0 and True."""
    return literal(value) if isinstance(value, tuple | list | dict) else (type(value), value)


def is_constant(column: Column) -> bool:
    return len(set(map(exact, column.values()))) == 1


def is_size(value: Any) -> bool:
    return type(value) in (int, Poly)


def flag(hint: str) -> Use:
    return Use("flag", (hint,), False)


class Scope:
    """Where a line stands. A subclass says what becomes of a column that has no formula."""

    def __init__(self, runs: Collection[Run], namespace: Namespace, params: Params) -> None:
        self.runs, self.namespace, self.params = runs, namespace, params
        #: All that formulas may use, and those of them that this scope must be given.
        self.known: list[Variable] = []
        self.variables: list[Variable] = []
        #: Values that the block was called with, whose names its parameters take where they fit.
        self.offered: dict[str, Column] = {}
        self.result_widths: Column = {}
        self.depth = 0
        #: The counter of the loops at each depth.
        self.counters: list[str] = []

    def claim(self, *wishes: str) -> str:
        self.namespace.taken |= self.params.namespace.taken
        name = self.namespace.claim(*[identifier(wish, "value") for wish in wishes])
        self.params.local_names.add(name)
        return name

    def expression(self, column: Column, use: Use) -> str:
        if is_constant(column):
            return self.constant(next(iter(column.values())), use, column)
        if any(isinstance(value, Poly) for value in column.values()):
            use = use._replace(role=SIZE)
        return self.formula(column, use) or self.variable(column, use)

    def condition(self, runs: Collection[Run], hint: str, among: Collection[Run] | None = None) -> str:
        # A flag of a `def` must mean what it says in every call.
        among = among if among and (self.depth or isinstance(self, VariantScope)) else self.runs
        column = {run: run in runs for run in among}
        if is_constant(column) or type(self) is not Scope:
            return self.expression(column, flag(hint))
        return self.formula(column, flag(hint)) or self._given_in(runs) or self.variable(column, flag(hint))

    def _given_in(self, runs: Collection[Run]) -> str | None:
        """A size that only a branch needs can be its flag too, by being None in the other calls."""
        for variable in self.variables:
            is_positive = all(type(value) is int and value > 0 for value in variable.column.values())
            if (
                variable.column.keys() == set(runs)
                and is_positive
                and variable.use.default in (REQUIRED, None)
            ):
                variable.column = {run: variable.column.get(run) for run in self.runs}
                variable.use = variable.use._replace(default=None)
                given = {run: run in runs for run in self.runs}
                self.known.append(Variable(variable.text, given, Use("given", variable.use.hints)))
                return f"{variable.text} is not None"
        return None

    def constant(self, value: Any, use: Use, runs: Collection[Run] = ()) -> str:
        if isinstance(value, list):
            rows = (literal(x) if isinstance(x, list) else self.constant(x, use) for x in value)
            return self.params.table(value, use.role, use.hints[0]) or short_list(list(rows))
        if isinstance(value, tuple) and value:
            text = literal(tuple([Code(self.constant(item, use)) for item in value]))
            is_table = len(text) > _LONGEST_INLINE and all(type(item) is float for item in value)
            return self.params.constant(text, use.hints[0]) if is_table else text
        if isinstance(value, Code) and len(value) > _LONGEST_INLINE:
            return self.params.constant(value, "table")
        # In a branch, a variable may happen to have one value.
        for variable, values in self.visible(runs) if 1 < len(runs) < len(self.runs) else ():
            if variable.use.role == use.role and set(map(exact, values)) == {exact(value)}:
                return variable.read()
        if by_param := self.params.text(value, use.role, *use.hints[2:]):
            return by_param
        if use.role in (WIDTH, "groups") and value != 1 and runs and self.params.may_add:
            for variable, values in self.visible(runs):
                if variable.use.role == SIZE and set(map(exact, values)) == {exact(value)}:
                    return variable.read()
        return literal(value)

    def variable(self, column: Column, use: Use) -> str:
        wanted = {run: exact(value) for run, value in column.items()}
        names = [
            x for x, given in self.offered.items() if all(exact(given[run]) == wanted[run] for run in column)
        ]
        variable = Variable(
            self.claim(*names[:1], use.hints[0], *self._as_result(column, use), *use.hints), column, use
        )
        self.known.append(variable)
        self.variables.append(variable)
        return variable.read()

    def _as_result(self, column: Column, use: Use) -> list[str]:
        is_same = use.role == WIDTH and column.items() <= self.result_widths.items()
        return [f"out_{use.hints[0].removeprefix('out_')}"] if is_same else []

    def outer_scopes(self) -> Iterator["Scope"]:
        yield self

    def visible(self, runs: Collection[Run]) -> Iterator[tuple[Variable, list[Any]]]:
        """Each that has a value in all these runs, with those values."""
        for scope in self.outer_scopes():
            keys = [run[: scope.depth + 1] for run in runs]
            for variable in islice(scope.known, _MOST_COMPARED):
                if all(key in variable.column for key in keys):
                    yield variable, [variable.column[key] for key in keys]

    def formula(self, column: Column, use: Use) -> str | None:
        known, wanted = list(self.visible(column)), list(column.values())
        for variable, values in known:
            if _are_related(variable.use, use) and list(map(exact, values)) == list(map(exact, wanted)):
                if variable.use.default is REQUIRED:
                    variable.use = variable.use._replace(default=use.default)
                return variable.read()
        if all(type(value) is bool for value in wanted):
            return _comparison(known, wanted)
        if not all(map(is_size, wanted)):
            return None
        # An argument is worked out even in the runs that ignore it, so it cannot compute with a None there.
        numbers = [pair for pair in known if all(map(is_size, pair[0].column.values()))]
        sizes = [pair for pair in numbers if _are_related(pair[0].use, use)]
        text = _arithmetic([pair for pair in sizes if len(set(pair[1])) > 1 or len(sizes) < 8], wanted, use)
        text = text or self._expansion(column, use, sizes)
        if text and use.role in SIZES:
            self.known.append(Variable(text, column, use._replace(role=WIDTH)))
        return text

    def _expansion(self, column: Column, use: Use, known: list[tuple[Variable, list[Dim]]]) -> str | None:
        """Many widths that are one of two multiples of the input's."""
        if use.role != WIDTH or self.depth or any(type(width) is not int for width in column.values()):
            return None
        for variable, sizes in known:
            if variable.use.hints[0] == "features" and len(set(sizes)) > 2:
                pairs = [(run, column[run], size) for run, size in zip(column, sizes, strict=True)]
                factors = {run: x // size for run, x, size in pairs if type(size) is int and x % size == 0}
                *_, low, high = 0, 0, *sorted(set(factors.values()))
                if len(factors) == len(column) and low == 1 and high > 2:
                    return f"{self.variable(factors, Use('factor', ('expansion',)))} * {variable.read()}"
        return None


def _are_related(one: Use, other: Use) -> bool:
    """Two or three runs allow many formulas, and most would mislead."""
    families = [(*SIZES, "heads", "kv_heads"), ("kernel_size", "padding", "dilation", "stride", "size")]
    return one.role == other.role or any(one.role in each and other.role in each for each in families)


def _arithmetic(known: list[tuple[Variable, list[Dim]]], wanted: list[Dim], use: Use) -> str | None:
    for variable, values in known:
        for form, function in _forms(values[-1], wanted[-1], use):
            if all(function(value) == each for value, each in zip(values, wanted, strict=True)):
                return form.format(atom(variable.read()))
    for (one, ours), (other, theirs) in permutations(known[:12], 2) if use.role in SIZES else ():
        rows = list(zip(ours, theirs, wanted, strict=True))
        if all(a * b == c for a, b, c in rows):
            return f"{atom(one.read())} * {atom(other.read())}"
        if all(b != 0 and b * c == a for a, b, c in rows):
            return f"{atom(one.read())} // {atom(other.read())}"
    return None


def _forms(base: Dim, result: Dim, use: Use) -> Iterator[tuple[str, Callable[[Dim], Dim]]]:
    """Formulas that may lead from one to the other."""

    def ratio(top: Dim, bottom: Dim) -> int:
        quotient = divide_exactly(top, bottom) if bottom != 0 else None
        return quotient if isinstance(quotient, int) else 0

    if (factor := ratio(result, base)) > 1:
        yield f"{factor} * {{0}}", lambda x: factor * x
    if factor == -1:
        yield "-{0}", lambda x: -x
    if (divisor := ratio(base, result)) > 1:
        yield f"{{0}} // {divisor}", lambda x: x // divisor
    if use.role == "padding" or isinstance(base, Poly):
        yield "{0} // 2", lambda x: x // 2
    shift = result - base
    if isinstance(shift, int) and 0 < abs(shift) <= 8 and use.role in (SIZE, NUMBER):
        yield f"{{0}} {'+' if shift > 0 else '-'} {abs(shift)}", lambda x: x + shift
    if isinstance(result, Poly) and any(floors(result)):
        for k in range(2, 17):
            yield f"{{0}} // {k}", lambda x, k=k: x // k  # type: ignore[misc]
            yield f"({{0}} + {k - 1}) // {k}", lambda x, k=k: (x + k - 1) // k  # type: ignore[misc]
            yield f"({{0}} + {k - 1}) // {k} * {k}", lambda x, k=k: (x + k - 1) // k * k  # type: ignore[misc]
            yield f"{{0}} % {k}", lambda x, k=k: x % k  # type: ignore[misc]
            yield f"-{{0}} % {k}", lambda x, k=k: (x + k - 1) // k * k - x  # type: ignore[misc]


def _comparison(known: list[tuple[Variable, list[Any]]], wanted: list[bool]) -> str | None:
    """The tests that people write: of a flag, of a stride, of whether the width changes, or two of those."""
    tests: list[tuple[str, str, list[Variable], list[bool]]] = []
    for variable, values in known:
        if all(type(value) is bool for value in values):
            opposite = "{0} is None" if variable.use.role == "given" else "not {0}"
            test = "{0} is not None" if variable.use.role == "given" else "{0}"
            tests.append((test, opposite, [variable], values))
        elif variable.use.role in ("stride", "dilation", "factor"):
            tests.append(("{0} != 1", "{0} == 1", [variable], [value != 1 for value in values]))
        elif variable.use.role == WIDTH:
            for size, sizes in known:
                if size.use.hints[0] == "features" and size.use.role == SIZE:
                    differs = [a != b for a, b in zip(sizes, values, strict=True)]
                    tests.append(("{0} != {1}", "{0} == {1}", [size, variable], differs))

    def written(form: str, variables: list[Variable]) -> str:
        return form.format(*[variable.read() for variable in variables])

    tests.sort(key=lambda test: len(test[2]))
    opposite_of_wanted = [not each for each in wanted]
    for test, opposite, variables, values in tests:
        if values in (wanted, opposite_of_wanted):
            return written(test if values == wanted else opposite, variables)
    for one, other in permutations(tests[:12], 2):
        either = [a or b for a, b in zip(one[3], other[3], strict=True)]
        if either == wanted:
            return f"{written(one[0], one[2])} or {written(other[0], other[2])}"
        if either == opposite_of_wanted:
            return f"{written(one[1], one[2])} and {written(other[1], other[2])}"
    return None


class VariantScope(Scope):
    """The top level. Its runs are the variants, which tests of the optional inputs tell apart."""

    def __init__(self, given: list[Mapping[str, bool]], namespace: Namespace, params: Params) -> None:
        super().__init__([(at,) for at in range(len(given))], namespace, params)
        self.given = given

    def formula(self, column: Column, use: Use) -> str:
        values = {exact(value): value for value in column.values()}
        tests = {
            key: self._test([run for run, value in column.items() if exact(value) == key], column)
            for key in values
        }
        if all(type(value) is bool for value in values.values()):
            return tests[exact(True)]
        *first, last = values
        branches = [f"{self.constant(values[key], use)} if {tests[key]} else " for key in first]
        return "".join(branches) + self.constant(values[last], use)

    def _test(self, runs: list[Run], among: Collection[Run]) -> str:
        others = [self.given[run[0]] for run in among if run not in runs]
        terms = []
        for (at,) in runs:
            # The inputs are asked for in the program's order, so that there are no new variants.
            needed = list(self.given[at].items())
            for pair in list(needed):
                rest = [each for each in needed if each != pair]
                if all(any(other.get(name) == (not value) for name, value in rest) for other in others):
                    needed = rest
            terms.append(" and ".join(f"{name} is {'not ' * value}None" for name, value in needed))
        return " or ".join(dict.fromkeys(terms))
