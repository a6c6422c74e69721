"""Building Llama 3.1 405B on the meta device, beside transformers."""

import torch
from measuring import EXAMPLES, print_table, race, ratio
from transformers import LlamaConfig, LlamaForCausalLM

import netdsl

SIZE = {"vocab": 128256, "width": 16384, "hidden": 53248, "layers": 126, "heads": 128, "kv_heads": 8}


def with_netdsl() -> torch.nn.Module:
    """From the file: checking it and generating the code are part of the time."""
    return netdsl.load(EXAMPLES / "llama.net", params=SIZE | {"tied": False}).build(device="meta")


def with_transformers() -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=SIZE["vocab"],
        hidden_size=SIZE["width"],
        intermediate_size=SIZE["hidden"],
        num_hidden_layers=SIZE["layers"],
        num_attention_heads=SIZE["heads"],
        num_key_value_heads=SIZE["kv_heads"],
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config)


def main() -> None:
    contenders = {"netdsl": with_netdsl, "transformers": with_transformers}
    (count,) = {sum(weight.numel() for weight in build().parameters()) for build in contenders.values()}
    ours, theirs = race(contenders).values()
    print_table(
        "Building on the meta device",
        ["Model", "Parameters", "netdsl", "transformers", "Speed-up"],
        [["Llama 3.1 405B", f"{count:,}", ours, theirs, ratio(theirs, ours)]],
    )


if __name__ == "__main__":
    main()
