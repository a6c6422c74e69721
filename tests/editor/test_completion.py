import pytest

from tests.editor.editing import in_session

pytestmark = in_session
HEAD = "param width = 8\ninput x: [B, T, width]\ndef mix(h, size, gated=False):\n    inner = relu()\n"


@pytest.mark.parametrize(
    ("marked", "offered", "withheld"),
    [
        ("lin|", "linear swiglu mix width x B range for param", "inner size"),
        ("    |", "inner size h width linear", "param"),
        ("    y = linear(si|\nmix(4)", "size inner", "param"),
        ("|", "mix param", "inner"),
        ("linear(|", "out_features= bias= name= init= width", "heads="),
        ("linear(8, name='a', b|)", "bias=", "out_features= name="),
        ("relu(attention(\n    4,\n    |\n))", "causal= mask=", "heads= bias2="),
        ("mix(4, |", "gated= tie=", "size="),
        ("f = shared(mix)\nf(|", "size= gated=", "bias="),
        ("feed_forward(8, activation=|", '"gelu" "relu" width', "bias="),
        ('feed_forward(8, activation="ge|")', "gelu gelu_tanh", "linear"),
        ('linear(8, name="first")\nlinear(tie="|', "first", "linear"),
        ('weights hub: {\n    "a": |\n}', "split transpose None", "linear width"),
        ('weights: {"a": split("q", "k", |', "groups=", "size= name="),
        ('config: {\n    "a": |\n}', "width default choice rope", "linear split"),
        ("normal(|", "std= mean=", "name="),
        ("dtype: |", "bfloat16", "int64 linear"),
        ("input ids: in|", "int64", "linear"),
        ("x.|", "shape", "linear"),
        ("relu()  # lin|", "", "linear"),
        ("dropout(0.|", "", "linear shape"),
        ("def |", "", "linear"),
    ],
)
async def test_completions_suit_the_place(editor, marked, offered, withheld):
    labels = set(await editor.completions(HEAD + marked))
    assert (set(offered.split()) - labels, set(withheld.split()) & labels) == (set(), set())


async def test_a_calls_own_keywords_come_first(editor):
    assert next(iter(await editor.completions("linear(8, |"))) == "in_features="


async def test_an_operator_resolves_to_its_reference(editor):
    item = (await editor.completions("swi|"))["swiglu"]
    page = (await editor.client.completion_item_resolve_async(item)).documentation.value
    assert item.detail.startswith("swiglu(")
    assert "## Arguments" in page


async def test_imports_complete_files_and_their_names(editor):
    (editor.folder / "blocks.net").write_text(HEAD)
    (editor.folder / "notes.txt").write_text("")
    (item,) = (await editor.completions('from "bl|"')).values()
    assert editor.applied([item.text_edit]) == 'from "blocks.net"'
    assert list(await editor.completions('from "blocks.net" import |')) == ["width", "mix"]
    assert "gated=" in await editor.completions('from "blocks.net" import mix as m\nm(|')


@pytest.mark.parametrize(
    ("marked", "start", "active"),
    [
        ("conv(|", "conv(out_channels?, kernel_size", "out_channels?"),
        ("conv(width, |)", "conv(out_channels?", "kernel_size"),
        ("conv(x, |)", "conv(x, out_channels?", "out_channels?"),
        ("conv(x.shape[1], |", "conv(out_channels?", "kernel_size"),
        ("conv(relu(), max(1, 2), |", "conv(x, ", "kernel_size"),
        ("    conv(inner, |", "conv(x, ", "out_channels?"),
        ("    conv(size, |", "conv(out_channels?", "kernel_size"),
        ("conv(8, 3,\n    padding=(1, |", "conv(", "padding"),
        ("conv(8, name='a,(b|", "conv(", "name"),
        ("conv(round_to(8, |", "round_to(value, multiple)", "multiple"),
        ("concat(x, x, x, |", "concat(*", "*"),
        ("mix(x, 4, |", "mix(h, size, gated=False)", "gated=False"),
        ("mix(4, |", "mix(size, gated=False)", "gated=False"),
    ],
)
async def test_signature_help_follows_the_argument(editor, marked, start, active):
    help = await editor.signature(HEAD + marked)
    (signature,) = help.signatures
    assert signature.label.startswith(start)
    assert signature.label[slice(*signature.parameters[help.active_parameter].label)].startswith(active)


@pytest.mark.parametrize("marked", ["conv(8, 3)|", "unknown(|", "def conv(|", "conv(8,\nrelu()|"])
async def test_there_is_no_signature_outside_a_known_call(editor, marked):
    assert await editor.signature(marked) is None
