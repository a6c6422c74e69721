"""`generate` on OpenVINO, against that of the plain build."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import Mock

import pytest
import torch

import netdsl
from netdsl.runtime.engines import decoder
from netdsl.runtime.engines.guessing import Guesser, guesses_for

ROTARY = """
input ids: int64[B, T]
input keep: bool[B, T] = None
x = embedding(ids, 30, 32)
x = x + attention(rms_norm(x), 4, kv_heads=2, causal=True, rope=True, mask=keep)
x = x + attention(rms_norm(x), 2, causal=True, rope=True, window_size=5, mask=keep)
linear(x + swiglu(rms_norm(x), 40), 30)
"""
TABLE = (
    "input ids: int64[B, T]\nembedding(30, 16)\npos_embed(24)\ntransformer_block(2, causal=True)\nlinear(30)"
)


@cache
def pair(source):
    torch.manual_seed(0)
    model = netdsl.loads(source).build(generate=True).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        # So that the tokens depend on their context.
        weight.mul_(3 if "proj" in name else 1)
    frozen = netdsl.freeze(model)
    assert str(frozen).endswith("Generates on OpenVINO")
    return model, frozen


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step of the engine. torch takes none."""
    counts, step = [], decoder.Sequences._step

    def counting(self, ids, *rest):
        counts.append(ids.shape[1])
        logits = step(self, ids, *rest)
        assert logits is not None
        return logits

    pair(ROTARY), pair(TABLE)
    monkeypatch.setattr(decoder.Sequences, "_step", counting)
    return counts


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(30, (length,), generator=generator) for length in lengths]


@pytest.mark.parametrize("source", [ROTARY, TABLE])
@pytest.mark.parametrize("lengths", [(1,), (6,), (4, 4), (7, 1, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"eos": [3, 4, 5, 6]}, {"repetition_penalty": 1.5}, {"temperature": 0.7, "min_p": 0.1}]
)
def test_the_tokens_are_those_of_the_plain_build(source, lengths, options, steps):
    found, expected = (
        each.generate(prompts(*lengths), 18, generator=torch.Generator().manual_seed(0), **options)
        for each in reversed(pair(source))
    )
    torch.testing.assert_close(found, expected)
    assert steps[0] == max(lengths)


def test_padded_tensors_streamers_and_stop_sequences(steps):
    (model, frozen), ids, streamer = pair(ROTARY), torch.stack(prompts(5, 5)).int(), Mock(["put", "end"])
    keep = torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]]).bool()
    stop = [model.generate(ids, 9, keep=keep)[0, 8:10].tolist()]
    found = frozen.generate(ids, 9, keep=keep, stop=stop, streamer=streamer)
    assert steps and torch.equal(found, model.generate(ids, 9, keep=keep, stop=stop))
    assert streamer.put.call_count == 1 + found.shape[1] - 5 and streamer.end.call_count == 1


@pytest.mark.parametrize("lengths", [(40,), (40, 9)])
def test_long_prompts_wrong_guesses_and_a_cache_that_drops_keys(lengths, steps, monkeypatch):
    def wrong_by_turns(rows, least, most):
        return [[row.tokens[-1]] * int(min(most, len(row.tokens) % 9 - 5)) for row in rows]

    monkeypatch.setattr(decoder, "_LONGEST_STEP", 16)
    monkeypatch.setattr(decoder, "_MANY_UNSEEN", 4)
    monkeypatch.setattr(decoder, "guesses_for", wrong_by_turns)
    held, take_back = [], decoder.Sequences.take_back
    monkeypatch.setattr(
        decoder.Sequences, "take_back", lambda *args: held.append(args[0]) or take_back(*args)
    )
    model, frozen = pair(ROTARY)
    found, expected = (
        each.generate(prompts(*lengths), 60, repetition_penalty=1.3) for each in (frozen, model)
    )
    torch.testing.assert_close(found, expected)
    assert steps[:3] == [16, 16, 8] and min(s.state.shape[2] for s in held[0].request.query_state()) < 30


def test_the_cache_moves_between_the_two_programs():
    (model, frozen), ids = pair(ROTARY), prompts(20)[0][None]
    sequences, positions, programs = decoder.Sequences(frozen._decoder, 1), torch.arange(20)[None], []
    for part in torch.arange(20).split([4, 1, 1, 1, 5, 1, 1, 6]):
        logits = sequences.step(ids[:, part].numpy(), positions[:, part].numpy(), wanted=len(part))
        torch.testing.assert_close(torch.from_numpy(logits), model(ids)[:, part], atol=1e-4, rtol=1e-4)
        programs.append(sequences.is_fixed)
    assert programs == [False, True, True, True, False, True, True, False]


def test_experts_decode_on_the_engine():
    model, frozen = pair(TABLE.replace("linear(30)", "moe(3, 8, expert_kind='swiglu')\nlinear(30)"))
    for lengths in (3,), (5, 2):
        torch.testing.assert_close(*(each.generate(prompts(*lengths), 12) for each in (frozen, model)))


def test_text_that_repeats_takes_few_steps(steps):
    """A penalty below 1 favours the prompt's one token."""
    (model, frozen), ids = pair(ROTARY), torch.tensor([[7]])
    found, expected = (each.generate(ids, 64, repetition_penalty=1e-3) for each in (frozen, model))
    assert torch.equal(found, expected) and len(steps) < 32


def test_guessing_backs_off_and_comes_back():
    guesser, tried = Guesser(), []
    for token in torch.randint(5, (400,), generator=torch.Generator().manual_seed(0)).tolist():
        guesser.extend([token])
        tried.append(len(guesses_for([guesser], 1, 99)[0]))
    assert sum(tried[100:]) < 0.3 * 300
    for token in list(range(5, 12)) * 5:
        guesser.extend([token])
    assert guesses_for([guesser], 1, 9) == [list(range(5, 12))]


def test_errors_and_nan_are_those_of_torch():
    model, frozen = pair(TABLE)
    for ids in (torch.tensor([[1, 30]]), torch.tensor([[-1]]), torch.tensor([[2**32]])):
        with pytest.raises(IndexError):
            frozen.generate(ids, 2)
    ids = prompts(20)[0][None]
    unused = min(set(range(30)) - set(model.generate(ids, 5)[0].tolist()))
    assert torch.equal(frozen.generate(ids, 5), model.generate(ids, 5))
    with pytest.raises(ValueError, match="24 positions"):
        frozen.generate(ids, 9, eos=unused)


def test_torch_goes_on_where_the_engine_raises_its_alarm(monkeypatch):
    (model, frozen), step, count = pair(ROTARY), decoder.Sequences.step, iter(range(99))
    monkeypatch.setattr(decoder.Sequences, "step", lambda *args: step(*args) if next(count) < 3 else None)
    torch.testing.assert_close(frozen.generate(prompts(5, 2), 12), model.generate(prompts(5, 2), 12))


def test_a_pickle_serves_many_threads():
    model, frozen = pair(TABLE)
    loaded, rows = pickle.loads(pickle.dumps(frozen)), prompts(*range(1, 9))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: loaded.generate([row], 12)[0], rows))
    torch.testing.assert_close(found, model.generate(rows, 12))
    assert str(loaded).endswith("Generates on OpenVINO")


@pytest.mark.parametrize("layer", ["gru(8)", "attention(2, causal=True, alibi=True)"])
def test_other_states_decode_in_torch(layer):
    model = netdsl.loads(f"input ids: int64[B, T]\nembedding(30, 8)\n{layer}\nlinear(30)").build(
        generate=True
    )
    frozen = netdsl.freeze(model)
    assert "Generates on torch: " in str(frozen)
    torch.testing.assert_close(frozen.generate(prompts(3, 1), 4), model.generate(prompts(3, 1), 4))


def test_a_table_that_is_sliced_decodes_on_the_engine():
    lines = ["input ids: int64[B, T]", "embedding(ids, 30, 16) + weight(24, 16)[:T]", *TABLE.splitlines()[3:]]
    model, frozen = pair("\n".join(lines))
    torch.testing.assert_close(frozen.generate(prompts(5, 2), 12), model.generate(prompts(5, 2), 12))


def test_a_limit_on_the_batch_holds():
    frozen = netdsl.freeze(netdsl.loads(f"{TABLE}\nassert B <= 2").build(generate=True))
    with pytest.raises(ValueError, match="B <= 2"):
        frozen.generate(prompts(1, 1, 1), 2)


def test_a_model_that_refuses_the_id_0_decodes_in_torch():
    source = TABLE.replace("embedding(30, 16)", "embedding(ids - 1, 30, 16)")
    model, prompt = netdsl.loads(source).build(generate=True).eval(), torch.tensor([[4, 5, 6]])
    frozen = netdsl.freeze(model)
    assert "refuses the id 0" in str(frozen)
    assert torch.equal(frozen.generate(prompt, 1), model.generate(prompt, 1))


def test_the_accuracy_of_8_bit_weights_is_that_of_the_engine():
    model, ids = pair(TABLE)[0], torch.randint(30, (4, 20))
    frozen = netdsl.freeze(model, "int8", ids)
    found, expected = frozen._decoder.logits_of(ids), model(ids)
    error = (found - expected).norm() / (expected - expected.mean()).norm()
    assert 0 < error < 0.05 and frozen.accuracy.error == pytest.approx(error.item(), rel=1e-3)


def test_the_first_call_of_a_pickle_may_be_under_autocast():
    model, frozen = pair(TABLE)
    frozen, prompt = pickle.loads(pickle.dumps(frozen)), torch.tensor([[4, 5, 6]])
    with torch.autocast("cpu"):
        frozen.generate(prompt, 3)
    assert torch.equal(frozen.generate(prompt, 8), model.generate(prompt, 8))
    assert str(frozen).endswith("Generates on OpenVINO")
