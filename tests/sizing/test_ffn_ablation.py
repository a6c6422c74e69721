import importlib
import json
import math
import sys

import pytest
import torch

import netdsl
from tests.sizing.cases import DECODER

pytest.importorskip("matplotlib")


@pytest.fixture
def ablate(monkeypatch):
    monkeypatch.syspath_prepend(DECODER.parent)
    yield importlib.import_module("ablate")
    for name in ("ablate", "corpus", "report"):
        del sys.modules[name]


@pytest.mark.parametrize("params", [{}, {"width": 32}, {"width": 256}, {"hidden": 100, "ffn_dropout": 0.1}])
def test_the_variants_are_within_one_percent_in_size(params):
    networks = [
        netdsl.load(DECODER, params=params | {"ffn": f}) for f in ("gelu", "swiglu", "geglu", "reglu")
    ]
    counts = [sum(weight.numel() for weight in net.build(device="meta").parameters()) for net in networks]
    assert max(counts) <= 1.01 * min(counts)


def test_a_uniform_model_takes_eight_bits_a_byte(ablate):
    model = torch.nn.Embedding.from_pretrained(torch.zeros(256, 256))
    assert ablate.bits_per_byte(model, torch.arange(200, dtype=torch.uint8), 16) == pytest.approx(8)


def test_held_out_text_is_not_trained_on(ablate):
    text = ablate.corpus.split("text", b"".join(bytes([piece]) * 2048 for piece in range(25)))
    assert set(text.held_out.tolist()) == {9, 19}
    assert set(text.training.tolist()) == set(range(25)) - {9, 19}


def test_the_default_texts_are_code_and_prose(ablate):
    texts = ablate.corpus.standard_library()
    assert b"\ndef " in texts["code"]
    assert texts["prose"].count(b" the ") > 1000


@pytest.mark.parametrize(
    ("values", "verdict"),
    [([2.0, 2.1], "yes, better"), ([3.5, 3.6], "yes, worse"), ([2.9, 3.0], "no"), ([1.5, 3.0], "no")],
)
def test_a_difference_must_exceed_both_spreads(ablate, values, verdict):
    assert ablate.report.verdict(values, baseline=[3.0, 3.2]) == verdict


def test_a_tiny_run_learns_and_writes_its_table_and_plot(ablate, write, tmp_path, monkeypatch):
    texts = [str(write("ab" * 11_000, "pairs.txt")), f"digits={write('0123' * 6000, 'd.txt')}"]
    flags = "--width 8 --layers 1 --context 8 --batch 4 --steps 12 --seeds 2 --rate 0.05 --hidden 12,24"
    monkeypatch.setattr(sys, "argv", ["ablate.py", *texts, *flags.split(), "--out", str(tmp_path / "out")])
    ablate.main()
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert len(results) == 8
    assert all(
        bits < math.log2(256) - 1 for r in results for kind in ("pairs", "digits") for bits in r["bits"][kind]
    )
    assert (tmp_path / "out/results.md").read_text().count("| SwiGLU |") == 4
    assert (tmp_path / "out/results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "problem"), [("absent.txt", "No such file"), ("short.txt", "needs 20,480")])
def test_unusable_text_is_refused_before_training(ablate, write, monkeypatch, capsys, name, problem):
    monkeypatch.setattr(sys, "argv", ["ablate.py", str(write("tiny", "short.txt").with_name(name))])
    with pytest.raises(SystemExit):
        ablate.main()
    assert problem in capsys.readouterr().err
