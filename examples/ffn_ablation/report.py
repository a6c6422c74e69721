"""Turns the runs into a Markdown table and a plot."""

import re
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from matplotlib.figure import Figure

BASELINE = "gelu"
NAMES = {"gelu": "GELU", "swiglu": "SwiGLU", "geglu": "GEGLU", "reglu": "ReGLU"}


class Result(NamedTuple):
    """One variant, with an item in each list for each seed."""

    ffn: str
    #: Of the plain block of this size.
    hidden: int
    parameters: int
    #: Held-out bits per byte, by kind of text.
    bits: dict[str, list[float]]
    step_seconds: list[float]


def spread(values: list[float]) -> float:
    return max(values) - min(values)


def verdict(values: list[float], baseline: list[float]) -> str:
    """Whether the means differ by more than the seeds of either variant do."""
    difference = mean(values) - mean(baseline)
    if len(values) < 2:
        return "unknown: one seed"
    if not abs(difference) > max(spread(values), spread(baseline)):
        return "no"
    return "yes, better" if difference < 0 else "yes, worse"


def markdown(results: list[Result]) -> str:
    headings = ["Text", "Hidden", "Block", "Parameters", "Bits per byte", "Spread", "Against GELU"]
    rows = [[*headings, "Exceeds the spread", "Time per step"], ["---"] * (len(headings) + 2)]
    baselines = {result.hidden: result for result in results if result.ffn == BASELINE}
    for kind in results[0].bits:
        for result in results:
            bits, baseline = result.bits[kind], baselines[result.hidden].bits[kind]
            comparison = [f"{mean(bits) - mean(baseline):+.3f}", verdict(bits, baseline)]
            rows.append(
                [
                    re.sub(r"[^\w .-]", "_", kind),
                    str(result.hidden),
                    NAMES[result.ffn],
                    f"{result.parameters:,}",
                    f"{mean(bits):.3f}",
                    f"{spread(bits):.3f}",
                    *(["baseline", ""] if result.ffn == BASELINE else comparison),
                    f"{median(result.step_seconds) * 1000:.1f} ms",
                ]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: list[Result], path: Path) -> None:
    """A panel for each kind of text, with a dot for each seed and a mark at their mean."""
    kinds, widths = list(results[0].bits), sorted({result.hidden for result in results})
    figure = Figure(figsize=(4.5 * len(kinds), 3.8), layout="constrained")
    for kind, axes in zip(kinds, figure.subplots(1, len(kinds), squeeze=False)[0], strict=True):
        for place, (ffn, name) in enumerate(NAMES.items()):
            own = sorted((result for result in results if result.ffn == ffn), key=lambda r: r.hidden)
            offset, colour = (place - 1.5) * 0.05, f"C{place}"
            xs = [place] if len(widths) == 1 else [at + offset for at in range(len(widths))]
            axes.plot(xs, [mean(result.bits[kind]) for result in own], "_-", ms=18, color=colour, label=name)
            for x, result in zip(xs, own, strict=True):
                axes.scatter([x] * len(result.bits[kind]), result.bits[kind], s=16, color=colour, alpha=0.6)
        labels = list(NAMES.values()) if len(widths) == 1 else list(map(str, widths))
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
        axes.set_title(kind, parse_math=False)
        axes.set_ylabel("held-out bits per byte (lower is better)")
        axes.grid(axis="y", alpha=0.3)
        if len(widths) > 1:
            axes.set_xlabel("hidden width of the plain block")
            axes.legend()
    figure.savefig(path, dpi=130)
