"""Writes a `for`. What follows from the iteration's number is a formula, and the rest comes from lists."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import isclose
from typing import Any

from netdsl.printer.columns import Column, Scope, Use, Variable, exact, flag, is_constant
from netdsl.printer.literals import atom, literal
from netdsl.printer.merging import RATES, Run
from netdsl.printer.params import DEPTH, NUMBER, SIZES
from netdsl.shapes.dims import Dim, Poly, symbol

_LONGEST_PERIOD = 6
_LONGEST_HEADER = 50
_HALVINGS: dict[str, Callable[[Dim, int], Dim]] = {
    "{} // {}": lambda side, stride: side // stride,
    "({} - 1) // {} + 1": lambda side, stride: (side - 1) // stride + 1,
    "{} // {} % 2": lambda side, stride: side // stride % 2,
}


class LoopScope(Scope):
    def __init__(self, outer: Scope, counts: dict[Run, int], label: str) -> None:
        """`label` is that of its first layer, such as `decoder.layers.0`."""
        runs = [(*run, at) for run, count in counts.items() for at in range(count)]
        super().__init__(runs, outer.namespace, outer.params)
        self.outer, self.counts, self.depth = outer, counts, outer.depth + 1
        self.longest, self.counters = max(counts.values()), outer.counters
        self._is_counted = False
        words = re.findall("[a-z]+", re.sub("[0-9]+[^0-9]*$", "", label))[-2:]
        self._names = [words[-1], "_".join(words)] if words and words[-1].endswith("s") else []
        #: Stands for the number of iterations until `finished`, when it is known whether a list decides it.
        self._length = f"\0{self.depth}\0"
        self._count: str | None = None
        self._tables: dict[Variable, str] = {}

    @property
    def index(self) -> str:
        self._is_counted = True
        while len(self.counters) < self.depth:
            self.counters.append(self.claim("i", "j", "k"))
        return self.counters[self.depth - 1]

    def outer_scopes(self) -> Iterator[Scope]:
        yield self
        yield from self.outer.outer_scopes()

    def count(self) -> str:
        if self._count is None:
            use = Use(DEPTH, ("depth", "count", *self._names))
            # Stages of one depth could as well have several.
            is_stage = isinstance(self.outer, LoopScope) and self.params.may_add and self.depth == 2
            if is_stage and is_constant(self.counts) and len(self.outer.runs) == len(self.counts) <= 6:
                self._count = self.outer.variable(self.counts, use)
            else:
                self._count = self.outer.expression(self.counts, use)
        return self._count

    def formula(self, column: Column, use: Use) -> str | None:
        if outside := _per_loop(column):
            return self.outer.expression(outside, use)
        kinds = {type(value) for value in column.values()}
        if kinds == {bool}:
            return self._test(column, use) or super().formula(column, use) or self._listed(column)
        found = super().formula(column, use)
        if kinds == {int}:
            found = found or self._linear(column, use) or self._doubling(column, use)
            found = found or self._total(column, use)
        if kinds == {Poly}:
            found = found or self._halving(column)
        if kinds == {float} and use.role in RATES.values():
            found = found or self._rising(column, use)
        return found or self._choice(column, use) or self._cycle(column, use)

    def _predicates(self, column: Column) -> Iterator[tuple[str, Callable[[int, int], bool]]]:
        """Tests that may fit, of the iteration's number `i` and their count `n`."""
        true = [run[-1] for run, value in column.items() if value]
        low, high = min(true), max(true)
        yield "{i} == 0", lambda i, n: i == 0
        yield "{i} > 0", lambda i, n: i > 0
        yield "{i} < {n} - 1", lambda i, n: i < n - 1
        yield "{i} == {n} - 1", lambda i, n: i == n - 1
        yield f"{{i}} == {low}", lambda i, n: i == low
        yield f"{{i}} >= {low}", lambda i, n: i >= low
        yield f"{{i}} <= {high}", lambda i, n: i <= high
        for period in range(2, min(_LONGEST_PERIOD, self.longest - 1) + 1):
            for rest, sign in product(range(period), ("==", "!=")):
                yield f"{{i}} % {period} {sign} {rest}", partial(_has_remainder, period, rest, sign == "==")

    def _test(self, column: Column, use: Use) -> str | None:
        for needs_outer, (form, holds) in product((False, True), self._predicates(column)):
            passing = {run: value for run, value in column.items() if holds(run[-1], self.counts[run[:-1]])}
            if sum(passing.values()) < sum(column.values()) or not (outside := _per_loop(passing)):
                continue
            if all(outside.values()):
                return form.format(i=self.index, n=self._length)
            if needs_outer:
                outer = self.outer.expression(outside, flag(use.hints[0]))
                return f"{_operand(outer)} and {form.format(i=self.index, n=self._length)}"
        return None

    def _listed(self, column: Column) -> str | None:
        true = sorted({run[-1] for run, value in column.items() if value})
        if all((run[-1] in true) == value for run, value in column.items()) and len(true) <= 12:
            return f"{self.index} in {literal(tuple(true))}"
        return None

    def _linear(self, column: Column, use: Use) -> str | None:
        steps = {after - before for before, after in _neighbours(column)}
        step = steps.pop() if len(steps) == 1 else 0
        is_likely = use.role == NUMBER or len(set(column.values())) > (4 if use.role in SIZES else 2)
        starts = _per_loop({run: value - step * run[-1] for run, value in column.items()})
        if not (step and is_likely and starts):
            return None
        if step < 0 and all(start == -step * (self.counts[run] - 1) for run, start in starts.items()):
            return f"{self._length} - 1 - {self.index}" if step == -1 else None
        if step == -1 and all(start == self.counts[run] for run, start in starts.items()):
            return f"{self._length} - {self.index}"
        steps_text = self.index if abs(step) == 1 else f"{abs(step)} * {self.index}"
        if not is_constant(starts):
            self.count()
        start = self.outer.expression(starts, use._replace(hints=("start",)) if use.role == NUMBER else use)
        start = _operand(start)
        if step < 0:
            return f"{start} - {steps_text}"
        if not is_constant(starts):
            return f"{start} + {steps_text}"
        return f"{steps_text} + {start}".replace("+ -", "- ").removesuffix(" + 0")

    def _doubling(self, column: Column, use: Use) -> str | None:
        least = 2 if use.role in SIZES and self.params.may_add else 3
        if not least <= len({run[-1] for run in column}) <= self.longest < 32:
            return None
        for shift in dict.fromkeys([0, min(run[-1] for run in column)]):
            if all(value and value % 2 ** (run[-1] - shift) == 0 for run, value in column.items()):
                bases = _per_loop({run: value >> run[-1] - shift for run, value in column.items()})
                if bases:
                    base, power = self.outer.expression(bases, use), self.index
                    power = f"2 ** ({power} - {shift})" if shift else f"2**{power}"
                    return (
                        power
                        if base == "1"
                        else f"{atom(base) if ' + ' in base else _operand(base)} * {power}"
                    )
        if bases := _per_loop({run: value << run[-1] for run, value in column.items()}):
            # The way up of a U-Net ends at the width that the way down began with.
            ends = {run: base >> self.counts[run] - 1 for run, base in bases.items()}
            if is_constant(ends) and (end := self.constant(min(ends.values()), use)).isidentifier():
                return f"{end} * 2 ** ({self._length} - 1 - {self.index})"
            base = self.outer.expression(bases, use)
            return f"{atom(base) if ' + ' in base else _operand(base)} // 2**{self.index}"
        return None

    def _halving(self, column: Column) -> str | None:
        """The side of an image at each level of a pyramid, or the row that halving it leaves over."""
        symbols = {name for value in column.values() for name in value.symbols}
        if len(symbols) != 1 or len(column) < 3 or len(self.counts) > 1:
            return None
        side = symbol(symbols.pop())
        for form, function in _HALVINGS.items():
            powers = {function(side, 2**power): power for power in range(12)}
            if not all(value in powers for value in column.values()):
                continue
            levels = {run: powers[value] for run, value in column.items()}
            if level := self._linear(levels, Use(NUMBER, ("level",))):
                return form.format(side, f"2**{level}" if level.isidentifier() else f"2 ** ({level})")
        return None

    def _total(self, column: Column, use: Use) -> str | None:
        """How many layers the stages before this one have."""
        for variable in self.variables if use.role == NUMBER else ():
            if variable.use.role == DEPTH and len(variable.column) == len(self.runs):
                before = {run: sum(variable.column[*run[:-1], at] for at in range(run[-1])) for run in column}
                for step in range(4):
                    rest = {value - before[run] - step * run[-1] for run, value in column.items()}
                    if len(rest) == 1:
                        terms = [f"sum({atom(self._table(variable))}[:{self.index}])"]
                        terms += [self.index if step == 1 else f"{step} * {self.index}"] if step else []
                        return " + ".join([*terms, *(str(each) for each in rest if each)])
        return None

    def _rising(self, column: Column, use: Use) -> str | None:
        """Drop rates that rise evenly through all the stages, each kept only to float32's precision."""
        steps = [after - before for before, after in _neighbours(column)]
        if not steps or steps[0] <= 0 or len(set(column.values())) < 3:
            return None
        top = float(f"{max(column.values()):.7g}")
        last = round(top / steps[0])
        numbers = {run: round(value / top * last) for run, value in column.items()}
        is_even = all(
            isclose(top * numbers[run] / last, value, abs_tol=1e-7) for run, value in column.items()
        )
        if is_even and (number := self._linear(numbers, Use(NUMBER, ("number",)))):
            return f"{self.constant(top, use)} * {atom(number)} / {self.params.last_layer(last)}"
        return None

    def _choice(self, column: Column, use: Use) -> str | None:
        """One value where a test of the iteration holds, and another elsewhere."""
        values = list({exact(value): value for value in column.values()}.values())
        if self.longest < 3 and len(self.counts) == 1 and use.role in (DEPTH, *SIZES) and self.params.may_add:
            return None
        if len(values) == 2 and not (use.role == DEPTH and self.params.may_add):
            counts = [sum(exact(each) == exact(value) for each in column.values()) for value in values]
            rare, usual = values if counts[0] <= counts[1] else values[::-1]
            for one, other in ((rare, usual), (usual, rare)):
                picks = {run: exact(value) == exact(one) for run, value in column.items()}
                if test := self._test(picks, flag(f"has_{use.hints[0]}")):
                    return f"{self.constant(one, use)} if {test} else {self.constant(other, use)}"
        for is_last in (False, True) if len(self.runs) > 3 and len(self.counts) > 1 else ():
            ends = {run: count - 1 if is_last else 0 for run, count in self.counts.items()}
            if rest := _per_loop({run: x for run, x in column.items() if run[-1] != ends[run[:-1]]}):
                odd = {run[:-1]: x for run, x in column.items() if run[-1] == ends[run[:-1]]}
                then, otherwise = self.outer.expression(odd, use), self.outer.expression(rest, use)
                end = f"{self._length} - 1" if is_last else "0"
                return f"{_operand(then)} if {self.index} == {end} else {otherwise}"
        return None

    def _cycle(self, column: Column, use: Use) -> str | None:
        for period in range(2, min(_LONGEST_PERIOD, self.longest // 2) + 1):
            cycle = {run[-1] % period: value for run, value in column.items()}
            if all(exact(cycle[run[-1] % period]) == exact(value) for run, value in column.items()):
                items = [self.constant(cycle.get(at), use) for at in range(period)]
                return f"({', '.join(items)})[{self.index} % {period}]"
        return None

    def _table(self, variable: Variable) -> str:
        if variable not in self._tables:
            tables: dict[Run, list[Any]] = {}
            for run, count in self.counts.items():
                if own := [
                    variable.column[key] for at in range(count) if (key := (*run, at)) in variable.column
                ]:
                    tables[run] = [variable.column.get((*run, at), own[0]) for at in range(count)]
                else:
                    tables[run] = [None] * count
            self._tables[variable] = self.outer.expression(tables, Use(variable.use.role, _plurals(variable)))
        return self._tables[variable]

    def finished(self, body: list[str]) -> list[str]:
        """The whole loop, once its body has all its expressions."""
        tables, before = list(map(self._table, self.variables)), []
        for at, variable in enumerate(self.variables):
            is_measured = at == 0 and any(self._length in line for line in body)
            if (is_measured or len(", ".join(tables)) > _LONGEST_HEADER) and not tables[at].isidentifier():
                name = self.claim(*_plurals(variable))
                before.append(f"{name} = {tables[at]}")
                tables[at] = name
        length = f"len({tables[0]})" if tables else self.count()
        body = [line.replace(self._length, atom(length)) for line in body]
        if not tables:
            return [f"for {self.index if self._is_counted else '_'} in range({length}):", *body]
        names = ", ".join(variable.text for variable in self.variables)
        rows = tables[0] if len(tables) == 1 else f"zip({', '.join(tables)})"
        if self._is_counted:
            names, rows = f"{self.index}, {atom(names)}", f"enumerate({rows})"
        return [*before, f"for {names} in {rows}:", *body]


def _has_remainder(period: int, rest: int, wanted: bool, number: int, count: int) -> bool:
    return (number % period == rest) == wanted


def _operand(text: str) -> str:
    """In parentheses if it is a choice, which binds more loosely than anything that is put around it."""
    return f"({text})" if " if " in text or " or " in text else text


def _plurals(variable: Variable) -> tuple[str, ...]:
    plural = re.sub("(channels|features)$", "width", variable.text).removesuffix("s") + "s"
    return plural, f"all_{plural}"


def _neighbours(column: Column) -> list[tuple[Any, Any]]:
    return [(x, column[after]) for run, x in column.items() if (after := (*run[:-1], run[-1] + 1)) in column]


def _per_loop(column: Column) -> Column | None:
    """The value in each run of the whole loop, if it does not change with the iteration."""
    outside = {run[:-1]: value for run, value in column.items()}
    is_steady = all(exact(outside[run[:-1]]) == exact(value) for run, value in column.items())
    return outside if is_steady else None
