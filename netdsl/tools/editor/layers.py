"""Finds the solved layers that each part of a file made."""

from collections.abc import Callable, Iterable
from functools import cache

from netdsl.diagnostics.source import Source, Span
from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Step, Tensor, steps_in
from netdsl.shapes.dims import is_open, show_shape


class Layers:
    def __init__(self, graphs: Iterable[Graph], is_ours: Callable[[Source], bool]) -> None:
        #: Every run of each layer, by the start and end of its expression.
        self.runs: dict[tuple[int, int], list[Step]] = {}
        #: For each run of a statement, the layers whose results that statement does not itself use up.
        self.results: list[list[Step]] = []
        #: The variables that were seen to hold a tensor.
        self.tensor_names: set[str | None] = set()
        self._is_ours = cache(is_ours)
        for graph in graphs:
            self._visit(steps_in(graph.root.body))

    def _visit(self, steps: Iterable[Step]) -> None:
        statements: dict[int, list[Step]] = {}
        for step in steps:
            source, start, end = step.span
            if self._is_ours(source):
                self.runs.setdefault((start, end), []).append(step)
                statements.setdefault(step.statement, []).append(step)
                self.tensor_names.update([tensor.name for tensor in (*step.inputs, *step.outputs)])
            if step.callee:
                self._visit(steps_in(step.callee.body))
        for made in statements.values():
            used = {tensor.step for step in made for tensor in step.inputs}
            self.results.append([step for step in made if step not in used])

    def around(self, span: Span) -> list[Step]:
        """The runs of the innermost layer whose expression holds a span."""
        places = [(start, end) for start, end in self.runs if start <= span.start and span.end <= end]
        return self.runs[min(places, key=lambda place: place[1] - place[0])] if places else []

    def named(self, path: str) -> Step | None:
        steps = (step for runs in self.runs.values() for step in runs)
        return next(
            (step for step in steps if f"{path}.".startswith(f"{step.path}.") and not step.callee), None
        )


def shapes_text(tensors: Iterable[Tensor]) -> str:
    """It is empty if an error has left nothing to know about one of them."""
    texts = []
    for tensor in tensors:
        if tensor.type.vague and is_open(tensor.shape[-1]):
            return ""
        texts.append(f"[..., {tensor.shape[-1]}]" if tensor.type.vague else show_shape(tensor.shape))
    return ", ".join(texts)


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
