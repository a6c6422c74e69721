"""Float32 `freeze` beside the better engine: the examples on dense inputs, and classifiers on padded text.

Each case runs in a process of its own. Name cases to time only those.
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from cases import CASES, Dims, peers
from engines import ENGINES, Inputs, better_engine, exported, float32_engines
from measuring import EXAMPLES, Timing, print_table, race, ratio, round_ratios
from modules import forward
from texts import paragraphs

import netdsl
from netdsl.runtime.exporting import ExportError
from netdsl.runtime.inputs import example_inputs

RESULTS = Path(__file__).resolve().parent.parent / "build/examples"
PEERS = ("By hand", "HNDL", "transformers")
#: Classifiers of `bert.net`, by their params.
PADDED = {"padded_bert": {"layers": 4}, "padded_minilm": {"layers": 6, "width": 384}}
#: Networks that reach `freeze` through `from_torch`, by their classes in `transformers`.
IMPORTED = {"imported_regnet": "RegNet", "imported_mobilenet_v1": "MobileNetV1"}
HEADLINE = ("resnet50", "mobilenet_v2", "bert", "lstm_tagger", "swiglu", "padded_bert")


def dense_inputs(network: netdsl.Network, dims: Dims) -> Inputs:
    """The ids vary, so that a mixture uses all its experts."""
    tensors = [x.random_(1000) if x.dtype is torch.int64 else x for x in example_inputs(network, dims)]
    return dict(zip(network.inputs, tensors, strict=False))


def padded_inputs(batch: int) -> Inputs:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    text = tokenizer(paragraphs()[:batch], padding=True, truncation=True, max_length=128, return_tensors="pt")
    return {"ids": text.input_ids, "keep": text.attention_mask.bool()}


def imported(kind: str) -> tuple[netdsl.Network, torch.nn.Module]:
    import transformers

    module = getattr(transformers, f"{kind}ForImageClassification")(getattr(transformers, f"{kind}Config")())
    network = netdsl.from_torch(module.eval(), (torch.randn(2, 3, 224, 224),))
    return network, network.build(weights=module)


def prepare(name: str) -> tuple[torch.nn.Module, list[Inputs]]:
    if name in PADDED:
        network = netdsl.load(EXAMPLES / "bert.net", params=PADDED[name] | {"task": "classifier"})
        return network.build(), [padded_inputs(8), padded_inputs(16)]
    if name in IMPORTED:
        network, model = imported(IMPORTED[name])
        return model, [{next(iter(network.inputs)): torch.randn(batch, 3, 224, 224)} for batch in (1, 4)]
    case = CASES[name]
    network = netdsl.load(EXAMPLES / f"{name}.net", params=case.params)
    return network.build(), [dense_inputs(network, dims) for dims in (case.small, case.large, *case.later)]


def measure(name: str, rounds: int, with_peers: bool) -> list[dict[str, object]]:
    torch.manual_seed(0)
    plain, sizes = prepare(name)
    start, frozen = time.perf_counter(), netdsl.freeze(plain.eval())
    ready, rows = time.perf_counter() - start, []
    try:
        path = exported(plain, given=["keep"] if name in PADDED else [])
    except ExportError as refusal:
        print(refusal, file=sys.stderr)
        return []
    for at, inputs in enumerate(sizes):
        # `keep` comes after an optional input that is left out.
        args, keywords = ((), inputs) if name in PADDED else (inputs.values(), {})
        runs = {"Plain": torch.no_grad()(partial(plain, *args, **keywords))}
        on_engines = {"freeze": partial(frozen, *args, **keywords)} | float32_engines(path, inputs)
        if with_peers and name in CASES and at < 2:
            runs |= {key: forward(model, *args) for key, model in peers(name, CASES[name][at]).items()}
        size = " x ".join(map(str, next(iter(inputs.values())).shape))
        size += f", {inputs['keep'].float().mean():.0%} real" if name in PADDED else ""
        # torch's threads spin on after a call, which would slow down whichever engine came next.
        races = race(on_engines, rounds, least=0.06) | race(runs, rounds, least=0.02)
        timings = {key: timing.rounds for key, timing in races.items()}
        rows.append({"example": name, "size": size, "ready": ready, "on": frozen.engine, "timings": timings})
    return rows


def report(rows: list[dict]) -> None:
    lines, dense = [], []
    columns = [name for name in ("freeze", *ENGINES, *PEERS) if any(name in row["timings"] for row in rows)]
    for row in rows:
        timings = {name: Timing(rounds) for name, rounds in row["timings"].items()}
        cells = [ratio(timings["Plain"], timings[name]) if name in timings else "" for name in columns]
        better, ours = better_engine(timings), timings["freeze"]
        start = row["example"], row["size"], row["on"], f"{row['ready']:.1f} s", timings["Plain"]
        lines.append((*start, *cells, ratio(better, ours)))
        if row["example"] not in PADDED:
            dense.append(median(round_ratios(better, ours)))
    headings = ["Example", "Input", "Engine", "Ready in", "Plain", *columns, "freeze over the better engine"]
    print_table(f"Speed-up over the plain build, on {torch.get_num_threads()} threads", headings, lines)
    if dense:
        figures = [f"{value:.2f}x" for value in (geometric_mean(dense), min(dense), max(dense))]
        title = f"freeze over the better engine, in {len(dense)} dense cases"
        print_table(title, ["Geometric mean", "Worst", "Best"], [figures])


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), [*CASES, *IMPORTED, *PADDED]
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(known))
    parser.add_argument("--headline", action="store_true", help="only a few cases")
    parser.add_argument("--peers", action="store_true", help=f"also {', '.join(PEERS)}")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no case is called {' or '.join(sorted(unknown))}")
    if options.write:
        warnings.simplefilter("ignore")
        rows = measure(options.names[0], 5, options.peers)
        options.write.write_text(json.dumps(rows))
        return
    rows, flags = [], [word for word in sys.argv[1:] if word.startswith("--")]
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in options.names or (HEADLINE if options.headline else known):
        print(f"{time.strftime('%X')} {name}", file=sys.stderr)
        path = RESULTS / f"{name}.json"
        subprocess.run([sys.executable, __file__, name, "--write", path, *flags], check=True)
        rows += json.loads(path.read_text())
    report(rows)


if __name__ == "__main__":
    main()
