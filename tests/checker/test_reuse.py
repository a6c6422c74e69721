"""Imported networks, and the params of imported files."""

from pathlib import Path

import pytest
import torch

import netdsl
from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = """
param width = 6
param classes = 2 * width
input: [B, 4]
output: [B, classes]
hidden = relu(linear(width, name="body"))
for _ in range(2):
    linear(width, name="h")
linear(name="fc")
weights theirs: {"l1": "body"}
"""
LIBRARY = "param width = 6\nparam depth = 2\ndef stem(x, depth=1):\n    linear(depth * width)\n"


@pytest.fixture
def load(tmp_path):
    def load(source, **options):
        for name, text in {"small": SMALL, "library": LIBRARY, "main": source}.items():
            (tmp_path / f"{name}.net").write_text(text)
        return netdsl.load(tmp_path / "main.net", **options)

    return load


def test_a_pretrained_backbone_takes_a_new_head(load, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    theirs.save_pretrained(tmp_path / "bert")
    source = f"""
        import {str(EXAMPLES / "bert.net")!r} as bert
        input ids: int64[B, T]
        input keep: bool[B, T]
        pooled = bert(ids, ids * 0, keep, vocab=20, width=8, layers=2, heads=HEADS, name="backbone")["pooled"]
        linear(pooled, 3, name="head")
    """
    network = load(source.replace("HEADS", "2"))
    model = network.build(weights=tmp_path / "bert", skip=["head"]).eval()
    ids, keep = torch.randint(20, (2, 5)), torch.arange(5) < torch.tensor([[5], [3]])
    torch.testing.assert_close(model(ids, keep), model.head(theirs(ids, keep).pooler_output))
    netdsl.save(model, tmp_path / "tuned.safetensors")
    torch.testing.assert_close(netdsl.restore(tmp_path / "tuned.safetensors")(ids, keep), model(ids, keep))
    alone = netdsl.loads(network.source).build(weights=tmp_path / "bert", skip=["head"])
    assert torch.equal(alone.backbone.words.weight, theirs.embeddings.word_embeddings.weight)
    with pytest.raises(netdsl.CheckError, match=r"head\.weight"):
        network.build(weights=tmp_path / "bert")
    with pytest.raises(netdsl.CheckError, match="num_attention_heads"):
        load(source.replace("HEADS", "4")).build(weights=tmp_path / "bert", skip=["head"])


def test_it_computes_what_its_file_does(load, tmp_path):
    network = load('import "small.net" as small\ninput: [N, 4]\nsmall(width=3, name="a", trainable=False)')
    theirs, x = netdsl.load(tmp_path / "small.net", params={"width": 3}).build(), torch.randn(2, 4)
    assert network.outputs["out"].shape == ("N", 6)
    renamed = {key.replace("body", "l1"): value for key, value in theirs.state_dict().items()}
    for weights, mapping in ((theirs.state_dict(), "a_own"), (renamed, "a_theirs")):
        model = network.build(weights=weights, mapping=mapping)
        torch.testing.assert_close(model(x), theirs(x))
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("until", "layers"), [("hidden", ["body"]), ("h", ["body", "h.0", "h.1"])])
def test_until_leaves_out_the_rest(load, until, layers):
    network = load(f'import "small.net" as small\nparam classes = 5\ninput: [B, 4]\nsmall(until="{until}")')
    assert set(network.graph.weights()) == {
        f"n0.{name}.{key}" for name in layers for key in ("weight", "bias")
    }
    assert (network.outputs["out"].shape, network.diagnostics) == (("B", 6), ())


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("small(wdith=3)", "E_ARGUMENT"),
        ("small(width='a')", "E_ARGUMENT"),
        ("small(width=B)", "E_CONSTRAINT"),
        ("small(until='nothing')", "E_NAME"),
        ("small(until=1)", "E_ARGUMENT"),
        ("small(linear(5))", "E_CONSTRAINT"),
        ("small(x=None)\nrelu(x)", "E_ARGUMENT"),
        ("small()\nrelu(x)", "E_UNUSED"),
        ('import "library.net" as other\nother()', "E_IMPORT"),
        ('import "main.net" as other\nother()', "E_IMPORT"),
        ('import "small.net"\nrelu()', "E_SYNTAX"),
        ('from "library.net"(size=3) import stem\nstem()', "E_IMPORT"),
        ('from "library.net"(3) import stem\nstem()', "E_SYNTAX"),
        ('from "library.net"(width=x) import stem\nstem()', "E_ARGUMENT"),
    ],
)
def test_mistakes(load, lines, code):
    with pytest.raises(netdsl.CheckError) as caught:
        load(f'import "small.net" as small\ninput: [B, 4]\n{lines}')
    assert [found.code for found in caught.value.diagnostics] == [code]


def test_the_params_of_a_library_can_be_set(load):
    source = 'from "library.net"(width=width) import stem\nfrom "library.net"(width=2) import stem as thin\n'
    network = load(source + "param width = 9\ninput: [B, 4]\nconcat(stem(), thin())", params={"width": 5})
    assert (network.outputs["out"].shape, network.diagnostics) == (("B", 7), ())


@pytest.mark.parametrize("use", ['from "library.net" import stem', 'import "small.net" as stem'])
def test_a_param_that_is_not_passed_on_warns(load, use):
    source = f"{use}\nparam width = 6\nparam depth = 7\ninput: [B, 4]\nstem()"
    quiet = load(source)
    with pytest.warns(UserWarning, match="W_PARAM.*`width` is 9 here, but stays 6"):
        assert (load(source, params={"width": 9}).outputs, quiet.diagnostics) == (quiet.outputs, ())


def test_fmt():
    text = "import'a.net'as a\nfrom 'b.net' ( n = 1 ) import c\nextern f( x:[B] )->[B] ,bool[B]\n"
    wanted = 'import "a.net" as a\nfrom "b.net"(n=1) import c\nextern f(x: [B]) -> [B], bool[B]\n'
    assert formatted(Source(text)) == wanted


def test_optional_inputs_may_be_left_out_or_passed_on(load, tmp_path):
    inputs = "input x: [B, T, 4]\ninput keep: bool[B, T] = None\n"
    (tmp_path / "masked.net").write_text(
        inputs + "input y: [B, T, 4] = None\noutput h\noutput loss: []\n"
        "if y is None:\n    h = attention(2, mask=keep)\n"
        "else:\n    loss = mse_loss(attention(2, mask=keep), y)"
    )
    theirs = netdsl.load(tmp_path / "masked.net").build()
    x, keep = torch.randn(2, 3, 4), torch.tensor([[True, False, True]] * 2)
    model = load(f'import "masked.net" as masked\n{inputs}masked(x, keep, name="a")').build()
    model.a.load_state_dict(theirs.state_dict(), strict=False)
    torch.testing.assert_close((model(x), model(x, keep)), (theirs(x), theirs(x, keep)))
    assert load('import "masked.net" as masked\ninput: [B, 2, 4]\nmasked(y=x)').outputs["out"].shape == ()


@pytest.mark.parametrize(
    ("outputs", "first", "last"),
    [
        ("output out\noutput aux\noutput loss", "loss = None", "aux = relu(x)\nout = tanh(x)"),
        ("output: [B, 4]\noutput aux\noutput loss", "", "aux = relu(x)\ntanh(x)"),
    ],
)
def test_an_imported_network_has_the_outputs_that_it_has_alone(tmp_path, monkeypatch, outputs, first, last):
    monkeypatch.chdir(tmp_path)
    inputs, loss = "input x: [B, 4]\ninput y: [B, 4] = None", "if y is not None:\n    loss = mse_loss(x, y)"
    (tmp_path / "inner.net").write_text(f"{inputs}\n{outputs}\n{first}\n{loss}\n{last}\n")
    assert list(netdsl.load("inner.net").variant().outputs) == ["out", "aux"]
    outer = 'import "inner.net" as inner\ninput x: [B, 4]\nresults = inner()\nresults["out"] + results["aux"]'
    x = torch.randn(2, 4)
    torch.testing.assert_close(netdsl.loads(outer).build()(x), x.tanh() + x.relu())
