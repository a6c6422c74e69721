"""What `plan` gives."""

from typing import Any, NamedTuple

from netdsl.analysis.layouts import Layout
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.source import printable
from netdsl.network import Network
from netdsl.reports.table import signature
from netdsl.tools.planning.estimates import MODEL_NOTE
from netdsl.tools.sizing.quantities import bytes_text, columns

_MOST_ROWS, _MOST_REFUSALS = 8, 3
_MEMORY_NOTE = "Memory is that of tensors. Leave a tenth spare for the allocator, kernels and collectives."


class Plan(NamedTuple):
    """Printing it gives the report of `netdsl plan`."""

    network: Network
    devices: int
    memory: int
    serve: bool
    #: Those that fit, best first.
    layouts: list[Layout]
    #: Why the shapes forbid a tensor size.
    refused: dict[int, Diagnostic]
    #: If nothing fits, what would.
    advice: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.network.graph.source.name,
            "devices": self.devices,
            "memory": self.memory,
            "layouts": [layout._asdict() for layout in self.layouts],
            "diagnostics": [{"tensor": size, **found.to_json()} for size, found in self.refused.items()],
            "advice": self.advice,
            "notes": [MODEL_NOTE, _MEMORY_NOTE, *self.notes],
        }

    def styled(self) -> Styled:
        devices = f"{self.devices:,} x {bytes_text(self.memory)}"
        pieces: Styled = [("Network: ", "bold"), (f"{signature(self.network.graph)}\n", "")]
        pieces += [("Devices: ", "bold"), (f"{devices}\n\n", "")]
        if self.layouts:
            pieces += self._table()
        else:
            pieces += [("Nothing fits.\n", "red"), *[(f"{line}\n", "") for line in self.advice]]
        if more := self.layouts[_MOST_ROWS:]:
            pieces.append((f"and {len(more)} more, which --format json lists\n", "dim"))
        refusals = [f"{printable(x.file)}:{x.line}: {x.message}\n" for x in self.refused.values()]
        pieces += [("\nRuled out:\n", "bold"), ("".join(refusals[:_MOST_REFUSALS]), "")] if refusals else []
        return [*pieces, ("\n" + "\n".join([MODEL_NOTE, _MEMORY_NOTE, *self.notes]), "dim")]

    def _table(self) -> Styled:
        rows = [self._cells(layout) for layout in self.layouts[:_MOST_ROWS]]
        return columns([list(rows[0]), *[list(row.values()) for row in rows]], range(len(rows[0])), ())

    def _cells(self, layout: Layout) -> dict[str, str]:
        cells = {"data": str(layout.data), "tensor": str(layout.tensor)}
        if self.serve:
            cells["batch"] = str(layout.micro_batch)
        else:
            cells |= {
                "shards": str(layout.shards),
                "micro-batch": f"{layout.micro_batch} x {layout.accumulate}",
            }
            cells["recompute"] = str(layout.recompute)
        sizes = {"peak": layout.bytes, **layout.parts, "sent": layout.communicated_bytes}
        cells |= {name.replace("kv_", "KV "): bytes_text(size) for name, size in sizes.items()}
        return cells | {"time": f"{layout.seconds / (self.layouts[0].seconds or 1):.2f}x"}

    def __repr__(self) -> str:
        return plain(self.styled())
