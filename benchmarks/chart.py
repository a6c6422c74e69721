"""Draws docs/speed.svg from the last results of examples.py."""

import json
from statistics import median

import matplotlib.pyplot as plt
from cases import CASES
from measuring import EXAMPLES

from examples import RESULTS

MARKS = {
    "freeze": {"marker": "o", "color": "#0b62a4", "s": 46, "zorder": 4},
    "ONNX Runtime": {"marker": "D", "color": "#e08214", "s": 22, "zorder": 3},
    "OpenVINO": {"marker": "^", "color": "#6b6b6b", "s": 30, "zorder": 3},
}


def speed_up(row: dict, name: str) -> float:
    timings = row["timings"]
    return median(plain / other for plain, other in zip(timings["Plain"], timings[name], strict=True))


def main() -> None:
    files = [RESULTS / f"{name}.json" for name in CASES]
    rows = [row for file in files if file.exists() for row in json.loads(file.read_text())[:2]]
    # Text stays text, and the same results give the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "netdsl", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(8, 5), sharex=True, sharey=True, layout="constrained")
    for panel, title, sized in zip(
        panels, ("Small input", "Large input"), (rows[::2], rows[1::2]), strict=True
    ):
        for name, style in MARKS.items():
            timed = [row for row in sized if name in row["timings"]]
            panel.scatter(
                [speed_up(row, name) for row in timed], [row["example"] for row in timed], label=name, **style
            )
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.set(title=title, xlabel="Inference speed-up over the plain build")
        panel.grid(color="#e4e4e4", zorder=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(EXAMPLES.parent / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
