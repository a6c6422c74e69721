"""The engines skip the positions that no output reads, with the results of the plain build."""

import pytest
import torch

import netdsl
from netdsl.runtime.engines import runner, sessions

INPUTS = "input ids: int64[B, T]\ninput keep: bool[B, T]\nembedding(ids, 50, 16)\npos_embed(20)\n"
STACK = "for _ in range(2):\n    transformer_block(2, hidden=24, {})\n"
PROGRAMS = {
    "first token": INPUTS + STACK.format("mask=keep, post_norm=True") + "h = identity()\nlinear(h[:, 0], 3)",
    "pooled": INPUTS + STACK.format("mask=keep & (ids != 0)") + "rms_norm()\npool_tokens(mask=keep)",
    "last token": INPUTS + STACK.format("mask=keep, causal=True, rope=True") + "h = rms_norm()\nh[:, -1]",
}


def masks():
    lengths = torch.arange(12) < torch.tensor([[12], [3], [0], [5]])
    return [lengths, lengths.flip(1), torch.rand(4, 12) < 0.4, lengths | True, lengths & False]


def frozen_pair(source, monkeypatch, **options):
    monkeypatch.setattr(runner, "MANY_WEIGHTS", 0)
    torch.manual_seed(0)
    model = netdsl.loads(source).build().eval().requires_grad_(False)
    return model, netdsl.freeze(model, **options)


@pytest.mark.parametrize(
    ("name", "engine"), [("first token", "openvino"), ("pooled", "onnxruntime"), ("last token", "openvino")]
)
def test_any_mask_gives_the_same_results(name, engine, monkeypatch):
    model, frozen = frozen_pair(PROGRAMS[name], monkeypatch, engine=engine)
    assert str(frozen).endswith("skipping the positions that no output reads")
    for keep in masks():
        for part in (slice(None), slice(1)):
            inputs = [torch.randint(50, keep.shape)[part, part], keep[part, part]]
            torch.testing.assert_close(frozen._runners[()](inputs), model(*inputs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "read", "count"),
    [
        ("mask=keep", "h[:, 0]", 1),
        ("mask=keep, post_norm=True", "h[:, :2]", 2),
        ("mask=keep, causal=True, rope=True, kv_heads=1", "h[:, -3:]", 3),
    ],
)
def test_the_last_attention_has_only_the_queries_that_are_read(options, read, count, monkeypatch):
    source = INPUTS + STACK.format(options) + f"h = identity()\n{read}"
    model, frozen = frozen_pair(source, monkeypatch, engine="openvino")
    for keep in masks():
        inputs = [torch.randint(50, keep.shape), keep]
        torch.testing.assert_close(frozen._runners[()](inputs), model(*inputs), atol=1e-5, rtol=1e-4)
    graph = frozen._runners[()].session.model
    graph.reshape({0: [4, 12], 1: [4, 12]})
    softmaxes = [op for op in graph.get_ordered_ops() if op.get_type_name() == "Softmax"]
    assert [op.output(0).shape[-2] for op in softmaxes] == [12, count]


def test_a_classifier_without_a_mask_skips_too(monkeypatch):
    source = "input: [B, T, 16]\n" + STACK.format("post_norm=True") + "h = identity()\nlinear(h[:, 0], 3)"
    model, frozen = frozen_pair(source, monkeypatch)
    x = torch.randn(3, 5, 16)
    torch.testing.assert_close(frozen._runners[()]([x]), model(x), atol=1e-5, rtol=1e-4)
    assert str(frozen).endswith("skipping the positions that no output reads")


def test_a_slice_may_be_the_whole_output(monkeypatch):
    source = "input: [B, 4, 16]\ntransformer_block(2)\nh = layer_norm()\nh[:, :4]"
    (model, frozen), x = frozen_pair(source, monkeypatch), torch.randn(3, 4, 16)
    torch.testing.assert_close(frozen._runners[()]([x]), model(x), atol=1e-5, rtol=1e-4)


def test_the_engine_multiplies_only_the_live_rows(monkeypatch):
    compiled, original = [], sessions.Requests.__init__
    monkeypatch.setattr(
        sessions.Requests, "__init__", lambda *args: compiled.append(args[0]) or original(*args)
    )
    ids, keep = torch.randint(50, (4, 12)), masks()[0]
    model, frozen = frozen_pair(PROGRAMS["first token"], monkeypatch, quantize="int8", examples=(ids, keep))
    assert (frozen(ids, keep) - model(ids, keep)).norm() < 0.03 * model(ids, keep).norm()
    nodes = compiled[-1].compiled.get_runtime_model().get_ordered_ops()
    products = [node for node in nodes if node.get_rt_info()["layerType"] == "FullyConnected"]
    # 20 tokens and the first of the empty row, in the first layer and in the keys and values of the second.
    assert sorted(node.output(0).shape[0] for node in products)[-12:] == [4] * 4 + [21] * 8


def test_padding_that_is_an_output_is_computed(monkeypatch):
    model, frozen = frozen_pair(INPUTS + "transformer_block(2, mask=keep)", monkeypatch, engine="onnxruntime")
    ids, keep = torch.randint(50, (4, 12)), masks()[0]
    torch.testing.assert_close(frozen._runners[()]([ids, keep]), model(ids, keep), atol=1e-5, rtol=1e-4)
