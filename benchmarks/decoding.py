"""Greedy float32 decoding of SmolLM2-135M, beside `transformers` and the matrix-vector products alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from measuring import EXAMPLES, Timing, print_table, race, ratio

import netdsl

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
NEW_TOKENS = 64
CONTEXTS = (16, 1024)


def per_token(timing: Timing, tokens: int) -> Timing:
    return Timing([seconds / tokens for seconds in timing.rounds])


def matrix_vector_products(model: torch.nn.Module, tokens: int) -> Callable[[], None]:
    """The floor: each token has to read every weight matrix once."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    products = [(torch.randn(1, layer.in_features), layer.weight) for layer in layers]

    @torch.inference_mode()
    def run() -> None:
        for vector, matrix in products * tokens:
            F.linear(vector, matrix)

    return run


def whole_calls(ours: Any, theirs: Any, ids: torch.Tensor) -> None:
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    contenders: dict[str, Callable[[], Any]] = {
        "netdsl": lambda: ours.generate(ids, NEW_TOKENS),
        "transformers": lambda: theirs.generate(ids, max_new_tokens=NEW_TOKENS, **options),
        "matrix-vector products alone": matrix_vector_products(ours, NEW_TOKENS),
    }
    if not torch.equal(contenders["netdsl"](), contenders["transformers"]()):
        raise RuntimeError("the two continuations differ")
    timings = race(contenders, rounds=7, least=0)
    print_table(
        f"Greedy decoding of SmolLM2-135M: {NEW_TOKENS} tokens after {ids.shape[1]}, float32, one thread",
        ["", "Per token", "Speed beside transformers"],
        [
            [name, per_token(timing, NEW_TOKENS), ratio(timings["transformers"], timing)]
            for name, timing in timings.items()
        ],
    )


def single_steps(ours: Any, theirs: Any, rounds: int = 21) -> None:
    """Each round adds a token, so a context grows a little past its starting length."""
    token, rows = torch.tensor([[7]]), []
    for length in CONTEXTS:
        context = torch.randint(theirs.config.vocab_size, (1, length))
        with torch.inference_mode():
            ours.step(context, cache := ours.new_cache(length + 2 * rounds), last_only=True)
            theirs(context, cache=(past := transformers.DynamicCache(config=theirs.config)), logits_to_keep=1)
            contenders = {
                "netdsl": partial(ours.step, token, cache),
                "transformers": partial(theirs, token, cache=past),
                "floor": matrix_vector_products(ours, 1),
            }
            timings = race(contenders, rounds, least=0)
        rows.append([length, *timings.values(), ratio(timings["transformers"], timings["netdsl"])])
    headings = ["Context", "netdsl `step`", "transformers `forward`", "Matrix-vector products", "Speed-up"]
    print_table("One more token of SmolLM2-135M, by the length of the context", headings, rows)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    ours = netdsl.load(EXAMPLES / "llama.net").build(weights=CHECKPOINT, generate=True).eval()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(PROMPT, return_tensors="pt").input_ids
    whole_calls(ours, theirs, ids)
    single_steps(ours, theirs)


if __name__ == "__main__":
    main()
