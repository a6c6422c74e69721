"""`check` beside HNDL: whole processes, in process, as the program grows, and on a dense graph."""

from functools import partial

import hndl
from measuring import (
    EXAMPLES,
    hndl_check_command,
    netdsl_command,
    peak_memory,
    print_table,
    process,
    race,
    ratio,
    scratch_folder,
)

import netdsl

LLAMA_405B = {
    "vocab": 128256,
    "width": 16384,
    "hidden": 53248,
    "layers": 126,
    "heads": 128,
    "kv_heads": 8,
    "tied": False,
}
SHAPES = {"input_shape": ("B", 8), "output_shape": ("B", 8)}


def whole_process() -> None:
    settings = [f"--set={name}={value}" for name, value in LLAMA_405B.items()]
    commands = {
        "`hndl check`, ResNet-18": hndl_check_command(),
        "`netdsl check`, ResNet-18": netdsl_command("check", EXAMPLES / "resnet18.net"),
        "`netdsl check`, Llama 405B": netdsl_command("check", EXAMPLES / "llama.net", *settings),
        "`netdsl check`, T5": netdsl_command("check", EXAMPLES / "t5.net"),
        "`netdsl build`, ResNet-50": netdsl_command("build", EXAMPLES / "resnet50.net", "-o", "model.py"),
    }
    timings = race({name: process(command) for name, command in commands.items()}, rounds=7, least=0)
    peer = next(iter(timings.values()))
    rows = [
        (name, timing, ratio(peer, timing), peak_memory(commands[name])) for name, timing in timings.items()
    ]
    print_table("Whole process", ["Command", "Time", "Speed-up", "Peak memory"], rows)


def loop(layers: int) -> str:
    return f"for _ in range({layers // 2}):\n    linear(8)\n    relu()\n"


def residual(layers: int) -> str:
    """Each width is decided at once, by the sum."""
    body = "    h = linear(x, 16)\n    h = relu(h)\n    h = linear(h)\n    x = add(x, h)\n"
    return f"for _ in range({layers // 4}):\n{body}"


def inferred(layers: int) -> str:
    """Every width stays open until the output decides it."""
    return f"x = linear(x)\nfor _ in range({layers // 2}):\n    h = linear(x)\n    x = add(x, h)\n"


def distinct(layers: int) -> str:
    return "".join(f"linear({width})\n" for width in range(9, 8 + layers)) + "linear()\n"


def named(layers: int) -> str:
    """Lines as an importer writes them."""
    lines = [
        f'h{n} = linear({f"h{n - 1}" if n else "x"}, {9 + n}, bias=False, name="layer{n}")\n'
        for n in range(layers - 1)
    ]
    return "".join(lines) + "linear()\n"


#: How to write each program, and its layers when it runs beside HNDL.
PROGRAMS = {
    "A loop of literal widths": (loop, 4000),
    "A loop of widths inferred from a sum": (residual, 2000),
    "A loop of widths inferred from the output": (inferred, 2000),
    "Distinct lines": (distinct, 600),
    "Distinct lines with variables, keywords and names": (named, 600),
}
DENSE = """\
param width = 4
input: [B, 8]
earlier = [x]
for _ in range(1000):
    earlier.append(linear(concat(*earlier, axis=-1), width))
"""


def in_process() -> None:
    limits = {"max_nodes": 10**5, "max_edges": 10**6}
    rows = []
    for name, (write, layers) in PROGRAMS.items():
        source = write(layers)
        peer, own = race(
            {
                "hndl": partial(hndl.resolve, source, limits=limits, **SHAPES),
                "netdsl": partial(netdsl.loads, source, **SHAPES),
            },
            rounds=3,
        ).values()
        rows.append((name, f"{layers:,}", peer, own, ratio(peer, own)))
    print_table("In process", ["Program", "Layers", "`hndl.resolve`", "`netdsl.loads`", "Speed-up"], rows)


def growth() -> None:
    rows = []
    for name, (write, _) in PROGRAMS.items():
        small, large = race(
            {str(n): partial(netdsl.loads, write(n), **SHAPES) for n in (4000, 40000)}, rounds=3
        ).values()
        rows.append((name, small, large, ratio(large, small)))
    print_table("Growth", ["Program", "4,000 layers", "40,000 layers", "Ratio"], rows)


def dense() -> None:
    """Each layer reads all earlier ones, so the graph has half a million edges."""
    for name, width in (("dense.net", 4), ("wider.net", 6)):
        (scratch_folder() / name).write_text(DENSE.replace("width = 4", f"width = {width}"))
    commands = {
        "check": ["dense.net"],
        "build": ["dense.net", "-o", "dense.py"],
        "profile": ["dense.net", "--dim", "B=1"],
        "graph": ["dense.net", "--format", "dot"],
        "diff": ["dense.net", "wider.net"],
    }
    timings = race(
        {name: process(netdsl_command(name, *words)) for name, words in commands.items()}, rounds=3, least=0
    )
    rows = [(f"`netdsl {name}`", timing, ratio(timing, timings["check"])) for name, timing in timings.items()]
    print_table("1,000 densely concatenated layers", ["Command", "Time", "Over `check`"], rows)


if __name__ == "__main__":
    whole_process()
    in_process()
    growth()
    dense()
