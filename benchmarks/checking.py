"""`check` beside HNDL: whole processes, in process, and as the program grows."""

import os
import subprocess
from functools import partial

import hndl
from measuring import (
    EXAMPLES,
    hndl_check_command,
    netdsl_command,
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


def peak_memory(command: list[str]) -> str:
    # Through a small parent, as a child's peak starts at that of the process that forked it.
    script = (
        "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
        "print(os.wait4(child.pid, 0)[2].ru_maxrss)"
    )
    python = os.path.join(os.path.dirname(command[0]), "python")
    kibibytes = int(subprocess.check_output([python, "-c", script, *command], cwd=scratch_folder()))
    return f"{kibibytes / 1024:.0f} MiB"


def whole_process() -> None:
    settings = [f"--set={name}={value}" for name, value in LLAMA_405B.items()]
    commands = {
        "`hndl check`, ResNet-18": hndl_check_command(),
        "`netdsl check`, ResNet-18": netdsl_command("check", EXAMPLES / "resnet18.net"),
        "`netdsl check`, Llama 405B": netdsl_command("check", EXAMPLES / "llama.net", *settings),
        "`netdsl check`, T5": netdsl_command("check", EXAMPLES / "t5.net"),
        "`netdsl build`, ResNet-50": netdsl_command("build", EXAMPLES / "resnet50.net", "-o", "model.py"),
    }
    timings = race({name: process(command) for name, command in commands.items()}, rounds=11, least=0)
    peer = next(iter(timings.values()))
    rows = [
        (name, timing, ratio(peer, timing), peak_memory(commands[name])) for name, timing in timings.items()
    ]
    print_table("Whole process", ["Command", "Time", "Speed-up", "Peak memory"], rows)


def loop(layers: int) -> str:
    return f"for _ in range({layers // 2}):\n    linear(8)\n    relu()\n"


def distinct(layers: int) -> str:
    return "".join(f"linear({width})\n" for width in range(9, 8 + layers)) + "linear()\n"


def inferred(layers: int) -> str:
    return f"x = linear()\nfor _ in range({layers // 2}):\n    x = x + linear()\n"


def in_process() -> None:
    limits = {"max_nodes": 10**5, "max_edges": 10**6}
    rows = []
    for name, source in (
        ("A loop of 4,000 layers", loop(4000)),
        ("1,000 lines, each with its own width", distinct(1000)),
    ):
        timings = race(
            {
                "hndl": partial(hndl.resolve, source, limits=limits, **SHAPES),
                "netdsl": partial(netdsl.loads, source, **SHAPES),
            },
            rounds=5,
        )
        rows.append((name, timings["hndl"], timings["netdsl"], ratio(timings["hndl"], timings["netdsl"])))
    print_table("In process", ["Program", "`hndl.resolve`", "`netdsl.loads`", "Speed-up"], rows)


def growth() -> None:
    rows = []
    for name, write in (
        ("A loop", loop),
        ("A line and a width for each layer", distinct),
        ("Every width inferred from the output", inferred),
    ):
        small, large = race(
            {n: partial(netdsl.loads, write(n), **SHAPES) for n in (4000, 40000)}, rounds=3
        ).values()
        rows.append((name, small, large, ratio(large, small)))
    print_table("Growth", ["Program", "4,000 layers", "40,000 layers", "Ratio"], rows)


if __name__ == "__main__":
    whole_process()
    in_process()
    growth()
