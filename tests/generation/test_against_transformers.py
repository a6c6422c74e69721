"""Greedy decoding gives the tokens of `transformers`, on tiny random models with the same weights."""

import pytest
import torch

from tests.checkpoints.families import GPT2, LLAMA, T5


def both(family, folder, **changes):
    theirs = family.random_oracle(**changes)
    with torch.no_grad():
        # Small weights would repeat one token for ever, which even a broken cache gets right.
        for weight in theirs.parameters():
            if weight.ndim == 2 and weight is not theirs.get_input_embeddings().weight:
                weight.normal_(std=0.7)
    theirs.save_pretrained(folder)
    ours = family.network(theirs.config).build(weights=folder, generate=True)
    return ours.double(), theirs.double()


@pytest.mark.parametrize("family", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_greedy_tokens_with_and_without_eos(family, tmp_path):
    ours, theirs = both(family, tmp_path)
    ids = torch.randint(1, 31, (3, 6))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 20, "do_sample": False}
    expected = theirs.generate(ids, eos_token_id=None, **options)
    assert expected.shape == (3, 26) and len(expected[:, 6:].unique()) > 5
    assert torch.equal(ours.generate(ids, 20), expected)
    eos = int(expected[0, 9])
    assert torch.equal(
        ours.generate(ids, 20, eos=eos), theirs.generate(ids, eos_token_id=eos, pad_token_id=eos, **options)
    )


@pytest.mark.parametrize("family", [GPT2, LLAMA], ids=["gpt2", "llama"])
def test_the_loss_with_a_mask_and_ignored_labels(family, tmp_path):
    ours, theirs = both(family, tmp_path)
    ids, keep = torch.randint(1, 31, (3, 6)), torch.ones(3, 6, dtype=torch.bool)
    keep[0, 4:] = keep[1, 2] = False
    labels = ids.masked_fill(~keep, -100)
    labels[2, :3] = -100
    close = {"rtol": 1e-4, "atol": 1e-4, "check_dtype": False}
    for mask in (keep, None):
        expected = theirs.eval()(ids, attention_mask=None if mask is None else mask.long(), labels=labels)
        torch.testing.assert_close(ours.eval()(ids, keep=mask, labels=labels), expected.loss, **close)
        torch.testing.assert_close(ours(ids, keep=mask), expected.logits, **close)
    alone = ours.generate(ids[:1, :4], 5)
    assert torch.equal(ours.generate(ids, 5, keep=keep)[0, 6:], alone[0, 4:])


def test_greedy_tokens_of_an_encoder_and_decoder(tmp_path):
    ours, theirs = both(T5, tmp_path)
    source, start = torch.randint(1, 31, (2, 7)), torch.zeros(2, 1, dtype=torch.int64)
    keep = torch.arange(7) < torch.tensor([[7], [4]])
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "decoder_start_token_id": 0}
    expected = theirs.generate(source, attention_mask=keep.long(), **options)
    assert torch.equal(ours.generate(start, 12, source=source, keep=keep), expected)
