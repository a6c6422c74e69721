"""Public checkpoints in int8, beside the better float32 engine and OpenVINO's int8 (if NNCF is installed).

The top class is compared with that of float32, on inputs that were not calibrated on.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers
from engines import Inputs, better_engine, exported, float32_engines, nncf_int8
from matplotlib import get_data_path
from measuring import EXAMPLES, print_table, race, ratio
from PIL import Image
from texts import paragraphs
from torch.nn.functional import interpolate

import netdsl

CHECKPOINTS = {
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "bert": "dslim/bert-base-NER",
}
BATCH, SIDE, TOKENS = 4, 224, 128


def image_batches(name: str, files: list[Path], count: int) -> list[Inputs]:
    """Random crops of the photographs, normalised as in training."""
    mean, spread = ([0.5] * 3, [0.5] * 3) if name == "vit" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    crops = []
    for at in range(count * BATCH):
        photo = Image.open(files[at % len(files)]).convert("RGB")
        pixels = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8).view(photo.height, -1, 3)
        side = int(min(photo.size) * torch.empty(()).uniform_(0.6, 1))
        top, left = (int(torch.randint(size - side + 1, ())) for size in pixels.shape[:2])
        crop = (pixels[top : top + side, left : left + side] / 255 - torch.tensor(mean)) / torch.tensor(
            spread
        )
        crops.append(interpolate(crop.permute(2, 0, 1)[None], SIDE, mode="bilinear", antialias=True))
    return [{"image": batch.contiguous()} for batch in torch.cat(crops).split(BATCH)]


def text_batches(count: int) -> list[Inputs]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINTS["bert"])
    ids = torch.tensor([token for row in tokenizer(paragraphs()).input_ids for token in row])
    return [{"ids": batch} for batch in ids[: count * BATCH * TOKENS].view(count, BATCH, TOKENS)]


@torch.no_grad()
def measure(name: str, files: list[Path], is_headline: bool) -> list[object]:
    torch.manual_seed(0)
    calibrated, tested = (2, 4) if is_headline else (8, 50)
    batches = (
        text_batches(calibrated + tested)
        if name == "bert"
        else image_batches(name, files, calibrated + tested)
    )
    examples, tests = batches[:calibrated], batches[calibrated:]
    plain = netdsl.load(EXAMPLES / f"{name}.net").build(weights=CHECKPOINTS[name]).eval()
    frozen, path = netdsl.freeze(plain, "int8", examples), exported(plain)
    timed = {key: x if name == "bert" else x[:1] for key, x in tests[0].items()}
    runs = {"freeze": partial(frozen, **timed)} | float32_engines(path, timed)
    runs |= {} if is_headline else nncf_int8(path, timed, examples, is_transformer=name != "resnet50")
    timings = race(runs, rounds=3 if is_headline else 7, least=0.2)
    kept = torch.cat([(frozen(**x).argmax(-1) == plain(**x).argmax(-1)).flatten() for x in tests]).float()
    better, theirs = better_engine(timings), timings.get("OpenVINO int8")
    speeds = better, ratio(better, timings["freeze"]), ratio(better, theirs) if theirs else ""
    accuracy = (
        f"{kept.mean():.1%} of {len(kept)}",
        f"{frozen.accuracy.error:.1%}",
        len(frozen.accuracy.in_float),
    )
    return [name, frozen.engine, *speeds, *accuracy]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="case", help=", ".join(CHECKPOINTS))
    parser.add_argument(
        "--headline", action="store_true", help="ResNet-50 alone, on fewer inputs, without NNCF"
    )
    parser.add_argument(
        "--images", type=Path, help="a folder of .jpg files; by default matplotlib's photograph"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKPOINTS):
        parser.error(f"no case is called {' or '.join(sorted(unknown))}")
    if not (files := sorted((options.images or Path(get_data_path())).rglob("*.jpg"))):
        parser.error(f"{options.images} has no .jpg file")
    warnings.simplefilter("ignore")
    names = options.names or (["resnet50"] if options.headline else CHECKPOINTS)
    headings = ["", "Engine", "Better float32 engine", "freeze int8", "OpenVINO int8"]
    print_table(
        f"Over the better float32 engine, on {torch.get_num_threads()} threads; {len(files)} photographs",
        [*headings, "Top class kept", "Error", "Layers in float"],
        [measure(name, files, options.headline) for name in names],
    )


if __name__ == "__main__":
    main()
