"""What the installed runtime adds to the generated code, and what it must leave alone."""

import copy
import pickle
import threading

import pytest
import torch
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import netdsl
from tests.generation.support import build_pair, language_model, random_ids, recomputed, standalone

LLAMA = language_model(
    "for _ in range(2):\n"
    "    transformer_block(3, causal=True, rope=True, ffn_kind='swiglu', norm='rms_norm', name='h')"
)
NOISY = language_model(
    "def noisy(x):\n    attention(3, causal=True, dropout=0.5)\n    dropout(0.5)\nnoisy(name='noisy')\n"
    "batch_norm(axis=-1, name='norm')\nrms_norm(name='steady')"
)


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), keywords=None):
        self.count += 1
        return function(*args, **(keywords or {}))


def operations_for_a_token(model):
    cache, token = model.new_cache(9), random_ids(1, 1)
    for _ in range(2):
        model.step(token, cache)
    with Counting() as counting:
        model.step(token, cache)
    return counting.count


def test_every_model_that_netdsl_makes_takes_the_shortcuts(tmp_path):
    plain, model = build_pair(LLAMA)
    netdsl.save(model, tmp_path / "m.safetensors")
    others = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        netdsl.restore(tmp_path / "m.safetensors"),
        netdsl.freeze(model),
        netdsl.loads(LLAMA, dtype="float64").build(generate=True, optimize=True),
    ]
    count = operations_for_a_token(model)
    assert [operations_for_a_token(other) for other in others] == [count] * 5
    assert count < 0.85 * operations_for_a_token(standalone(LLAMA, plain))


def test_a_block_with_the_name_of_a_layer_takes_no_shortcut():
    plain, model = build_pair(language_model("def gated_feed_forward(x):\n    gru(5)\ngated_feed_forward()"))
    assert torch.equal(model.generate(random_ids(), 4), recomputed(plain, random_ids(), 4))


@pytest.mark.parametrize("case", ["built", "hooked", "standalone"])
def test_training_may_resume_while_a_call_decodes(case):
    plain, model = build_pair(NOISY)
    if case == "standalone":
        model = standalone(NOISY, plain).eval()
    for layer in (model.noisy, model.noisy.n1, model.norm) if case == "hooked" else ():
        layer.register_forward_hook(lambda *_: None)

    def resume(*_):
        model.train()

    model.embed.register_forward_hook(resume)
    assert torch.equal(model.generate(random_ids(), 4), recomputed(plain, random_ids(), 4))
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("alone", [False, True], ids=["built", "standalone"])
def test_another_thread_goes_on_training(alone):
    plain, model = build_pair(NOISY)
    model, seen = standalone(NOISY, plain) if alone else model.train(), []

    def look():
        seen.append(all(module.training for module in model.modules()))

    def meanwhile(*_):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()

    model.embed.register_forward_hook(meanwhile)
    assert torch.equal(model.generate(random_ids(), 4), recomputed(plain, random_ids(), 4))
    assert seen == [True] * 4 and model.norm.num_batches_tracked == 0


def test_a_hook_gets_its_own_module_or_one_in_eval_mode():
    model, seen = build_pair(NOISY)[1].train(), {}
    for name in ("steady", "noisy"):
        model.get_submodule(name).register_forward_hook(
            lambda module, *_, name=name: seen.update({name: module})
        )
    model.generate(random_ids(), 1)
    assert seen["steady"] is model.steady and not seen["noisy"].training
    model.eval().generate(random_ids(), 1)
    assert seen["noisy"] is model.noisy


def test_a_standalone_file_in_eval_mode_gives_a_hook_its_own_module():
    model, seen = standalone(NOISY, build_pair(NOISY)[0]).eval(), []
    model.noisy.register_forward_hook(lambda module, *_: seen.append(module))
    model.generate(random_ids(), 2)
    assert seen == [model.noisy] * 2


def test_a_hook_may_set_a_weight_or_remove_itself():
    pair, calls = build_pair(NOISY), []
    for each in pair:
        prune.l1_unstructured(each.norm, "weight", 0.5)
        each.norm.weight_orig.detach().neg_()  # Only the hook brings this into `weight`.
    handle = pair[1].noisy.register_forward_hook(lambda *_: calls.append(handle.remove()))
    assert torch.equal(pair[1].generate(random_ids(), 4), recomputed(pair[0], random_ids(), 4))
    assert len(calls) == 1


def test_a_patched_layer_never_decodes_in_training_mode():
    plain, model = build_pair(NOISY)
    forward = model.noisy.forward
    model.noisy.forward = lambda *inputs, **keywords: forward(*inputs, **keywords)
    assert torch.equal(model.generate(random_ids(), 4), recomputed(plain, random_ids(), 4))
    with pytest.raises(ValueError, match="`noisy` has a patched forward"):
        model.train().generate(random_ids(), 4)


def test_the_mode_may_change_between_steps():
    plain, model = build_pair(NOISY)
    ids, cache = random_ids(), model.new_cache()
    first = model.step(ids[:, :2], cache)
    torch.testing.assert_close(torch.cat((first, model.train().step(ids[:, 2:], cache)), 1), plain(ids))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.embed.weight.detach().mul_(2),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: setattr(model.h[0].attn, "o_proj", torch.nn.Identity()),
    ],
)
def test_a_cache_refuses_other_weights_than_those_that_filled_it(change):
    model = build_pair(LLAMA)[1]
    model.step(random_ids(), cache := model.new_cache())
    change(model)
    with pytest.raises(ValueError, match="have changed since they filled the cache"):
        model.step(random_ids(), cache)


def test_a_cache_refuses_another_context_and_stays_usable():
    plain, model = build_pair("input x: [B, T, 6]\ninput cache: [B, S, 4]\ncross_attention(x, cache, 2)")
    x, context, cache = torch.randn(1, 2, 6).double(), torch.randn(1, 3, 4).double(), model.new_cache()
    original = context.clone()
    model.step(x[:, :1], context, cache)
    with pytest.raises(ValueError, match="`cache` is not the one that filled the cache"):
        model.step(x[:, 1:], context.add_(1), cache)
    torch.testing.assert_close(model.step(x[:, 1:], original, cache), plain(x, original)[:, 1:])


def test_a_windows_cache_holds_what_the_profile_says():
    source = language_model("attention(3, causal=True, window_size=8, rope=True)")
    plain, model = build_pair(source)
    ids, expected = (
        random_ids(2, 130),
        netdsl.profile(netdsl.loads(source, dtype="float64"), dims={"B": 2, "T": 130}),
    )
    for each in (model, standalone(source, plain)):
        cache, logits = each.new_cache(130), []
        for part in ids.split([100, 1, 1, 1, 5, *[1] * 22], dim=1):
            logits.append(each.step(part, cache=cache))
            tensors = [past.buffer if each is model else past for past in cache.states[0]["past"]]
            held = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
            assert held == expected.total.kv_cache_bytes
        torch.testing.assert_close(torch.cat(logits, dim=1), plain(ids))
