"""Public classifiers in int8, beside the better float32 engine and the engines' own int8.

The top class is compared with that of float32. All calibrate on the same inputs, and are tested on others:
crops of other photographs, or other paragraphs. OpenVINO's int8 needs `pip install nncf`.
"""

import argparse
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from engines import Inputs, Run, arrays_of, better_engine, exported, float32_engines, nncf_int8, onnx_runtime
from measuring import EXAMPLES, print_table, race, ratio
from photographs import crops, shipped_photographs
from texts import paragraphs
from torch import Tensor

import netdsl
from netdsl.runtime.engines.loading import load

#: The checkpoint, the program's params, and the number of test batches.
CASES = {
    "resnet50": ("microsoft/resnet-50", {}, 224),
    "vit": ("google/vit-base-patch16-224", {}, 112),
    "bert": ("dslim/bert-base-NER", {"task": "tagger", "vocab": 28996, "classes": 9}, 12),
}
SIDE, ROWS, TOKENS = 224, 4, 128


def image_batches(name: str, files: list[Path], count: int) -> tuple[list[Tensor], ...]:
    """A third of the photographs calibrate."""
    mean, spread = ([0.5] * 3, [0.5] * 3) if name == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    mean, spread = (torch.tensor(each).view(3, 1, 1) for each in (mean, spread))
    others = [file for at, file in enumerate(files) if at % 3]
    examples, tests = (((crops(*each, SIDE) - mean) / spread) for each in ((files[::3], 14), (others, count)))
    return list(examples.split(7)), list(tests.split(1))


def text_batches(checkpoint: str, count: int) -> tuple[list[Tensor], ...]:
    """Full rows, so that there is no padding to skip."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    texts = tokenizer(paragraphs(), add_special_tokens=False, verbose=False).input_ids
    rows = torch.tensor([token for text in texts for token in text]).split(TOKENS - 2)[:-1]
    first, last = torch.tensor([[tokenizer.cls_token_id], [tokenizer.sep_token_id]])
    batches = torch.stack([torch.cat((first, row, last)) for row in rows]).split(ROWS)[:-1]
    return list(batches[:2]), list(batches[2 : 2 + count])


def onnx_runtime_int8(path: Path, inputs: Inputs, examples: Sequence[Inputs], is_transformer: bool) -> Run:
    """As its makers advise: ranges from each call for a transformer, and from the examples otherwise."""
    load("onnxruntime")
    from onnxruntime import quantization

    target, batches = path.with_name("int8.onnx"), map(arrays_of, examples)
    if is_transformer:
        quantization.quantize_dynamic(path, target, ["MatMul"], per_channel=True)
    else:
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(path, target, reader, per_channel=True, activation_type=unsigned)
    return onnx_runtime(target, inputs)


def agreement(found: Tensor, expected: Tensor) -> list[str]:
    """On all inputs, on those where float32 is confident, and on those outside its commonest class."""
    chance, top = expected.softmax(-1).flatten(0, -2).max(-1)
    kept = found.argmax(-1).flatten() == top
    parts = kept, kept[chance > 0.5], kept[top != top.mode().values]
    return [f"{part.float().mean():.1%} of {len(part)}" for part in parts]


@torch.no_grad()
def measure(name: str, options: argparse.Namespace) -> list[list[object]]:
    checkpoint, params, count = CASES[name]
    count = max(1, round(count * options.inputs))
    if name == "bert":
        key, (calibration, tests) = "ids", text_batches(checkpoint, count)
    else:
        key, (calibration, tests) = (
            "image",
            image_batches(name, options.files or shipped_photographs(), count),
        )
    plain = netdsl.load(EXAMPLES / f"{name}.net", params=params).build(weights=checkpoint).eval()
    frozen, path = netdsl.freeze(plain, "int8", calibration), exported(plain)
    # Every contender reads this tensor's memory.
    x = tests[0].clone()
    runs: dict[str, Run] = {"freeze": lambda: [frozen(x)]}
    if not options.headline:
        peers = path, {key: x}, [{key: batch} for batch in calibration], name != "resnet50"
        runs |= {"ONNX Runtime int8": onnx_runtime_int8(*peers)} | nncf_int8(*peers)
    timings = race(runs | float32_engines(path, {key: x}), rounds=3 if options.headline else 5, least=0.2)
    print(
        name,
        f"takes {better_engine(timings)} on the better float32 engine",
        frozen.accuracy,
        frozen.engine,
        sep="\n  ",
    )
    expected, rows = torch.cat([plain(batch) for batch in tests]), []
    for contender, run in runs.items():
        found = []
        for batch in tests:
            x.copy_(batch)
            found.append(torch.as_tensor(run()[0]).clone())
        speed = ratio(better_engine(timings), timings[contender])
        rows.append([name, contender, speed, *agreement(torch.cat(found), expected)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--headline", action="store_true", help="without the engines' own int8")
    parser.add_argument("--inputs", type=float, default=1, help="test on this many times the usual inputs")
    parser.add_argument("--images", type=Path, help="a folder of your own .jpg files")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"no case is called {' or '.join(sorted(unknown))}")
    options.files = options.images and sorted(options.images.rglob("*.jpg"))
    if options.images and len(options.files) < 2:
        parser.error(f"{options.images} has fewer than two .jpg files")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print_table(
        f"Speed over the better float32 engine on {torch.get_num_threads()} threads, and top classes kept",
        ["", "int8 by", "Speed", "All inputs", "Where float32 gives over 50%", "Outside the commonest class"],
        [row for name in options.names or CASES for row in measure(name, options)],
    )


if __name__ == "__main__":
    main()
