"""Real images that need no data set: crops of photographs that Python packages ship."""

import random
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_SHIPPED = {
    "skimage/data": (
        "astronaut.png brick.png camera.png cell.png chelsea.png clock_motion.png coffee.png coins.png "
        "grass.png gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png page.png retina.jpg "
        "rocket.jpg text.png"
    ),
    "sklearn/datasets/images": "china.jpg flower.jpg",
    "matplotlib/mpl-data/sample_data": "grace_hopper.jpg",
}


def shipped_photographs() -> list[Path]:
    files = []
    for place, names in _SHIPPED.items():
        package, _, folder = place.partition("/")
        if not (spec := find_spec(package)) or not spec.origin:
            sys.exit("the photographs are missing; run `pip install scikit-image scikit-learn matplotlib`")
        files += [Path(spec.origin).parent / folder / name for name in names.split()]
    return files


def crops(files: list[Path], count: int, side: int) -> Tensor:
    """[count, 3, side, side], from 0 to 1. The photographs take turns, and half the crops are mirrored."""
    generator, photos, found = (
        random.Random(0),
        [Image.open(each).convert("RGB") for each in files[:count]],
        [],
    )
    for at in range(count):
        photo = photos[at % len(photos)]
        size = int(min(photo.size) * generator.uniform(0.5, 1))
        left, top = (generator.randint(0, length - size) for length in photo.size)
        crop = photo.resize((side, side), Image.Resampling.BILINEAR, (left, top, left + size, top + size))
        found.append(np.asarray(crop)[:, :: generator.choice((1, -1))])
    return torch.from_numpy(np.stack(found)).permute(0, 3, 1, 2).contiguous() / 255
