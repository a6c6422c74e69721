"""Timing beside a peer. Contenders take turns, so that a slow spell of the machine hits them all."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_PROGRAMS = Path(sys.executable).parent


class Timing(NamedTuple):
    """Seconds for one call, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return median(self.rounds)

    def __str__(self) -> str:
        scale, unit = (1, "s") if self.median >= 1 else (1e3, "ms") if self.median >= 1e-3 else (1e6, "us")
        return f"{self.median * scale:.3g} {unit}"


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 9,
    least: float = 0.05,
    is_warm: bool = False,
) -> dict[str, Timing]:
    """After a warm-up, times each contender once a round, repeating a quick one for `least` seconds."""
    repeats = dict.fromkeys(contenders, 1)
    for name, run in () if is_warm else contenders.items():
        run()
        once = _seconds(run, 1) if least else 1
        repeats[name] = max(1, round(least / once))
    timings = {name: Timing([]) for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            if repeats[name] > 1:
                # The one before has left its data in the caches, and its threads spinning.
                contenders[name]()
            timings[name].rounds.append(_seconds(contenders[name], repeats[name]))
    return timings


def _seconds(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def round_ratios(numerator: Timing, denominator: Timing) -> list[float]:
    return [a / b for a, b in zip(numerator.rounds, denominator.rounds, strict=True)]


def ratio(numerator: Timing, denominator: Timing) -> str:
    """The median of the rounds' ratios, and half the distance between their quartiles."""
    ratios = round_ratios(numerator, denominator)
    low, middle, high = quantiles(ratios, n=4, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{middle:.2f}x ±{(high - low) / 2:.2f}"


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for docs/performance.md."""
    lines = [headings, ["---"] * len(headings), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def netdsl_command(*words: object) -> list[str]:
    """`make bench` points NETDSL at a copy installed from the wheel."""
    return [os.environ.get("NETDSL", str(_PROGRAMS / "netdsl")), *map(str, words)]


def process(command: Sequence[str], status: int = 0) -> Callable[[], None]:
    """A contender that runs a whole process."""

    def run() -> None:
        result = subprocess.run(command, capture_output=True, text=True, cwd=scratch_folder())
        if result.returncode != status:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")

    return run


def peak_memory(command: list[str]) -> str:
    # Through a small parent, as a child's peak starts at that of the process that forked it.
    script = (
        "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
        "print(os.wait4(child.pid, 0)[2].ru_maxrss)"
    )
    python = os.path.join(os.path.dirname(command[0]), "python")
    kibibytes = int(subprocess.check_output([python, "-c", script, *command], cwd=scratch_folder()))
    return f"{kibibytes / 1024:.0f} MiB"


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def scratch_folder() -> Path:
    return Path(_scratch().name)


RESNET18_HNDL = """\
conv(64, kernel_size=7, stride=2, padding=3, bias=False)
batch_norm()
relu()
max_pool(3, stride=2, padding=1)
resblock(64)
resblock(64)
resblock(128, stride=2)
resblock(128)
resblock(256, stride=2)
resblock(256)
resblock(512, stride=2)
resblock(512)
global_avg_pool()
linear(1000)
"""


def hndl_check_command() -> list[str]:
    """`hndl check` on ResNet-18, the yardstick of the whole-process times."""
    path = scratch_folder() / "resnet18.hndl"
    path.write_text(RESNET18_HNDL)
    path.with_suffix(".json").write_text('{"input_shape": ["B", 3, 224, 224], "output_shape": ["B", 1000]}')
    return [str(_PROGRAMS / "hndl"), "check", str(path)]
