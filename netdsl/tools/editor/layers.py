"""Finds the solved layers that each part of a file made."""

from collections.abc import Callable, Iterable
from functools import cache

from netdsl.diagnostics.source import Source, Span
from netdsl.evaluator.sites import SyntaxSite
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import UNKNOWN_DTYPE, BlockCall, Call, OpCall, Value
from netdsl.ir.walking import calls_in
from netdsl.shapes.dims import is_open, show_shape
from netdsl.syntax import tree


class Layers:
    def __init__(self, graphs: Iterable[Graph], is_ours: Callable[[Source], bool]) -> None:
        #: Every run of each layer, by the start and end of its expression.
        self.runs: dict[tuple[int, int], list[Call]] = {}
        #: For each run of a statement, the layers whose results that statement does not itself use up.
        self.results: list[list[Call]] = []
        #: The variables that were seen to hold a tensor.
        self.tensor_names: set[str | None] = set()
        self._is_ours = cache(is_ours)
        for root in (root for graph in graphs for root in graph.roots):
            self._visit(calls_in(root.body))

    def _visit(self, calls: Iterable[Call]) -> None:
        statements: dict[int, list[Call]] = {}
        for call in calls:
            source, start, end = call.span
            if self._is_ours(source):
                self.runs.setdefault((start, end), []).append(call)
                statements.setdefault(call.statement, []).append(call)
                self.tensor_names.update([tensor.name for tensor in (*call.inputs, *call.outputs)])
            if isinstance(call, BlockCall):
                self._visit(calls_in(call.block.body))
        for made in statements.values():
            used = {tensor for call in made for tensor in call.inputs}
            self.results.append([call for call in made if used.isdisjoint(call.outputs)])

    def around(self, span: Span) -> list[Call]:
        """The runs of the innermost layer whose expression holds a span."""
        places = [(start, end) for start, end in self.runs if start <= span.start and span.end <= end]
        return self.runs[min(places, key=lambda place: place[1] - place[0])] if places else []

    def named(self, path: str) -> Call | None:
        calls = (call for runs in self.runs.values() for call in runs)
        return next(
            (call for call in calls if f"{path}.".startswith(f"{call.path}.") and isinstance(call, OpCall)),
            None,
        )


def written_call(call: Call) -> tree.Call | None:
    """None for arithmetic or a slice."""
    node = call.site.node if isinstance(call.site, SyntaxSite) else None
    return node if isinstance(node, tree.Call) else None


def shapes_text(tensors: Iterable[Value]) -> str:
    """It is empty if an error has left nothing to know about one of them."""
    texts = []
    for tensor in tensors:
        has_rank = tensor.type.dtype != UNKNOWN_DTYPE
        if not has_rank and is_open(tensor.shape[-1]):
            return ""
        texts.append(show_shape(tensor.shape) if has_rank else f"[..., {tensor.shape[-1]}]")
    return ", ".join(texts)


def distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, texts)))
