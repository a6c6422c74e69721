"""Finds an expression for a column: the values that one hole takes in the calls of a block, or in a loop."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import groupby, islice
from typing import TypeAlias

from netdsl.ir.names import Namespace, identifier
from netdsl.printer.lines import atom

#: One run of a line: the number of the block's call, then that of the iteration of each loop around it.
Run: TypeAlias = tuple[int, ...]
#: A run that is missing does not reach the line, so any value will do for it.
Column: TypeAlias = dict[Run, str]

_MOST_COMPARED = 16
_LONGEST_PERIOD = 6


def _ints(column: Column) -> dict[Run, int] | None:
    is_ints = all(re.fullmatch(r"-?\d+", text) for text in column.values())
    return {run: int(text) for run, text in column.items()} if is_ints else None


class Variables:
    """The parameters of a block. `offered` has the columns of those that it was called with."""

    def __init__(self, runs: Collection[Run], namespace: Namespace, offered: dict[str, Column]) -> None:
        self.runs, self.namespace, self.offered = runs, namespace, offered
        self.columns: dict[str, Column] = {}
        self.defaults: dict[str, str] = {}
        #: The counter of the loops at each depth.
        self.indices: list[str] = []
        self.depth = 0

    def expression(self, column: Column, hint: str, default: str | None = None) -> str:
        """`hint` has the names that a variable for it might take, with spaces between them."""
        if len(set(column.values())) == 1:
            return next(iter(column.values()))
        return self._formula(column, hint, default) or self._variable(column, hint, default)

    def condition(self, runs: Collection[Run], hint: str) -> str:
        return self.expression({run: str(run in runs) for run in self.runs}, hint, "False")

    def _variable(self, column: Column, hint: str, default: str | None) -> str:
        earlier = islice(self.columns.items(), _MOST_COMPARED)
        name = next((name for name, known in earlier if column.items() <= known.items()), None)
        if name is None:
            name = self.namespace.claim(*[identifier(wish, "value") for wish in hint.split()])
            self.columns[name] = column
        if default is not None and default in self.columns[name].values():
            self.defaults.setdefault(name, default)
        return name

    def _formula(self, column: Column, hint: str, default: str | None) -> str | None:
        for name, known in self.offered.items():
            if column.items() <= known.items():
                return self._variable(known, name, default)
        if not (numbers := _ints(column)):
            return None
        for name, known in (*self.offered.items(), *islice(self.columns.items(), _MOST_COMPARED)):
            if bases := _ints({run: known.get(run, "None") for run in column}):
                run = next(iter(column))
                factor = numbers[run] // bases[run] if bases[run] > 2 else 0
                if factor > 1 and all(numbers[run] == factor * base for run, base in bases.items()):
                    return f"{factor} * {self._variable(known, name, None)}"
                if all(numbers[run] == base // 2 for run, base in bases.items()):
                    return f"{self._variable(known, name, None)} // 2"
        return None


class LoopVariables(Variables):
    """The targets of a `for`. What follows from the iteration's number needs no place in its table."""

    def __init__(self, outer: Variables, counts: dict[Run, int]) -> None:
        runs = [(*run, at) for run, count in counts.items() for at in range(count)]
        super().__init__(runs, outer.namespace, {})
        self.outer, self.counts = outer, counts
        self._runs_at = Counter(run[-1] for run in runs)
        self.indices, self.depth = outer.indices, outer.depth + 1
        self._index: str | None = None

    @property
    def index(self) -> str:
        while len(self.indices) < self.depth:
            self.indices.append(self.namespace.claim("i", "j", "k"))
        self._index = self.indices[self.depth - 1]
        return self._index

    def condition(self, runs: Collection[Run], hint: str) -> str:
        at = next(iter(runs))[-1]
        if len(runs) == self._runs_at[at] and all(run[-1] == at for run in runs):
            return f"{self.index} == {at}"
        return super().condition(runs, hint)

    def _formula(self, column: Column, hint: str, default: str | None) -> str | None:
        if outside := _per_loop(column):
            return self.outer.expression(outside, hint, default)
        if (numbers := _ints(column)) and (progression := self._progression(numbers)):
            return progression
        for is_last in (False, True):
            ends = {run: count - 1 if is_last else 0 for run, count in self.counts.items()}
            rest = _per_loop({run: text for run, text in column.items() if run[-1] != ends[run[:-1]]})
            if rest and (len(self.runs) > 3 or {*column.values()} == {"True", "False"}):
                odd = {run[:-1]: text for run, text in column.items() if run[-1] == ends[run[:-1]]}
                end = self.outer.expression({run: str(at) for run, at in ends.items()}, "last")
                then, otherwise = (self.outer.expression(each, hint) for each in (odd, rest))
                if {then, otherwise} == {"True", "False"}:
                    return f"{self.index} {'==' if then == 'True' else '!='} {atom(end)}"
                if otherwise == "False" and " if " not in then:
                    return f"{then} and {self.index} == {atom(end)}"
                return f"{atom(then)} if {self.index} == {atom(end)} else {otherwise}"
        return self._cycle(column)

    def _progression(self, numbers: dict[Run, int]) -> str | None:
        """An int that grows by a fixed step, or doubles, or halves."""
        pairs = [(n, numbers[after]) for run, n in numbers.items() if (after := _next(run)) in numbers]
        if not pairs:
            return None
        step = pairs[0][1] - pairs[0][0]
        if (len(self._runs_at) > 2 or abs(step) == 1) and step:
            starts = _per_loop({run: str(number - step * run[-1]) for run, number in numbers.items()})
            if starts:
                start = atom(self.outer.expression(starts, "start"))
                steps = self.index if abs(step) == 1 else f"{abs(step)} * {self.index}"
                if step < 0:
                    return f"{start} - {steps}"
                return f"{steps} + {start}".replace("+ -", "- ").removesuffix(" + 0")
        if len(pairs) > 1 and 2 < len(self._runs_at) < 32:
            first = next(iter(numbers))
            base = numbers[first] >> first[-1]
            if all(number == base << run[-1] for run, number in numbers.items()):
                return f"{base} * 2**{self.index}"
            base = numbers[first] << first[-1]
            if all(number == base >> run[-1] for run, number in numbers.items()):
                return f"{base} // 2**{self.index}"
        return None

    def _cycle(self, column: Column) -> str | None:
        for period in range(2, min(_LONGEST_PERIOD, len(self._runs_at) // 2) + 1):
            cycle = {run[-1] % period: text for run, text in column.items()}
            if all(cycle[run[-1] % period] == text for run, text in column.items()):
                items = [cycle.get(at, "None") for at in range(period)]
                if sorted(items) == [*["False"] * (period - 1), "True"]:
                    return f"{self.index} % {period} == {items.index('True')}"
                return f"({', '.join(items)})[{self.index} % {period}]"
        return None

    def header(self) -> str:
        """To be called once the body has its expressions."""
        if not self.columns:
            depth = self.outer.expression({run: str(count) for run, count in self.counts.items()}, "depth")
            return f"for {self._index or '_'} in range({depth}):"
        names = ", ".join(self.columns)
        tables = {run: _table(list(self._rows(run))) for run in self.counts}
        table = self.outer.expression(tables, f"{names}_values" if len(self.columns) == 1 else "table")
        if self._index:
            return f"for {self._index}, {atom(names)} in enumerate({table}):"
        return f"for {names} in {table}:"

    def _rows(self, run: Run) -> Iterator[str]:
        for at in range(self.counts[run]):
            row = [column.get((*run, at), "None") for column in self.columns.values()]
            yield row[0] if len(row) == 1 else f"({', '.join(row)})"


def _next(run: Run) -> Run:
    return (*run[:-1], run[-1] + 1)


def _per_loop(column: Column) -> Column | None:
    """The value in each run of the whole loop, if it does not change with the iteration."""
    outside = {run[:-1]: text for run, text in column.items()}
    return outside if all(outside[run[:-1]] == text for run, text in column.items()) else None


def _table(rows: list[str]) -> str:
    """A list, in which a row that repeats stands once."""
    pieces = []
    counted = [(row, len(list(group))) for row, group in groupby(rows)]
    for is_long, group in groupby(counted, lambda pair: pair[1] > 2):
        if is_long:
            pieces += [f"[{row}] * {count}" for row, count in group]
        else:
            pieces.append(f"[{', '.join(row for row, count in group for _ in range(count))}]")
    return pieces[0] if len(pieces) == 1 else f"({' + '.join(pieces)})"
