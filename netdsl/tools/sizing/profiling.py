"""The costs of a network, block by block."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Unpack

from netdsl.analysis.costs import OPTIMIZER_STATES, Costs, Ledger, Unknown, keys_matching, unknown_notes
from netdsl.analysis.memory import Training
from netdsl.api import LoadOptions
from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Graph
from netdsl.ir.names import labelled
from netdsl.ir.nodes import Block, BlockCall, Call
from netdsl.ir.walking import calls_in
from netdsl.network import Network
from netdsl.operators.pattern import FLOATS
from netdsl.reports.table import signature
from netdsl.tools.sizing.quantities import bar, columns, text_of
from netdsl.tools.sizing.skipping import skipping_notes
from netdsl.tools.sizing.variants import Model, network_of
from netdsl.tools.usage import UsageError, called_with

DEPTH = 2
MACS_NOTE = "Multiply-adds count matrix products and convolutions, with full attention scores and no biases."
_MEMORY_NOTE = (
    "Activations are estimates for eager torch on the CPU, "
    "without kernels' workspaces or a loss outside the program."
)
_PADDING_NOTE = "Multiply-adds include the skipped positions, and memory includes padding."
_WIDEST_FORMULA = 36
_TOTALS = {
    "Multiply-adds": "macs",
    "Weights": "weight_bytes",
    "KV cache": "kv_cache_bytes",
    "Inference memory": "inference_bytes",
    "  peak activations": "peak_activation_bytes",
    "Training memory": "training_bytes",
    "  saved activations": "saved_activation_bytes",
    "  gradients": "gradient_bytes",
}
AUTOCAST_DTYPES = ("bfloat16", "float16")


class Part(NamedTuple):
    """The runs of one layer or block, with their costs added up."""

    name: str
    #: 0 at the top level. A part is inside the last part before it that is less deep.
    depth: int
    operation: str
    runs: int
    costs: Costs
    unknown: list[Unknown]

    def to_json(self) -> dict[str, Any]:
        own = {"name": self.name, "depth": self.depth, "operation": self.operation, "runs": self.runs}
        return own | {"unknown": _fields(self.unknown)} | self.costs._asdict()


class Profile(NamedTuple):
    """Printing it gives the report of `netdsl profile`."""

    network: Network
    total: Costs
    blocks: list[Part]
    #: What operators do not declare, and so the figures lack.
    unknown: list[Unknown]
    training: Training
    #: What `optimize=True` skips or cannot skip, and how to count a loss that this call leaves out.
    training_notes: list[str]

    def to_json(self) -> dict[str, Any]:
        graph = self.network.graph
        return {
            "file": graph.source.name,
            **self.total._asdict(),
            "dtype": graph.dtype,
            "free": list(graph.free),
            "unknown": _fields(self.unknown),
            "notes": self._notes(),
            "blocks": [part.to_json() for part in self.blocks],
        }

    def styled(self) -> Styled:
        whole, graph = self.total, self.network.graph
        counts = {"parameters": "parameters"}
        for heading in ("trainable", "active"):
            if getattr(whole, f"{heading}_parameters") < whole.parameters:
                counts[heading] = f"{heading}_parameters"
        sizes = {"weights": "weight_bytes"} | ({"KV cache": "kv_cache_bytes"} if whole.kv_cache_bytes else {})
        sizes |= {"peak": "peak_activation_bytes", "saved": "saved_activation_bytes"}
        pieces: Styled = [("Network: ", "bold"), (f"{signature(graph)}\n\n", "")]
        pieces += [*self._table(counts | {"multiply-adds": "macs"}), ("\n", "")]
        pieces += [*self._table(sizes | {"training": "training_bytes"}), ("\n", "")]
        for label, text in _summary(whole, self.unknown, self.training):
            pieces += [(f"{label}: ", "bold"), (f"{text}\n", "")]
        notes = self._notes()
        if graph.free:
            notes.append(f"Sizes in formulas are bytes. Fix {listing(graph.free)} with --dim to get numbers.")
        return [*pieces, ("\n" + "\n".join(notes), "dim")]

    def _notes(self) -> list[str]:
        return [MACS_NOTE, _MEMORY_NOTE, *self.training_notes, *unknown_notes(self.unknown)]

    def _table(self, fields: dict[str, str]) -> Styled:
        names = ["  " * part.depth + part.name for part in self.blocks]
        operations = [part.operation + (f" x{part.runs}" if part.runs > 1 else "") for part in self.blocks]
        table = [["name", *names], ["operation", *operations]]
        right, styles = set(), ["bold", "cyan"]
        for heading, field in fields.items():
            whole, values = getattr(self.total, field), [getattr(part.costs, field) for part in self.blocks]
            cells = [_text(part.costs, field, part.unknown, zero="-") for part in self.blocks]
            # Several columns of long formulas are unreadable. The totals and the JSON have them.
            if field != "macs" and max(map(len, cells), default=0) > _WIDEST_FORMULA:
                continue
            right |= {len(table)} if isinstance(whole, int) else set()
            table.append([heading, *cells])
            styles.append("")
            if field in ("parameters", "macs", "training_bytes") and isinstance(whole, int):
                table.append(["share", *[bar(value, whole) for value in values]])
                styles.append("green")
        return columns(list(zip(*table, strict=True)), right, styles)

    def __repr__(self) -> str:
        return plain(self.styled())


def _fields(unknowns: list[Unknown]) -> list[str]:
    return list(dict.fromkeys([field for unknown in unknowns for field in unknown.fields]))


def _text(costs: Costs, field: str, unknowns: list[Unknown], zero: str | None = None) -> str:
    value = getattr(costs, field)
    if field in _fields(unknowns):
        return f"{text_of(field, value)} + unknown" if value else "unknown"
    return zero if zero and not value else text_of(field, value)


def _summary(costs: Costs, unknowns: list[Unknown], training: Training) -> list[tuple[str, str]]:
    parameters = f"{costs.trainable_parameters:,} trainable, {costs.active_parameters:,} active per token"
    state = "  Adam state" if training.optimizer == "adam" else "  momentum"
    fields = _TOTALS | {state: "optimizer_bytes"}
    totals = [(label, _text(costs, field, unknowns)) for label, field in fields.items()]
    unknown = " + unknown" if "parameters" in _fields(unknowns) else ""
    return [("Parameters", f"{costs.parameters:,} ({parameters}){unknown}"), *totals]


def profile(
    model: Model,
    *,
    depth: int = DEPTH,
    expand: bool = False,
    given: Iterable[str] = (),
    optimize: bool = False,
    autocast: str | None = None,
    optimizer: str = "adam",
    optimizer_dtype: str | None = None,
    freeze: Iterable[str] = (),
    **options: Unpack[LoadOptions],
) -> Profile:
    """The parameters, multiply-adds and memory of a network or a `.net` file.

    `depth` is how many levels of blocks to list, and `expand` lists each run of a loop on its own. The costs
    are those of a call with the optional inputs in `given`. The next five say how it is trained; see
    `Training`. The other keywords are those of `load`; `dims={"B": 8}` turns formulas into numbers.
    """
    if type(depth) is not int or depth < 1:
        raise UsageError(f"the depth must be an int from 1 up, not {depth!r}")
    whole = network_of(model, **options)
    network = called_with(whole, given)
    patterns = (freeze,) if isinstance(freeze, str) else tuple(freeze)
    training = Training(optimize, autocast, optimizer, optimizer_dtype, patterns)
    check_training(training, network.graph)
    ledger = Ledger(network.graph, training)
    notes = _loss_hint(whole.graph, network.graph)
    if ledger.plan:
        notes += skipping_notes(ledger.plan)
        notes += [_PADDING_NOTE] if ledger.plan.packed else []

    def parts(blocks: Iterable[Block], level: int) -> Iterator[Part]:
        groups: dict[tuple[str, str], list[Call]] = {}
        for block in blocks:
            for call in calls_in(block.body):
                groups.setdefault((call.label if expand else call.name, call.kind), []).append(call)
        for (_, kind), calls in groups.items():
            yield Part(_name(calls), level, kind, len(calls), ledger.of(calls), ledger.unknown(calls))
            if level + 1 < depth:
                yield from parts([call.block for call in calls if isinstance(call, BlockCall)], level + 1)

    return Profile(
        network, ledger.whole(), list(parts([network.graph.root], 0)), ledger.unknown(), training, notes
    )


def check_training(training: Training, graph: Graph) -> None:
    for name, value, choices in (
        ("autocast", training.autocast, (None, *AUTOCAST_DTYPES)),
        ("optimizer", training.optimizer, tuple(OPTIMIZER_STATES)),
        ("optimizer_dtype", training.optimizer_dtype, (None, *sorted(FLOATS))),
    ):
        if value not in choices:
            raise UsageError(f"{name} is {listing([c for c in choices if c], 'or')}, not {value!r}")
    if training.autocast and graph.dtype != "float32":
        raise UsageError(f"autocast is for a network in float32, and this one is in {graph.dtype}")
    for pattern in training.freeze:
        if not keys_matching(graph, pattern):
            raise UsageError(f"there is no weight or layer {pattern!r} to freeze")


def _has_loss(graph: Graph) -> bool:
    return any(not value.shape for value in graph.outputs.values())


def inputs_for_loss(whole: Graph) -> tuple[str, ...]:
    """The optional inputs with which the program first computes a loss."""
    given = next((given for given, graph in whole.variants if _has_loss(graph)), {})
    return tuple([name for name, is_given in given.items() if is_given])


def _loss_hint(whole: Graph, called: Graph) -> list[str]:
    flags = "" if _has_loss(called) else " ".join(f"--given {name}" for name in inputs_for_loss(whole))
    return [f"With {flags} the program computes its loss, which is then counted."] if flags else []


def _name(calls: list[Call]) -> str:
    runs = [call.run for call in calls if call.run is not None]
    return labelled(calls[0].name, spans_text(runs)) if runs else calls[0].name


def spans_text(numbers: Iterable[int]) -> str:
    """`0-3,7`"""
    present = set(numbers)
    firsts = sorted(number for number in present if number - 1 not in present)
    lasts = sorted(number for number in present if number + 1 not in present)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
