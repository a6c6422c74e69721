"""Advice that takes further passes: input sizes that would work, and proof that each edit mends its error."""

from collections.abc import Iterator
from itertools import groupby

from netdsl.checker.declarations import name_of
from netdsl.checker.options import Options
from netdsl.checker.passing import Analysis, analyze
from netdsl.diagnostics.diagnostic import Diagnostic, Edit, Fix, apply_edits
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.shapes.domain import Domain
from netdsl.shapes.requirements import from_domain
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse

# Further passes stop once they have cost this many steps. A character of source counts as one.
_BUDGET = 150_000
_PROBE = "Probe_"


def advised(program: Program, options: Options, analysis: Analysis) -> list[Diagnostic]:
    adviser = _Adviser(program, options, analysis)
    diagnostics = list(analysis.diagnostics)
    first = next((at for at, found in enumerate(diagnostics) if found.code == "E_CONSTRAINT"), None)
    sizes = () if first is None else tuple(adviser.input_sizes(diagnostics[first]))
    for at, found in enumerate(diagnostics):
        fixes = [adviser.tried(found, fix) for fix in found.fixes]
        if at == first:
            # An image's size is easier to change than a layer; a width or a length is harder.
            is_image = any(len(tensor.shape) > 3 for tensor in analysis.graph.inputs.values())
            fixes = [*sizes, *fixes] if is_image else [*fixes, *sizes]
        diagnostics[at] = found._replace(fixes=tuple(fixes))
    return diagnostics


class _Adviser:
    def __init__(self, program: Program, options: Options, analysis: Analysis) -> None:
        self.program, self.options, self.graph = program, options, analysis.graph
        self.passes_left = _BUDGET // (analysis.steps + len(program.source.text) + 200)

    def _pass(self, edits: tuple[Edit, ...], options: Options) -> Analysis | None:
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
        return analyze(program, options)

    def _mends(self, error: Diagnostic, edits: tuple[Edit, ...], options: Options) -> bool:
        if (after := self._pass(edits, options)) is None:
            return False
        above = [
            edit
            for edit in edits
            if edit.span.source is error.span.source and edit.span.end <= error.span.start
        ]
        line = error.line + sum(edit.text.count("\n") - edit.span.text.count("\n") for edit in above)
        lines = range(line, line + error.span.text.count("\n") + 1)
        return not any(
            (found.code == error.code or found.code == "E_SYNTAX")
            and found.file == error.file
            and found.line in lines
            for found in after.diagnostics
        )

    def tried(self, error: Diagnostic, fix: Fix) -> Fix:
        """The fix, without its edits unless they are seen to remove the error."""
        return fix if not fix.edits or self._mends(error, fix.edits, self.options) else Fix(fix.text)

    def input_sizes(self, error: Diagnostic) -> Iterator[Fix]:
        """Frees the inputs' fixed lengths, and reads the sizes that work off the requirements that result."""
        if error.message.startswith("a weight"):
            return
        shapes = {name: tensor.shape for name, tensor in self.graph.inputs.items() if not tensor.type.vague}
        places = [
            (size, name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if isinstance(size, int) and axis >= (2 if len(shape) > 3 else 1)
        ]
        by_size = {
            size: [place[1:] for place in group] for size, group in groupby(sorted(places), lambda p: p[0])
        }
        # A height and a width are often both wrong, so all are freed at once before each is alone.
        for sizes in [list(by_size), *([size] for size in by_size if len(by_size) > 1)]:
            probe = (
                self._pass(
                    (), self._with_sizes({p: f"{_PROBE}{size}" for size in sizes for p in by_size[size]})
                )
                if sizes
                else None
            )
            domains = {size: probe.domains[f"{_PROBE}{size}"] for size in sizes} if probe else {}
            wrong = {size: domain for size, domain in domains.items() if not domain.has(size)}
            nearest = {
                size: min(domain.nearest(size), key=lambda near: abs(near - size))
                for size, domain in wrong.items()
            }
            changes = {place: str(near) for size, near in nearest.items() for place in by_size[size]}
            if wrong and self._mends(error, (), self._with_sizes(changes)):
                text = "; ".join(_explained(size, domain) for size, domain in wrong.items())
                yield self.tried(error, Fix(f"the input size {text}", self._edits(changes)))
                return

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
        inputs = (n for n in self.program.body if isinstance(n, tree.Declaration) and n.kind == "input")
        return next((getattr(node.value, "items", ()) for node in inputs if name_of(node) == name), ())

    def _edits(self, changes: dict[tuple[str, int], str]) -> tuple[Edit, ...]:
        nodes = [(self._written_axes(name)[axis : axis + 1], text) for (name, axis), text in changes.items()]
        if self.options.input_shapes or not all(
            node and isinstance(node[0], tree.Literal) for node, _ in nodes
        ):
            return ()
        return tuple(Edit(node[0].span, text) for node, text in nodes)


def _explained(size: int, domain: Domain) -> str:
    if size % domain.modulus and domain.residues == {0}:
        problem = f"is not a multiple of {domain.modulus}"
    elif size % domain.modulus not in domain.residues:
        problem = f"does not meet {from_domain('size', domain)[0]}"
    else:
        problem = "is too small" if size < domain.low else "is too large"
    return f"{size} {problem}: use {listing(domain.nearest(size), 'or')}"
