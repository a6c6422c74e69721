"""Decides how each tensor reaches its readers: nested, as the current one, in a variable or in a list."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from netdsl.printer.merging import Line, Loop, Run, Statement, as_they_run, lines_in, statements_in
from netdsl.printer.outline import Body, Tensor

#: A result of a line by its number, or a parameter by its name.
Origin: TypeAlias = tuple[Line, int] | str
#: From a write to the last read of what was written.
Lifetime: TypeAlias = tuple[float, float]


@dataclass(eq=False)
class Write:
    """One tensor, in one call of the block."""

    origin: Origin
    tensor: Tensor | None
    time: int
    reads: list["Read"] = field(default_factory=list)


class Read(NamedTuple):
    operand: "Operand"
    run: Run
    time: int
    #: One, unless the operand is starred.
    writes: list[Write]
    #: Whether the line that made it has run again since.
    is_stale: bool


@dataclass(eq=False)
class Operand:
    """A place in a line for a tensor, or for any number of them if it `is_starred`."""

    line: Line
    port: str
    position: int | None = None
    is_starred: bool = False
    reads: list[Read] = field(default_factory=list)
    #: At most one of these says where it comes from. With none, it is in the variable of each origin.
    nested: Line | None = None
    is_current: bool = False
    in_list: "TensorList | None" = None
    variable: "TensorVariable | None" = None

    @property
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(write.origin for read in self.reads for write in read.writes))

    def tensors(self, run: Run) -> list[Tensor]:
        given = self.line.steps[run].tensors.get(self.port, [])
        if not isinstance(given, list):
            return [given]
        return given if self.position is None else [given[self.position]]


@dataclass(eq=False)
class TensorVariable:
    """A variable, with the times at which it is in use."""

    lifetimes: list[Lifetime]
    origins: list[Origin]
    name: str = ""
    merged_into: "TensorVariable | None" = None

    @property
    def final(self) -> "TensorVariable":
        return self.merged_into.final if self.merged_into else self

    def admits(self, lifetimes: Iterable[Lifetime]) -> bool:
        for start, end in lifetimes:
            at = bisect_left(self.lifetimes, (start, start))
            if (at and self.lifetimes[at - 1][1] > start) or any(
                x < end for x, _ in self.lifetimes[at : at + 1]
            ):
                return False
        return True

    def take(self, lifetimes: list[Lifetime]) -> bool:
        """Whether it is free at all these times. If so, it is no longer."""
        if is_free := self.admits(lifetimes):
            self.lifetimes += lifetimes
            self.lifetimes.sort()
        return is_free


@dataclass(eq=False)
class TensorList:
    """A list, to which each of its origins appends all that it makes."""

    origins: list[Origin]
    name: str = ""
    #: Whether every read takes the last item off.
    is_stack: bool = False
    #: The index of each write, and the times of the writes in each call of the block.
    places: dict[Write, int] = field(default_factory=dict)
    times: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))

    def length_at(self, read: Read) -> int:
        return bisect_left(self.times[read.run[0]], read.time)


class Dataflow:
    """The phases are `nest`, and then `allocate`."""

    def __init__(
        self, bodies: Sequence[Body], statements: list[Statement], ports_of: Callable[[Line], list[str]]
    ) -> None:
        """`ports_of` gives the ports of a line in the order in which they are written."""
        self.bodies = bodies
        self._loops = {x.body[-1]: x for x in statements_in(statements) if isinstance(x, Loop)}
        self.parameters = list(dict.fromkeys(name for body in bodies for name in body.parameters))
        self.optional = {x for x in self.parameters if any(x not in body.parameters for body in bodies)}
        self.optional |= {name for body in bodies for name in body.tested}
        self.operands = {line: list(_operands(line, ports_of(line))) for line in lines_in(statements)}
        self.writes: dict[Origin, list[Write]] = defaultdict(list)
        self.events = [list(as_they_run(statements, (at,))) for at in range(len(bodies))]
        #: The times at which each call of the block starts and ends.
        self._spans: list[tuple[int, int]] = []
        self._trace()
        if any([self._star(line) for line in self.operands]):  # noqa: C419
            self._trace()
        #: The line that each nested line stands in.
        self.outer: dict[Line, Line] = {}
        self.variables: dict[Origin, TensorVariable] = {}
        self.lists: dict[Origin, TensorList] = {}
        #: The origins of which a list takes only what they make last, each time that their loop runs.
        self.appended_after: dict[Origin, Loop] = {}
        #: Further variables that are set as soon as an origin has run.
        self.copies: dict[Origin, list[TensorVariable]] = defaultdict(list)

    def _trace(self) -> None:
        time = 0
        self.writes.clear()
        self._spans.clear()
        for operand in (x for each in self.operands.values() for x in each):
            operand.reads.clear()
        for body, events in zip(self.bodies, self.events, strict=True):
            start, made = time, dict[Tensor | None, Write]()
            for name in self.parameters:
                made[body.parameters.get(name)] = write = Write(name, body.parameters.get(name), time)
                self.writes[name].append(write)
            for line, run in events:
                time += 1
                for operand in self.operands[line]:
                    if writes := [made[tensor] for tensor in operand.tensors(run)]:
                        is_stale = any(self.writes[write.origin][-1] is not write for write in writes)
                        operand.reads.append(Read(operand, run, time, writes, is_stale))
                        for write in writes:
                            write.reads.append(operand.reads[-1])
                for at, tensor in enumerate(line.steps[run].outputs):
                    made[tensor] = Write((line, at), tensor, time)
                    self.writes[line, at].append(made[tensor])
            time += 1
            self._spans.append((start, time))

    def _star(self, line: Line) -> bool:
        """A join of what one line made in several iterations takes a list."""
        listed = [operand for operand in self.operands[line] if operand.position is not None]
        origins = [origin for operand in listed for origin in operand.origins]
        is_stale = sum(any(read.is_stale for read in operand.reads) for operand in listed) > 1
        if is_joined := is_stale and len(set(origins)) < len(origins):
            self.operands[line][: len(listed)] = [Operand(line, listed[0].port, is_starred=True)]
        return is_joined

    def unread(self, line: Line) -> list[bool]:
        """For each run of a line, whether none of its results is read."""
        results = zip(*(self.writes[line, at] for at in range(len(line.first.outputs))), strict=True)
        return [not any(write.reads for write in writes) for writes in results]

    def nest(self, statements: list[Statement], may_nest: Callable[[Line, Operand], bool]) -> None:
        """Only a line that comes just before is nested, so the layers keep their order."""
        before: list[Statement] = []
        for statement in statements:
            if not isinstance(statement, Line):
                self.nest(statement.body, may_nest)
            for operand in reversed(self.operands[statement]) if isinstance(statement, Line) else ():
                inner = before[-1] if before else None
                if isinstance(inner, Line) and self._feeds(inner, operand) and may_nest(inner, operand):
                    operand.nested, self.outer[inner] = inner, operand.line
                    before.pop()
            before.append(statement)

    def _feeds(self, line: Line, operand: Operand) -> bool:
        if (
            operand.is_starred
            or len(line.first.outputs) != 1
            or line.steps.keys() != operand.line.steps.keys()
        ):
            return False
        writes = self.writes[line, 0]
        return len(writes) == len(operand.reads) and all(
            read.writes == [write] and len(write.reads) == 1
            for write, read in zip(writes, operand.reads, strict=True)
        )

    def allocate(self, may_omit: Callable[[Operand], bool], unpacks: Callable[[Line], bool]) -> None:
        operands = [x for each in self.operands.values() for x in each if not x.nested]
        self._make_lists([x for x in operands if x.is_starred or any(read.is_stale for read in x.reads)])
        self._follow_current({x for x in operands if not x.in_list and may_omit(x)}, unpacks)
        operands = [x for x in operands if not (x.in_list or x.is_current)]
        for origin in [*self.parameters, *(origin for x in operands for origin in x.origins)]:
            self._give_variable(origin)
        for line in self.operands:
            unread = self.unread(line)
            for at in range(len(line.first.outputs)):
                # Neither `append` nor `unused` can stand around these.
                is_awkward = unpacks(line) or any(unread) or (line, at) in self.appended_after
                if (is_awkward and (line, at) in self.lists) or (any(unread) and not all(unread) and not at):
                    self._give_variable((line, at))
        for operand in operands:
            self._unite(operand)
        for operand in (x for each in self.operands.values() for x in each if x.is_current):
            # A person reads a tensor by its name, if it has one.
            variables = {self.variables.get(origin) for origin in operand.origins}
            is_made_here = any(not isinstance(origin, str) for origin in operand.origins)
            if len(variables) == 1 and None not in variables and is_made_here:
                operand.is_current, operand.variable = False, variables.pop()

    def _make_lists(self, operands: list[Operand]) -> None:
        for operand in operands:
            others = {self.lists[origin]: None for origin in operand.origins if origin in self.lists}
            origins = [*(origin for tensors in others for origin in tensors.origins), *operand.origins]
            self.lists.update(dict.fromkeys(origins, TensorList(list(dict.fromkeys(origins)))))
        for operand in operands:
            operand.in_list = self.lists[operand.origins[0]]
        starts = [start for start, _ in self._spans]
        for tensors in dict.fromkeys(self.lists.values()):
            tensors.origins.sort(
                key=lambda x: self.parameters.index(x) if isinstance(x, str) else len(self.parameters)
            )
            writes = [write for origin in tensors.origins for write in self._appended(origin)]
            writes.sort(
                key=lambda write: (write.time, write.origin[1] if isinstance(write.origin, tuple) else 0)
            )
            for write in writes:
                times = tensors.times[bisect_left(starts, write.time + 1) - 1]
                tensors.places[write] = len(times)
                times.append(write.time)
            readers = [operand for operand in operands if operand.in_list is tensors]
            tensors.is_stack = self._is_stack(writes, readers)

    def _appended(self, origin: Origin) -> list[Write]:
        writes = self.writes[origin]
        if isinstance(origin, str) or not (loop := self._loops.get(origin[0])):
            return writes
        runs = zip(sorted(origin[0].steps), writes, strict=True)
        last = [write for run, write in runs if run[-1] == loop.counts[run[:-1]] - 1]
        needed = {write for write in writes if any(read.operand.in_list for read in write.reads)}
        if len(last) == len(loop.counts) < len(writes) and needed.issubset(last):
            self.appended_after[origin] = loop
            return last
        return writes

    def _is_stack(self, writes: list[Write], readers: list[Operand]) -> bool:
        statements = {self.outermost(operand.line) for operand in readers}
        if len(statements) < len(readers) or any(operand.is_starred for operand in readers):
            return False
        reads = [(read.time, 0, read.writes[0]) for operand in readers for read in operand.reads]
        stack: list[Write] = []
        for _, is_write, write in sorted([*reads, *((x.time, 1, x) for x in writes)], key=lambda x: x[:2]):
            if is_write:
                stack.append(write)
            elif not stack or stack.pop() is not write:
                return False
        return len(reads) > 1

    def outermost(self, line: Line) -> Line:
        while line in self.outer:
            line = self.outer[line]
        return line

    def _follow_current(self, candidates: set[Operand], unpacks: Callable[[Line], bool]) -> None:
        is_unused = {line: all(unread := self.unread(line)) and bool(unread) for line in self.operands}
        for body, events in zip(self.bodies, self.events, strict=True):
            current = next(iter(body.parameters.values()), None)
            for line, run in events:
                step = line.steps[run]
                candidates -= {x for x in self.operands[line] if x.tensors(run) != [current]}
                if not (line in self.outer or step.is_sharing or is_unused[line]):
                    current = None if unpacks(line) or not step.outputs else step.outputs[0]
        for operand in candidates:
            others = (x for read in operand.reads for x in read.writes[0].reads if x is not read)
            operand.is_current = all(read.operand.in_list for read in others)

    def _give_variable(self, origin: Origin) -> None:
        if origin in self.variables:
            return
        lifetimes: list[Lifetime] = []
        for write in self.writes[origin]:
            times = [x.time for x in write.reads if not (x.operand.in_list or x.operand.is_current)]
            lifetimes.append((write.time, max([write.time + 0.5, *times])))
        # A test for None may come at any time.
        self.variables[origin] = TensorVariable(
            list(self._spans) if origin in self.optional else lifetimes, [origin]
        )

    def _unite(self, operand: Operand) -> None:
        """Gives all that an operand reads one variable, with copies of what must stay in its own too."""
        origins = operand.origins
        if len(operand.reads) < len(operand.line.steps):
            given = {write.time for write in self.writes[origins[0]] if write.tensor}
            runs = {run for run in operand.line.steps if self._spans[run[0]][0] in given}
            # An optional parameter is None in the other runs by itself.
            if len(origins) == 1 and origins[0] in self.optional and runs == {x.run for x in operand.reads}:
                operand.variable = self.variables[origins[0]]
            return
        in_demand = [
            origin
            for origin in origins
            if any(x.operand is not operand for write in self.writes[origin] for x in write.reads)
        ]
        first = sorted(origins, key=lambda origin: self.writes[origin][0].time)[:1]
        for copied in ([], first, in_demand):
            united = TensorVariable([], [])
            variables = dict.fromkeys(self.variables[origin] for origin in origins if origin not in copied)
            if len(variables) == 1 and not copied:
                operand.variable = next(iter(variables))
                return
            parts = [variable.lifetimes for variable in variables] + [self._copy(x, operand) for x in copied]
            if all(map(united.take, parts)):
                self._replace(list(variables), united)
                for origin in copied:
                    self.copies[origin].append(united)
                operand.variable = united
                return

    def _copy(self, origin: Origin, operand: Operand) -> list[Lifetime]:
        return [
            (
                write.time + 0.25,
                max([write.time + 0.5, *(x.time for x in write.reads if x.operand is operand)]),
            )
            for write in self.writes[origin]
        ]

    def _replace(self, variables: list[TensorVariable], united: TensorVariable) -> None:
        united.origins = [origin for variable in variables for origin in variable.origins]
        self.variables.update(dict.fromkeys(united.origins, united))
        for variable in variables:
            variable.merged_into = united


def _operands(line: Line, ports: list[str]) -> Iterator[Operand]:
    steps = line.steps.values()
    for port in ports:
        given = [step.tensors.get(port) for step in steps]
        lengths = {len(each) if isinstance(each, list) else None for each in given}
        if lengths == {None}:
            yield Operand(line, port)
        elif len(lengths) > 1:
            yield Operand(line, port, is_starred=True)
        else:
            yield from (Operand(line, port, at) for at in range(lengths.pop() or 0))
