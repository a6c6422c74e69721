"""Decoding by CUDA graph: on a GPU if there is one, and on the CPU with a stand-in that is as strict."""

import threading
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import netdsl
from netdsl.runtime.decoding import replaying
from tests.generation.support import build_pair, language_model, random_ids, recomputed, with_mask
from tests.generation.test_cached_logits import BODIES

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
# Words of the bodies that decode without a graph.
EAGER = ["alibi", "score_bias", "latent_", "conv1d(", "lstm", "gru", "rnn", "mamba2", "delta", "moe(", "-2,"]
ATTENTION = "attention(3, causal=True, rope=True)"


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats kernels on the same memory with the same numbers, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), keywords=None):
        reads_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        assert "lift_fresh" not in str(function), "a capture cannot copy from the host"
        if any(word in str(function) for word in ("item", "is_nonzero")) or reads_data:
            assert function is torch.ops.aten.index.Tensor and args[1][0].dtype is torch.int64, function
        result = function(*args, **(keywords or {}))
        self.calls.append((function, args, keywords or {}, result))
        return result

    def replay(self):
        for function, args, keywords, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, function(*args, **keywords))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def watched(model, device, monkeypatch, most=11):
    """Moves the model, and gives the list that each replay adds its logits to."""
    replays = []

    def on_the_cpu(run, device):
        expected = run()
        with Recording() as recording:
            result = run()
        return expected, recording.replay, result.fill_(torch.nan)

    def captured(*args, capture=on_the_cpu if device == "cpu" else replaying.captured):
        expected, replay, result = capture(*args)
        return expected, lambda: (replay(), replays.append(result.cpu().clone())), result

    monkeypatch.setattr(replaying, "has_graphs", lambda _: True)
    monkeypatch.setattr(replaying, "captured", captured)
    monkeypatch.setattr(replaying, "MOST_REPLAYS", most)
    monkeypatch.setattr(replaying, "FEWEST_REPLAYS", 2)
    model.to(device)
    return replays


@pytest.mark.filterwarnings("error:decoding goes on")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("body", BODIES)
def test_replays_give_the_logits_of_the_full_pass(body, device, monkeypatch):
    plain, model = build_pair(language_model(body))
    replays, ids = watched(model, device, monkeypatch), random_ids(length=4)
    out = model.generate(ids.to(device), 16).cpu()
    assert torch.equal(out, recomputed(plain, ids, 16))
    assert len(replays) == (0 if any(word in body for word in EAGER) else 15)
    if replays:
        torch.testing.assert_close(torch.cat(replays, 1), plain(out[:, :-1])[:, 4:])


@pytest.mark.parametrize("device", DEVICES)
def test_ordinary_steps_go_on_from_a_fixed_cache(device, monkeypatch):
    plain, model = build_pair(language_model(f"{ATTENTION}\nattention(3, causal=True, window_size=3)"))
    replays, ids = watched(model, device, monkeypatch, most=5), random_ids()
    assert torch.equal(model.generate(ids.to(device), 13).cpu(), recomputed(plain, ids, 13))
    assert len(replays) == 10


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("body", ["pos_embed(12)", "x = identity()\nx + parameter(12, 12)[:, :T]"])
def test_no_replay_reads_past_a_table_of_positions(body, device, monkeypatch):
    plain, model = build_pair(language_model(body))
    replays, ids = watched(model, device, monkeypatch), random_ids()
    unused = min(set(range(29)) - set(recomputed(plain, ids, 8).flatten().tolist()))
    with pytest.raises(ValueError, match="12 positions"):
        model.generate(ids.to(device), 30, eos=unused)
    assert len(replays) == 7


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["plain", "frozen", "int8"])
def test_an_encoder_runs_once_and_frozen_models_replay(form, device, monkeypatch):
    sizes = {"vocab": 40, "mels": 4, "width": 12, "layers": 2, "heads": 2}
    torch.manual_seed(0)
    model = netdsl.load(EXAMPLES / "whisper.net", params=sizes, dtype="float64").build(generate=True).eval()
    model = model if form == "plain" else netdsl.freeze(model, quantize="int8" if form == "int8" else None)
    ids, audio = torch.tensor([[1, 2], [3, 4]]), torch.randn(2, 4, 10, dtype=torch.float64)
    expected = recomputed(lambda ids: model(audio, ids), ids, 9)
    logits = model(audio, expected[:, :-1])[:, 2:]
    replays = watched(model, device, monkeypatch)
    assert torch.equal(model.generate(ids.to(device), 9, audio=audio.to(device)).cpu(), expected)
    torch.testing.assert_close(torch.cat(replays, 1), logits)


@pytest.mark.parametrize("device", DEVICES)
def test_hooks_other_layers_and_the_option_prevent_it(device, monkeypatch):
    class Own(torch.nn.Linear):
        pass

    _, model = build_pair(language_model(ATTENTION, "linear(29, name='head')"))
    replays, ids, calls = watched(model, device, monkeypatch), random_ids().to(device), []
    model.generate(ids, 9, cuda_graph=False)
    with model.head.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(ids, 9)
    model.head = Own(12, 29, device=device, dtype=torch.float64)
    model.generate(ids, 9)
    assert not replays and len(calls) == 9


@pytest.mark.parametrize("fault", ["error", "other logits"])
def test_a_failed_capture_costs_no_token(fault, monkeypatch):
    plain, model = build_pair(language_model(f"{ATTENTION}\n{ATTENTION}"))
    watched(model, "cpu", monkeypatch)

    def refuse(*args):
        raise RuntimeError("operation not permitted when stream is capturing")

    def captured(run, device):
        expected = run()
        if fault == "error":
            with monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "index_copy_", refuse)
                run()
        return expected, lambda: None, expected + 100

    monkeypatch.setattr(replaying, "captured", captured)
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        assert torch.equal(model.generate(random_ids(), 12), recomputed(plain, random_ids(), 12))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:decoding goes on")
@pytest.mark.parametrize("device", DEVICES)
def test_a_padded_batch_replays(device, monkeypatch):
    body = f"pos_embed(30)\n{ATTENTION}\nattention(3, causal=True, window_size=6, kv_heads=1, mask=keep)"
    plain, model = build_pair(with_mask(language_model(body)))
    replays, prompts = watched(model, device, monkeypatch, most=7), [random_ids(1, n)[0] for n in (4, 1)]
    rows = model.generate([prompt.to(device) for prompt in prompts], 15)
    assert len(replays) == 14
    for row, logits in zip(rows, torch.cat(replays, 1), strict=True):
        ids = row[None, :-1].cpu()
        torch.testing.assert_close(logits, plain(ids, ids >= 0)[0, -14:])


def test_a_capture_neither_waits_for_the_device_nor_empties_the_allocator(monkeypatch):
    cuda = MagicMock()
    graphs = cuda.CUDAGraph.side_effect = [MagicMock(), MagicMock()]
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(replaying, "side_stream", MagicMock())
    monkeypatch.setattr(replaying, "_latest", threading.local())
    for graph in graphs:
        assert replaying.captured(lambda: 1, "cuda") == (1, graph.replay, 1)
        graph.capture_end.assert_called_once()
    assert not (cuda.graph.called or cuda.synchronize.called or cuda.empty_cache.called)
    assert [graph.capture_begin.call_args.args for graph in graphs] == [(None,), (graphs[0].pool(),)]
