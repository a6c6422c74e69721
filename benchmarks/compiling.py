"""`netdsl.compile` beside `torch.compile` of the whole model. Each contender starts with a cold cache."""

import os
import subprocess
import sys
import tempfile
import time

import torch
from measuring import print_table, race, ratio
from modules import training_step
from torch._dynamo.utils import counters
from training import llama

import netdsl

COMPILERS = {"netdsl.compile": netdsl.compile, "torch.compile": torch.compile}
NETWORK = llama(128, 344, 4, 4, layers=12)
IDS = torch.randint(256, (16, 128))


def first_step(name: str) -> None:
    model = NETWORK.build()
    start = time.perf_counter()
    training_step(COMPILERS[name](model), IDS)()
    print(time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as shared:
        seconds = {}
        for name in COMPILERS:
            # TMPDIR holds the precompiled headers. The caches are kept for the timing below.
            with tempfile.TemporaryDirectory() as folder:
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
                seconds[name] = float(
                    subprocess.check_output([sys.executable, __file__, name], env=environment)
                )
                subprocess.run(["cp", "-r", f"{folder}/.", shared], check=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = shared
        models = {name: compiler(NETWORK.build()) for name, compiler in COMPILERS.items()}
        timings = race(
            {name: training_step(model, IDS) for name, model in {"eager": NETWORK.build(), **models}.items()}
        )
        graphs = counters["stats"]["unique_graphs"]
        for shape in ((5, 77), (1, 200), (3, 1)):
            training_step(models["netdsl.compile"], torch.randint(256, shape))()
    rows = [
        (f"`{name}`", f"{seconds[name]:.1f} s", timings[name], ratio(timings["eager"], timings[name]))
        for name in COMPILERS
    ]
    print_table(
        "A 12-layer Llama of width 128", ["", "To the first step", "A step", "Speed-up over eager"], rows
    )
    print(
        f"\nNew graphs of netdsl.compile for three new sizes: {counters['stats']['unique_graphs'] - graphs}"
    )


if __name__ == "__main__":
    first_step(sys.argv[1]) if sys.argv[1:] else main()
