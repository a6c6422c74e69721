"""Decoding and training in bfloat16 on a CUDA GPU. Name a device, such as cpu, to try the script there."""

import sys
from collections.abc import Callable
from functools import partial

import torch
import transformers
from decoding import CHECKPOINT, NEW_TOKENS
from measuring import EXAMPLES, Timing, print_table, race, ratio
from modules import training_step
from training import llama, saved_ratio

import netdsl

PROMPT = "The capital of France is"


def finished(run: Callable[[], object], device: torch.device) -> Callable[[], None]:
    def run_and_wait() -> None:
        run()
        torch.get_device_module(device).synchronize()

    return run_and_wait


def decoding(device: torch.device) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(PROMPT, return_tensors="pt").input_ids.to(
        device
    )
    ours = netdsl.load(EXAMPLES / "llama.net", dtype="bfloat16").build(
        weights=CHECKPOINT, generate=True, device=device
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).to(device)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    contenders = {
        "transformers": partial(theirs.generate, ids, max_new_tokens=NEW_TOKENS, **options),
        "netdsl, without a graph": partial(ours.generate, ids, NEW_TOKENS, cuda_graph=False),
        "netdsl": partial(ours.generate, ids, NEW_TOKENS),
    }
    timings = race({name: finished(run, device) for name, run in contenders.items()}, rounds=5, least=0)
    rows = [
        (
            name,
            Timing([seconds / NEW_TOKENS for seconds in timing.rounds]),
            ratio(timings["transformers"], timing),
        )
        for name, timing in timings.items()
    ]
    print_table("Greedy decoding of SmolLM2-135M", ["", "Per token", "Speed-up"], rows)


def training(device: torch.device) -> None:
    rows = []
    for width, hidden, shape in ((128, 344, (16, 128)), (512, 1368, (32, 512))):
        network, ids = llama(width, hidden, 8, 8), torch.randint(256, shape, device=device)
        plain, lean, compiled = (
            network.build(optimize=on, device=device).bfloat16() for on in (False, True, False)
        )
        steps = (
            finished(training_step(model, ids), device) for model in (plain, lean, netdsl.compile(compiled))
        )
        before, *after = race(dict(zip(("plain", "lean", "compiled"), steps, strict=True))).values()
        saved = saved_ratio(lean, plain, ids)
        rows.append((width, shape, before, *(ratio(before, timing) for timing in after), f"{saved:.2f}x"))
    headings = ["Width", "Tokens", "Plain", "optimize", "netdsl.compile", "Saved activations"]
    print_table("A training step of a 4-layer Llama", headings, rows)


if __name__ == "__main__":
    if sys.argv[1:] or torch.cuda.is_available():
        device = torch.device(sys.argv[1] if sys.argv[1:] else "cuda")
        decoding(device)
        training(device)
    else:
        print("\nThere is no CUDA GPU, so nothing is timed on one.")
