"""`optimize=True` against the plain build, whose layers the operator tests compare with torch's own."""

import ast
import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import netdsl
from tests.optimizing.support import pair, saved_bytes

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_LLAMA = {"vocab": 64, "width": 32, "hidden": 88, "layers": 2, "heads": 4, "kv_heads": 4}
SEQUENCE = "input: [B, T, 16]\n"
BODIES = [
    "rms_norm()",
    "rms_norm(zero_centered=True)\nswiglu(24, bias=True)",
    "x + geglu(rms_norm(), 24) + reglu(24) + geglu(8, approximate='tanh')",
    "rms_norm(trainable=False)\nswiglu(24, trainable={'up.weight': False})",
    "x + feed_forward(layer_norm(), 24) + feed_forward(8, activation='relu', bias=False)",
    "layer_norm(trainable=False)\nfeed_forward(8, activation='gelu_tanh')\nfeed_forward(8, dropout=0.5)",
    "transformer_block(2)\ntransformer_block(2, post_norm=True)\nlayer_norm()\nswiglu(8)",
    "rms_norm()\nattention(2, causal=True, rope=True)",
    "attention(4, kv_heads=2, head_dim=6, rope=True, rope_interleaved=True, bias=False, scale=0.3)",
    "attention(2, rope=True, rope_scaling='yarn', rope_scale=4.0, trainable={'k_proj.*': False})",
    "attention(2, k_bias=False)\nattention(2, rope=True, rope_dim=4)\nattention(2, qk_norm='rms_norm')",
    "attention(2, rope=True, window_size=2)\nattention(2, rope=True, logit_softcap=2.0)",
    "attention(2, causal=True, score_bias=relative_bias(x, 2), trainable=False)",
    "attention(2, rope=True, dropout=0.5)",
    "transformer_block(2, norm='rms_norm', ffn_kind='swiglu', causal=True, window_size=3)",
    "transpose(1, 2)\ntranspose(conv1d(16, 1), 1, 2)\nrms_norm()\nmoe(3, 8, expert_kind='swiglu')",
    "reshape(T, 4, 4)\npermute(3, 1, 2)\nconv(6, 3, padding=1)\nbatch_norm()\nconv(4, 1, groups=2)",
]


def results(model, x, run=None):
    x = x.clone().requires_grad_(x.is_floating_point())
    model.zero_grad()
    torch.manual_seed(0)
    out = (run or model)(x)
    (out.float() * torch.linspace(-1, 1, out.numel()).view(out.shape)).sum().backward()
    return out, x.grad, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("body", BODIES)
def test_values_and_gradients_are_the_same(body, dtype):
    plain, lean = pair(netdsl.loads(SEQUENCE + body, dtype=dtype))
    tolerance = 1e-6 if dtype == "float64" else 2e-3
    for length in (5, 1, 12):
        x = torch.randn(3, length, 16, dtype=getattr(torch, dtype))
        torch.testing.assert_close(results(lean, x), results(plain, x), atol=tolerance, rtol=tolerance)
        assert lean(x).is_contiguous()


def second_derivatives(model, x):
    """Those of a gradient penalty. torch's fused attention has none."""
    x, weights = x.clone().requires_grad_(), [weight for weight in model.parameters() if weight.requires_grad]
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):
        grads = torch.autograd.grad(model(x).sin().sum(), [x, *weights], create_graph=True, allow_unused=True)
    penalty = sum(grad.square().sum() for grad in grads if grad is not None)
    return torch.autograd.grad(penalty, [x, *weights], materialize_grads=True)


@pytest.mark.parametrize("body", BODIES)
def test_second_derivatives_are_the_same(body):
    plain, lean = pair(netdsl.loads(SEQUENCE + body, dtype="float64"))
    x = torch.randn(2, 3, 16, dtype=torch.float64)
    torch.testing.assert_close(second_derivatives(lean, x), second_derivatives(plain, x))


def hessian(model, x):
    return torch.autograd.functional.hessian(lambda x: model(x).sin().sum(), x, vectorize=True)


def mapped_backward(model, x):
    out = model(x := x.clone().requires_grad_())
    return torch.vmap(lambda grad: torch.autograd.grad(out, x, grad))(torch.stack((x, x.cos())).detach())


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def weight_transform(model, x):
    weights = dict(model.named_parameters())
    return torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())(weights)


def borrowed_weights(model, x):
    weights = {name: 2 * weight for name, weight in model.named_parameters()}
    return torch.autograd.grad(torch.func.functional_call(model, weights, x).sum(), list(weights.values()))


def mapped(model, x):
    return results(model, x, lambda x: torch.vmap(model)(x[None]))


def offloaded(model, x):
    with torch.autograd.graph.save_on_cpu():
        return results(model, x)


@pytest.mark.parametrize(
    "use", [hessian, mapped_backward, forward_mode, weight_transform, borrowed_weights, mapped, offloaded]
)
def test_the_other_uses_of_autograd(use):
    body = "rms_norm()\nswiglu(8)\nrms_norm()\nattention(2, rope=True)\nlayer_norm()\nfeed_forward(8)"
    plain, lean = pair(netdsl.loads(SEQUENCE + body, dtype="float64"))
    x = torch.randn(1, 2, 16, dtype=torch.float64)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(use(lean, x), use(plain, x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("body", BODIES[:8])
def test_nan_and_infinity_reach_the_same_values(body, value):
    plain, lean = pair(netdsl.loads(SEQUENCE + body, dtype="float64"))
    x = torch.randn(2, 3, 16, dtype=torch.float64)
    x[0, 1, 2] = value
    torch.testing.assert_close(results(lean, x), results(plain, x), equal_nan=True)


@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
def test_low_precision_is_as_accurate_as_the_plain_build(mode):
    plain, lean = pair(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA))
    ids = torch.randint(64, (4, 9))
    exact = torch.cat([grad.flatten() for grad in results(plain, ids)[2]])
    errors = []
    for model in (plain, lean):
        run = model.bfloat16() if mode == "bfloat16" else torch.autocast("cpu")(model)
        out, _, grads = results(model, ids, run)
        assert out.dtype == torch.bfloat16
        errors.append((torch.cat([grad.flatten() for grad in grads]) - exact).norm())
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("mode", ["float32", "autocast", "bfloat16"])
def test_half_the_activations_are_saved(mode):
    models = pair(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA | {"layers": 4}))
    ids = torch.randint(64, (16, 64))
    with torch.autocast("cpu", enabled=mode == "autocast"):
        plain, lean = (
            saved_bytes(model.bfloat16() if mode == "bfloat16" else model, ids) for model in models
        )
    assert lean <= 0.5 * plain


def test_a_gpt_saves_less_too_and_its_results_can_be_stored():
    plain, lean = pair(
        netdsl.loads(SEQUENCE + "for _ in range(3):\n    transformer_block(2)\nlayer_norm(bias=False)")
    )
    x = torch.randn(4, 32, 16)
    assert saved_bytes(lean, x) <= 0.67 * saved_bytes(plain, x)
    assert not vars(lean(x))


def test_without_hooks_the_keys_and_values_are_freed_too():
    _, lean = pair(netdsl.loads(SEQUENCE + "attention(2, causal=True, rope=True)"))
    seen = []
    attend = lean.n0.kernel.forward
    lean.n0.kernel.forward = lambda *qkv: (
        seen.extend(StorageWeakRef(t.untyped_storage()) for t in qkv) or attend(*qkv)
    )
    out = lean(torch.randn(2, 3, 16))
    assert [storage.expired() for storage in seen] == [False, True, True]
    del out
    assert seen[0].expired()


def test_adapters_keep_most_of_the_saving():
    models = pair(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA | {"layers": 4}))
    targets, ids = ["q_proj", "k_proj", "v_proj", "o_proj", "gate", "up", "down"], torch.randint(64, (16, 64))
    plain, lean = (
        saved_bytes(get_peft_model(m, LoraConfig(r=2, target_modules=targets)), ids) for m in models
    )
    assert lean <= 0.55 * plain


@pytest.mark.parametrize(("body", "products"), [("attention(2, rope=True)", 2), ("attention(2)", 0)])
def test_only_the_keys_and_values_of_rotary_attention_are_multiplied_again(body, products):
    flops = []
    for model in pair(
        netdsl.loads(f"{SEQUENCE}rms_norm()\n{body}\nswiglu(8)\nlayer_norm()\nfeed_forward(8)")
    ):
        with FlopCounterMode(display=False) as counter:
            results(model, torch.randn(3, 5, 16))
        flops.append(counter.get_total_flops())
    assert flops[1] - flops[0] == products * 2 * 3 * 5 * 16 * 16


def test_nothing_is_held_after_the_backward_pass():
    _, lean = pair(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA))
    seen = []

    def note(tensor):
        seen.append(StorageWeakRef((tensor := tensor.clone()).untyped_storage()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: note(tensor.detach()), lambda tensor: tensor
    ):
        loss = lean(torch.randint(64, (2, 5))).sum()
    assert not any(storage.expired() for storage in seen)
    loss.backward()
    assert all(storage.expired() for storage in seen)


def test_the_file_has_the_plain_layers_and_no_private_name_of_torch():
    network = netdsl.load(EXAMPLES / "llama.net")
    plain, lean = (ast.parse(network.to_python(optimize=optimize)) for optimize in (False, True))

    def classes(file):
        return {
            ast.unparse(part) for part in file.body if isinstance(part, ast.ClassDef) and part.name != "Model"
        }

    def private_names(file):
        names = {node.attr for node in ast.walk(file) if isinstance(node, ast.Attribute)}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    assert classes(plain) < classes(lean)
    assert private_names(lean) == private_names(plain)


def test_a_second_backward_pass_works_and_a_changed_tensor_is_an_error():
    plain, lean = pair(netdsl.loads(SEQUENCE + "rms_norm()\nattention(2, rope=True)", dtype="float64"))
    x = torch.randn(4, 9, 16, dtype=torch.float64, requires_grad=True)
    loss, expected = lean(x).square().sum(), torch.autograd.grad(plain(x).square().sum(), x)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected)
    with torch.no_grad():
        lean.n1.k_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    lean.n1.kernel.register_forward_hook(lambda _, inputs, out: out.mul_(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        lean(x).sum().backward()


def test_a_norms_result_that_was_changed_is_not_rebuilt():
    plain, lean = pair(netdsl.loads(SEQUENCE + "rms_norm()\nswiglu(8)", dtype="float64"))
    for model in (plain, lean):
        model.n0.register_forward_hook(lambda module, inputs, out: out.add_(1))
    x = torch.randn(2, 3, 16, dtype=torch.float64)
    torch.testing.assert_close(results(lean, x), results(plain, x))


def test_a_spectral_norm_takes_one_step_for_each_call():
    models = pair(netdsl.loads("input: [B, 3, H, W]\nconv(4, 3)"))
    for model in models:
        torch.manual_seed(0)
        torch.nn.utils.parametrizations.spectral_norm(model.n0).parametrizations.weight[0]._v.normal_()
    x = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(*(results(model, x) for model in models))


def with_lora(model):
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(target_modules=["k_proj", "up"], init_lora_weights=False))


def with_hook(model):
    model.layers[1].attn.kernel.register_forward_pre_hook(
        lambda module, qkv: (qkv[0], qkv[1].cumsum(3), qkv[2])
    )
    model.layers[0].mlp.gate.register_forward_hook(lambda module, inputs, out: 2 * out)
    return model


@pytest.mark.parametrize(
    "change",
    [
        with_lora,
        with_hook,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        torch.fx.symbolic_trace,
        lambda m: torch.compile(m, backend="aot_eager", fullgraph=True),
    ],
)
def test_it_is_still_an_ordinary_module(change):
    plain, lean = map(change, pair(netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA, dtype="float64")))
    ids = torch.randint(64, (8, 9))
    torch.testing.assert_close(results(lean, ids), results(plain, ids))


def test_checkpointing_and_function_transforms():
    plain, lean = pair(
        netdsl.loads(SEQUENCE + "rms_norm()\nswiglu(8)\nattention(2, rope=True)", dtype="float64")
    )
    x = torch.randn(2, 3, 16, dtype=torch.float64)
    torch.testing.assert_close(
        results(lean, x, lambda x: checkpoint(lean, x, use_reentrant=False)), results(plain, x)
    )
    torch.testing.assert_close(
        *(torch.func.grad(lambda x, model=model: model(x).sum())(x) for model in (lean, plain))
    )


def test_it_goes_with_generation():
    network = netdsl.load(EXAMPLES / "llama.net", params=SMALL_LLAMA | {"layers": 4}, dtype="float64")
    plain, both = pair(network, generate=True)
    ids = torch.randint(64, (16, 64))
    assert torch.equal(both.generate(ids, 1)[:, -1], plain(ids)[:, -1].argmax(-1))
    assert saved_bytes(both, ids) <= 0.5 * saved_bytes(plain, ids)


@pytest.mark.parametrize("lora", [False, True])
def test_products_as_convolutions(lora, monkeypatch):
    network = netdsl.loads(
        "input: [B, T, 256]\nrms_norm()\nattention(4, rope=True)\nlayer_norm()\nlinear(300)"
    )
    models = pair(network)
    monkeypatch.setattr(sys.modules[type(models[1]).__module__], "PREFERS_CONVOLUTION", True)
    plain, lean = map(with_lora, models) if lora else models
    for weight in (*plain.parameters(), *lean.parameters()):
        weight.data *= 0.2
    x = torch.randn(256, 4, 128).permute(1, 2, 0)
    with FlopCounterMode(display=False) as counter:
        found = results(lean, x)
    torch.testing.assert_close(found, results(plain, x), atol=2e-3, rtol=1e-3)
    assert torch.ops.aten.convolution in counter.get_flop_counts()["Global"]
    assert found[0].is_contiguous()
