"""The examples continue a text as the public checkpoints do in `transformers`."""

import pytest
import torch
import transformers

import netdsl
from tests.checkpoints.families import EXAMPLES

pytestmark = pytest.mark.checkpoints


@pytest.mark.parametrize(
    ("example", "name", "continuation"),
    [
        ("gpt2", "openai-community/gpt2", " the capital of the French Republic"),
        ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct", " Paris. Paris is the largest"),
    ],
)
def test_greedy_text(example, name, continuation):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    model = netdsl.load(EXAMPLES / f"{example}.net").build(weights=name, generate=True)
    generated = model.generate(prompt.input_ids, 24)
    assert tokenizer.decode(generated[0]).startswith(f"The capital of France is{continuation}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(**prompt, max_new_tokens=24, do_sample=False, eos_token_id=None)
    assert torch.equal(generated, expected)
