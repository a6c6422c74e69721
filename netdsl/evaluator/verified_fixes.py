"""Advice that takes further passes: input sizes that would work, and proof that each edit mends its error."""

from collections.abc import Iterator
from itertools import takewhile

from netdsl.diagnostics.diagnostic import Diagnostic, Edit, Fix, apply_edits
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.declarations import name_of
from netdsl.evaluator.options import Options
from netdsl.evaluator.program import Outcome, evaluate_program
from netdsl.ir.nodes import UNKNOWN_DTYPE
from netdsl.shapes.domain import Domain
from netdsl.shapes.requirements import from_domain
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse

# Further passes stop once they have cost this many steps. A character of source counts as one.
_BUDGET = 150_000
_LONGEST_RUN = 32
_PROBE = "Probe_"
#: The inputs and axes that have each fixed size.
Places = dict[int, list[tuple[str, int]]]


def verify_fixes(program: Program, options: Options, outcome: Outcome) -> list[Diagnostic]:
    adviser = _Adviser(program, options, outcome)
    diagnostics = list(outcome.diagnostics)
    first = next((at for at, found in enumerate(diagnostics) if found.code == "E_CONSTRAINT"), None)
    sizes = () if first is None else tuple(adviser.input_sizes(diagnostics[first]))
    for at, found in enumerate(diagnostics):
        fixes = [adviser.tried(found, fix) for fix in found.fixes]
        if at == first:
            # An image's size is easier to change than a layer; a width or a length is harder.
            is_image = any(len(tensor.shape) > 3 for tensor in outcome.graph.inputs.values())
            fixes = [*sizes, *fixes] if is_image else [*fixes, *sizes]
        diagnostics[at] = found._replace(fixes=tuple(fixes))
    return diagnostics


class _Adviser:
    def __init__(self, program: Program, options: Options, outcome: Outcome) -> None:
        self.program, self.options, self.graph = program, options, outcome.graph
        self.passed = outcome.ok
        self.passes_left = _BUDGET // (outcome.steps + len(program.source.text) + 200)

    def _pass(self, edits: tuple[Edit, ...], options: Options) -> Outcome | None:
        self.passes_left -= 1
        if self.passes_left < 0:
            return None
        program = self.program
        if edits:
            old = edits[0].span.source
            new = Source(apply_edits(old.text, edits), old.name, old.path)
            if old is program.source:
                program = parse(new)
            else:
                read = options.read
                options = options._replace(
                    read=lambda path, name: new if path == new.path else read(path, name)
                )
        return evaluate_program(program, options)

    def _mended(self, error: Diagnostic, edits: tuple[Edit, ...], options: Options) -> Outcome | None:
        """The outcome of the changed program, if the error is gone from it."""
        if (after := self._pass(edits, options)) is None:
            return None
        above = [
            edit
            for edit in edits
            if edit.span.source is error.span.source and edit.span.end <= error.span.start
        ]
        line = error.line + sum(edit.text.count("\n") - edit.span.text.count("\n") for edit in above)
        lines = range(line, line + error.span.text.count("\n") + 1)
        remains = any(
            (found.code == error.code or found.code == "E_SYNTAX")
            and found.file == error.file
            and found.line in lines
            for found in after.diagnostics
        )
        return None if remains else after

    def tried(self, error: Diagnostic, fix: Fix) -> Fix:
        """The fix, without its edits unless they remove the problem and keep a passing program passing."""
        if not fix.edits:
            return fix
        after = self._mended(error, fix.edits, self.options)
        return fix if after and (after.ok or not self.passed) else Fix(fix.text)

    def input_sizes(self, error: Diagnostic) -> Iterator[Fix]:
        """Frees the inputs' fixed lengths, and reads the sizes that work off the requirements that result."""
        if error.message.startswith("a weight"):
            return
        by_size: Places = {}
        for name, tensor in sorted(self.graph.inputs.items()):
            first_length = 2 if len(tensor.shape) > 3 else 1
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, int) and axis >= first_length and tensor.type.dtype != UNKNOWN_DTYPE:
                    by_size.setdefault(size, []).append((name, axis))
        every = sorted(by_size)
        # A height and a width are often both wrong, so all are freed at once before each is alone.
        for sizes in [every, *([size] for size in every if len(every) > 1)]:
            freed = {place: f"{_PROBE}{size}" for size in sizes for place in by_size[size]}
            if not freed or (probe := self._pass((), self._with_sizes(freed))) is None:
                return
            domains = {size: probe.domains[f"{_PROBE}{size}"] for size in sizes}
            wrong = {size: domain for size, domain in domains.items() if not domain.has(size)}
            if not wrong:
                continue
            # The sizes below and those above are each tried, so that none is advised untested.
            sides = [{size: domain.nearest(size)[end] for size, domain in wrong.items()} for end in (0, -1)]
            tested = [
                self._best_sizes(
                    error, by_size, {s: _candidates(wrong[s], n) for s, n in side.items()}, probe
                )
                for side in (sides[:1] if sides[0] == sides[1] else sides)
            ]
            choices = {size: sorted({found[size] for found in tested if found}) for size in wrong}
            if any(tested):
                text = "; ".join(_explained(size, domain, choices[size]) for size, domain in wrong.items())
                nearest = {size: min(choices[size], key=lambda near: abs(near - size)) for size in wrong}
                yield self.tried(error, Fix(f"the input size {text}", self._edits(_placed(by_size, nearest))))
                return

    def _best_sizes(
        self, error: Diagnostic, places: Places, candidates: dict[int, list[int]], probe: Outcome
    ) -> dict[int, int] | None:
        """New sizes that mend the error, with as few other problems as any: at best, only the probe's."""
        best = {size: options[0] for size, options in candidates.items()}
        after = self._mended(error, (), self._with_sizes(_placed(places, best)))
        if after is None:
            return None
        fewest = len(after.diagnostics)
        # A layer warns once however many of its axes drop pixels, so the sizes move together.
        for at in range(1, max(map(len, candidates.values()))):
            if fewest <= len(probe.diagnostics):
                break
            trial = {
                size: options[at] if at < len(options) else options[0] for size, options in candidates.items()
            }
            after = self._mended(error, (), self._with_sizes(_placed(places, trial)))
            if after and len(after.diagnostics) < fewest:
                best, fewest = trial, len(after.diagnostics)
        return best

    def _with_sizes(self, sizes: dict[tuple[str, int], str]) -> Options:
        """Options that declare the inputs again, with these axes changed. `--dim` names follow their axes."""
        shapes, dims = [], dict(self.options.dims)
        for name, tensor in self.graph.inputs.items():
            written = self._written_axes(name)
            axes = [sizes.get((name, axis), str(dim)) for axis, dim in enumerate(tensor.shape)]
            for axis, node in enumerate(written[: len(axes)]):
                if isinstance(node, tree.Name) and node.name in self.options.dims:
                    if (size := axes[axis]).isdigit():
                        dims[node.name] = int(size)
                        axes[axis] = node.name
                    else:
                        dims.pop(node.name, None)
            shapes.append(f"{name}: {tensor.type.dtype}[{', '.join(axes)}]")
        return self.options._replace(input_shapes=shapes, dims=dims)

    def _written_axes(self, name: str) -> tuple[tree.Expression, ...]:
        inputs = tree.declarations(self.program.body, "input")
        return next((getattr(node.value, "items", ()) for node in inputs if name_of(node) == name), ())

    def _edits(self, changes: dict[tuple[str, int], str]) -> tuple[Edit, ...]:
        nodes = [(self._written_axes(name)[axis : axis + 1], text) for (name, axis), text in changes.items()]
        are_literals = all(node and isinstance(node[0], tree.Literal) for node, _ in nodes)
        if self.options.input_shapes or not are_literals:
            return ()
        return tuple(Edit(node[0].span, text) for node, text in nodes)


def _placed(places: Places, sizes: dict[int, int]) -> dict[tuple[str, int], str]:
    return {place: str(new) for old, new in sizes.items() for place in places[old]}


def _candidates(domain: Domain, near: int) -> list[int]:
    """A size that works, then those next to it. A stride gives runs of sizes, of which one drops nothing."""
    start = near
    while near - start < _LONGEST_RUN and domain.has(start - 1):
        start -= 1
    if near - start == _LONGEST_RUN:
        return list(range(near, start, -1))
    return [near, *takewhile(domain.has, range(start, start + _LONGEST_RUN))]


def _explained(size: int, domain: Domain, choices: list[int]) -> str:
    if size % domain.modulus and domain.residues == {0}:
        problem = f"is not a multiple of {domain.modulus}"
    elif size % domain.modulus not in domain.residues:
        problem = f"does not meet {from_domain('size', domain)[0]}"
    else:
        problem = "is too small" if size < domain.low else "is too large"
    return f"{size} {problem}: use {listing(choices, 'or')}"
