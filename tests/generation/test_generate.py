"""`generate`: its choices of tokens, its arguments, and what it leaves behind."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import netdsl
from tests.generation.support import VOCAB, build_pair, in_steps, language_model, random_ids, recomputed

LLAMA = language_model(
    "for _ in range(2):\n"
    "    transformer_block(3, kv_heads=1, causal=True, rope=True, qk_norm='rms_norm', dropout=0.5,\n"
    "        ffn_kind='swiglu', norm='rms_norm', name='h')\n"
    "latent_attention(2, 5, qk_rope_head_dim=2, name='latent')\ndropout(0.5, name='drop')"
)
GPT = language_model("pos_embed(9)\nattention(3, causal=True)")


@pytest.fixture
def pair():
    return build_pair(LLAMA)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_returns_an_ordinary_tensor_of_the_prompt_and_its_continuation(pair, dtype):
    plain, model = pair
    ids = random_ids().to(dtype)
    generated = model.generate(ids, 7)
    torch.testing.assert_close(generated, recomputed(plain, ids, 7))
    model(generated).sum().backward()
    assert not generated.is_inference() and not model.step(ids, model.new_cache()).is_inference()
    assert torch.equal(model.generate(ids, 0), ids) and model.generate(ids, 0) is not ids
    assert model.generate(ids[:0], 2).shape == (0, 7)


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 6, "top_p": 0.8}, {"top_k": 1000, "top_p": 1.0}],
    ids=str,
)
def test_samples_from_the_distribution_that_transformers_does(options):
    plain, model = build_pair(GPT)
    prompt, count = random_ids(1, 2), 20000
    scores = TemperatureLogitsWarper(1.3)(None, plain(prompt)[:, -1].detach())
    scores = TopKLogitsWarper(options.get("top_k", VOCAB))(None, scores)
    chances = TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0]
    drawn = model.generate(prompt.expand(count, -1), 1, temperature=1.3, **options)[:, -1]
    shares = drawn.bincount(minlength=VOCAB).double() / count
    assert torch.equal(shares > 0, chances > 0)
    torch.testing.assert_close(shares, chances, atol=0.015, rtol=0)


@pytest.mark.parametrize("options", [{"temperature": 1e-60}, {"top_k": 1}, {"top_p": 1e-9}], ids=str)
def test_the_narrowest_sampling_is_greedy(options):
    plain, model = build_pair(LLAMA, "float32")
    generated = model.generate(random_ids(), 5, **{"temperature": 2.0} | options)
    assert torch.equal(generated, recomputed(plain, random_ids(), 5))


def test_a_generator_repeats_its_draws(pair):
    draws = [
        pair[1].generate(random_ids(), 9, temperature=2.0, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    ]
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])


def test_each_row_ends_at_its_own_eos():
    plain, model = build_pair(language_model("gru(7)\n9 * tanh()"))
    ids = random_ids(batch=3)
    free = recomputed(plain, ids, 12)[:, 5:].tolist()
    stops = [free[0][0], free[1][3], free[2][5]]
    ends = [next(at for at, token in enumerate(row) if token in stops) for row in free]
    assert len(set(ends)) > 1
    expected = [row[: end + 1] + [row[end]] * (max(ends) - end) for row, end in zip(free, ends, strict=True)]
    assert model.generate(ids, 10**12, eos=stops)[:, 5:].tolist() == expected
    assert model.generate(ids[:1], 12, eos=stops[0]).shape == (1, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"ids": [[1]]}, TypeError, "ids must be"),
        ({"ids": torch.ones(1, 2)}, TypeError, "float32"),
        ({"ids": torch.tensor([1, 2])}, ValueError, r"\[B, T\]"),
        ({"ids": torch.ones(1, 0).long()}, ValueError, "T >= 1"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens"),
        ({"temperature": -0.1}, ValueError, "temperature"),
        ({"temperature": float("nan")}, ValueError, "temperature"),
        ({"temperature": float("inf")}, ValueError, "temperature"),
        ({"temperature": None}, TypeError, "temperature"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": True}, TypeError, "top_k"),
        ({"top_p": 0}, ValueError, "top_p"),
        ({"top_p": 1.5}, ValueError, "top_p"),
        ({"top_k": 5}, ValueError, "temperature above 0"),
        ({"top_p": 0.5}, ValueError, "temperature above 0"),
        ({"eos": VOCAB}, ValueError, "eos must be from 0 to 28"),
        ({"eos": "."}, TypeError, "eos"),
    ],
)
def test_refuses_a_bad_argument(arguments, error, words):
    with pytest.raises(error, match=words):
        build_pair(GPT)[1].generate(**{"ids": random_ids(), "max_new_tokens": 2} | arguments)


def test_stops_at_the_end_of_a_position_table():
    plain, model = build_pair(GPT)
    ids = random_ids(batch=1)
    longest = recomputed(plain, ids, 5)
    assert torch.equal(model.generate(ids, 5), longest)
    with pytest.raises(ValueError, match="9 positions, so a prompt of 5 tokens leaves room for 5 new"):
        model.generate(ids, 6)
    assert model.generate(ids, 100, eos=int(longest[0, 5])).shape == (1, 6)
    with pytest.raises(ValueError, match="9 positions, but the sequence would need 10"):
        model.generate(ids, 100, eos=min(set(range(VOCAB)) - set(longest[0].tolist())))
    cache = model.new_cache()
    model.step(ids, cache)
    with pytest.raises(ValueError, match="9 positions"):
        model.step(ids, cache)
    torch.testing.assert_close(model.step(longest[:, 5:9], cache), plain(longest[:, :9])[:, 5:])


def test_stops_at_the_end_of_a_table_that_is_an_input():
    model = build_pair("input x: [B, T, 3]\ninput table: [B, S, 3]\nx + table[:, :T]")[1]
    x, table, cache = torch.zeros(1, 1, 3).double(), torch.randn(1, 2, 3).double(), model.new_cache()
    assert torch.equal(torch.cat([model.step(x, table, cache) for _ in range(2)], dim=1), table)
    with pytest.raises(ValueError, match="2 positions"):
        model.step(x, table, cache)


def modes(model):
    return [module.training for module in model.modules()]


def live_caches(model):
    gc.collect()
    kind = type(model.new_cache())
    return sum(type(each) is kind for each in gc.get_objects())


def fail(*_):
    raise KeyError("from a hook")


def test_leaves_the_model_as_it_was_even_after_an_exception(pair):
    plain, model = pair
    model.train().h[1].eval()
    before, attributes = modes(model), [set(vars(module)) for module in model.modules()]
    with model.latent.register_forward_hook(fail), pytest.raises(KeyError):
        model.generate(random_ids(), 3)
    assert modes(model) == before
    assert torch.equal(model.generate(random_ids(), 3), recomputed(plain, random_ids(), 3))
    assert modes(model) == before and [set(vars(module)) for module in model.modules()] == attributes
    assert live_caches(model) == 0 and torch.is_grad_enabled()


def test_a_step_refuses_a_cache_that_does_not_fit(pair):
    model, other = pair[1], build_pair(LLAMA)[1]
    model.step(random_ids(), cache := model.new_cache())
    for wrong in (None, other.new_cache()):
        with pytest.raises(ValueError, match="this model's new_cache"):
            model.step(random_ids(), wrong)
    with pytest.raises(ValueError, match="batch of 2"):
        model.step(random_ids(batch=3), cache)
    with model.latent.register_forward_hook(fail), pytest.raises(KeyError):
        model.step(random_ids(), cache)
    with pytest.raises(ValueError, match="failed half way"):
        model.step(random_ids(), cache)
    with pytest.raises(ValueError, match="capacity"):
        model.new_cache(-1)


def test_a_hook_may_call_the_model_again(pair):
    plain, model = pair
    inner, results = random_ids(1, 3), []

    def nest(module, inputs, out):
        if out.shape[0] == 2:
            results.append((model.generate(inner, 2), model.step(inner, model.new_cache())))

    model.train().h[0].register_forward_hook(nest)
    assert torch.equal(model.generate(random_ids(), 3), recomputed(plain, random_ids(), 3))
    torch.testing.assert_close(results, [(recomputed(plain, inner, 2), plain(inner))] * 3)


def test_one_thread_may_finish_while_another_generates(pair):
    plain, model = pair
    short, long = random_ids(batch=1), random_ids(batch=2)
    short_started, long_started, short_ended = (threading.Event() for _ in range(3))

    def take_turns(module, inputs):
        mine, awaited = (short_started, long_started) if len(inputs[0]) == 1 else (long_started, short_ended)
        mine.set()
        assert awaited.wait(30)

    model.train().latent.register_forward_pre_hook(take_turns)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(model.generate, short, 2)
        first.add_done_callback(lambda _: short_ended.set())
        assert short_started.wait(30)
        second = pool.submit(model.generate, long, 6)
    assert torch.equal(first.result(), recomputed(plain, short, 2))
    assert torch.equal(second.result(), recomputed(plain, long, 6))
    assert all(modes(model))


def test_a_hook_on_any_layer_counts_in_cached_steps(pair):
    ids = random_ids(batch=1)

    def bend(module, inputs, out):
        return [2 * each for each in out] if isinstance(out, list) else out.tanh()

    for name, _ in list(pair[0].named_modules())[1:]:
        handles = [each.get_submodule(name).register_forward_hook(bend) for each in pair]
        torch.testing.assert_close(in_steps(pair[1], ids, 1), pair[0](ids), msg=name)
        for handle in handles:
            handle.remove()


def test_a_hook_added_between_steps_is_called(pair):
    model, seen = pair[1], []
    cache, token = model.new_cache(), random_ids(1, 1)
    for _ in range(3):
        model.step(token, cache)
    for layer in (model.h[0].norm1, model.h[0].attn.k_proj, model.h[1].ffn.up):
        layer.register_forward_hook(lambda module, inputs, out: seen.append(out.shape[:2]))
    model.step(token, cache)
    assert seen == [(1, 1)] * 3


def test_a_layer_that_loses_its_cache_is_an_error(pair):
    model = pair[1]
    model.h[1].attn.register_forward_pre_hook(lambda _, inputs, keywords: (inputs, {}), with_kwargs=True)
    with pytest.raises(RuntimeError, match="does not pass its `cache` argument on"):
        model.generate(random_ids(), 2)


def test_lora_adapters_count_and_each_token_is_read_once(pair):
    targets = ["q_proj", "v_proj", "up", "kv_b_proj", "embed"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=0.5)
    plain, adapted, lengths = pair[0], peft.get_peft_model(pair[1], config), []
    ids = random_ids(batch=1, length=9)
    expected = adapted.eval()(ids)
    assert not torch.allclose(expected, plain(ids))
    torch.testing.assert_close(in_steps(adapted, ids, 1), expected)
    greedy = recomputed(adapted, ids, 4)
    adapted.h[1].attn.v_proj.register_forward_hook(lambda _, inputs, out: lengths.append(out.shape[1]))
    assert torch.equal(adapted.train().generate(ids, 4), greedy)
    assert lengths == [9, 1, 1, 1]


@pytest.mark.parametrize("precision", ["autocast", torch.bfloat16, torch.float16], ids=str)
def test_steps_in_half_precision(precision):
    plain, model = build_pair(LLAMA, "float32")
    ids = random_ids(batch=1, length=7)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        logits = in_steps(model if precision == "autocast" else model.to(precision), ids, 1)
    expected = plain(ids)
    assert logits.dtype.itemsize == 2 and (logits - expected).norm() < 0.1 * expected.norm()


def test_the_standalone_file_generates_without_netdsl(tmp_path):
    plain = build_pair(LLAMA)[0]
    (tmp_path / "lm.py").write_text(netdsl.loads(LLAMA, dtype="float64").to_python(generate=True))
    torch.save(plain.state_dict(), tmp_path / "lm.pt")
    code = (
        "import sys; sys.modules['netdsl'] = None; import lm, torch; model = lm.Model(); "
        "model.load_state_dict(torch.load('lm.pt')); "
        "print(model.generate(torch.tensor([[1, 2]]), 6).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == f"{recomputed(plain, torch.tensor([[1, 2]]), 6).tolist()}\n", result.stderr
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "E4,E7,E9,F,B,I", "lm.py"]
    assert subprocess.run(lint, cwd=tmp_path).returncode == 0
