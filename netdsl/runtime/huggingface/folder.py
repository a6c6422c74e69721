"""`save_pretrained`: a folder that `transformers` opens."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from torch import nn

from netdsl.checkpoints.config_origin import COMPANIONS, TOKENIZER_FILES
from netdsl.checkpoints.configs import Config, read_config
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.folders import CONFIG, INDEX
from netdsl.diagnostics.source import printable
from netdsl.files import filling_folder, write_text
from netdsl.runtime.huggingface.counterpart import Counterpart
from netdsl.runtime.huggingface.link import unlinked_layers
from netdsl.runtime.huggingface.native import differences
from netdsl.runtime.saving.model_file import check_values
from netdsl.runtime.weights.gathering import Gathering
from netdsl.runtime.weights.layout import layout_of
from netdsl.runtime.weights.writing import Pending, write_tensors
from netdsl.runtime.whole_model import is_distributed, write_once

WEIGHTS = "model.safetensors"
#: What an earlier model leaves in a folder.
MODEL_FILES = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|config\.json")
_ADAPTER = "adapter_config.json"
#: The keys of a config that tell one tokenizer from another.
_TOKENS = ("model_type", "vocab_size", "eos_token_id")


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB"
) -> None:
    """Writes the config, the weights and, if the model came with one, the tokenizer.

    Raises `ValueError`, with what differs, if no class of `transformers` computes what the model does.
    """
    if is_distributed(model):
        write_once(model, lambda whole: save_pretrained(whole, folder, max_shard_size=max_shard_size))
        return
    if hasattr(model, "merge_and_unload"):
        raise ValueError("this is a model of `peft`: pass what its `merge_and_unload()` returns")
    if os.path.exists(os.path.join(folder, _ADAPTER)):
        raise FileExistsError(
            f"{os.fspath(folder)} holds an adapter, which `transformers` would apply on top of this model; "
            "choose another folder"
        )
    held = (vars(each).get("netdsl_model") for each in (model, *model.children()))
    model = next((each for each in held if each is not None), model)
    counterpart = Counterpart(model)
    wrapped = [
        f"`{path}` has an adapter, or has been replaced" for path in unlinked_layers(counterpart.model)
    ]
    if found := wrapped[:1] or differences(counterpart):
        lines = "".join(f"\n- {printable(line)}" for line in found)
        raise ValueError(
            f"`{counterpart.name}` cannot stand for this model:{lines}\n"
            "`netdsl.save` writes a model whose program has been changed. Merge adapters first."
        )
    companions = counterpart.origin.pretrained.companions() if counterpart.origin.pretrained else []
    outdated = MODEL_FILES
    if companions and _holds_another_model(folder, counterpart.config):
        outdated = re.compile("|".join([MODEL_FILES.pattern, *map(re.escape, COMPANIONS)]))
    else:
        # What is there is the user's, such as a tokenizer with new tokens.
        present = {name for name in COMPANIONS if os.path.exists(os.path.join(folder, name))}
        if not present.isdisjoint(TOKENIZER_FILES):
            present.update(TOKENIZER_FILES)
        companions = [file for file in companions if file.name not in present]
    with filling_folder(folder, outdates=outdated, last=CONFIG) as staging:
        for file in companions:
            # `transformers` reads no JSON file that starts with a byte order mark.
            mark = codecs.BOM_UTF8 if file.suffix == ".json" else b""
            Path(staging, file.name).write_bytes(file.read_bytes().removeprefix(mark))
        write_model(counterpart, counterpart.fit_on_disk(), staging, max_shard_size)


def _holds_another_model(folder: str | os.PathLike[str], config: Config) -> bool:
    try:
        old = read_config(os.path.join(folder, CONFIG))
    except OSError:
        return False
    return any(old.get(key) != config.get(key) for key in _TOKENS)


def write_model(counterpart: Counterpart, fit: Fit, folder: str, max_shard_size: int | str) -> None:
    """The weights and the config."""
    check_values(counterpart.model.state_dict())
    makers = Gathering(counterpart.model, layout_of(fit)).makers()
    tensors = {key: Pending.of(make) for key, make in makers}
    shards = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    for name, keys in shards.filename_to_tensors.items():
        write_tensors(os.path.join(folder, name), {key: tensors[key] for key in keys}, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        _write_json(os.path.join(folder, WEIGHTS + INDEX), index)
    _write_json(os.path.join(folder, CONFIG), counterpart.config)


def _write_json(path: str, value: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2, sort_keys=True) + "\n")
