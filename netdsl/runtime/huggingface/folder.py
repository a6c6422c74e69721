"""`save_pretrained`: a folder that `transformers` opens."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn

from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.folders import CONFIG, INDEX
from netdsl.diagnostics.source import printable
from netdsl.files import filling_folder, write_text
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.native import differences
from netdsl.runtime.saving.model_file import check_values
from netdsl.runtime.weights.gathering import Gathering
from netdsl.runtime.weights.layout import layout_of
from netdsl.runtime.weights.writing import Pending, write_tensors

WEIGHTS = "model.safetensors"
WEIGHT_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Writes the config, the weights and, if the model came with one, the tokenizer.

    Raises `ValueError`, with what differs, if no class of `transformers` computes what the model does.
    """
    held = (vars(each).get("netdsl_model") for each in (model, *model.children()))
    model = next((each for each in held if each is not None), model)
    counterpart = Counterpart(model)
    if found := differences(counterpart):
        lines = "".join(f"\n- {printable(line)}" for line in found)
        raise ValueError(
            f"`{counterpart.name}` cannot stand for this model:{lines}\n"
            "`netdsl.save` writes a model whose program has been changed. Merge adapters first."
        )
    companions = counterpart.origin.pretrained.companions() if counterpart.origin.pretrained else []
    write_folder(counterpart, counterpart.fit_on_disk(), folder, max_shard_size, companions)


def write_folder(
    counterpart: Counterpart,
    fit: Fit,
    folder: str | os.PathLike[str],
    max_shard_size: int | str,
    companions: Iterable[Path] = (),
) -> None:
    check_values(counterpart.model.state_dict())
    makers = Gathering(counterpart.model, layout_of(fit)).makers()
    tensors = {key: Pending.of(make) for key, make in makers}
    shards = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    with filling_folder(folder, outdates=WEIGHT_FILES) as staging:
        for file in companions:
            shutil.copyfile(file, os.path.join(staging, file.name))
        for name, keys in shards.filename_to_tensors.items():
            write_tensors(os.path.join(staging, name), {key: tensors[key] for key in keys}, {"format": "pt"})
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            _write_json(os.path.join(staging, WEIGHTS + INDEX), index)
        _write_json(os.path.join(staging, CONFIG), counterpart.config)


def _write_json(path: str, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")
