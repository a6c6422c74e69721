"""Optional inputs: what is checked, and what the one module does with them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import netdsl
from netdsl.evaluator import variants
from tests.support import build, codes, diagnostics

HEAD = "input x: [B, T, 4]\ninput keep: bool[B, T] = None\ninput y: [B, T, 4] = None\n"
MODEL = f"""{HEAD}output scores: [B, T, 4]
output error
output aux
def layer(x, keep):
    return x + attention(x, 2, causal=True, mask=keep)
h = x
for _ in range(2):
    h = layer(h, keep, name="layers")
h = linear(h)
if y is None:
    scores = h
else:
    error = h[:, 1:] - y[:, :-1]
    aux = linear(h, 3)
"""
X, Y, KEEP = (
    torch.randn(2, 3, 4).double(),
    torch.randn(2, 3, 4).double(),
    torch.tensor([[1, 1, 0], [1, 0, 1]]) > 0,
)


def test_one_module_serves_every_variant():
    model = build(MODEL)
    for keep in (None, KEEP):
        h = X
        for layer in model.layers:
            h = h + (layer.n0(h) if keep is None else layer.n0(h, mask=keep))
        h = F.linear(h, model.n1.weight, model.n1.bias)
        torch.testing.assert_close(model(X, keep), h)
        torch.testing.assert_close(model(X, keep, y=Y), {"error": h[:, 1:] - Y[:, :-1], "aux": model.n5(h)})
    assert netdsl.loads(MODEL).parameter_count == sum(weight.numel() for weight in model.parameters())


def test_the_forward_branches_once_and_each_block_has_one_class():
    text = netdsl.loads(MODEL).to_python()
    assert "        if y is None:\n            return h\n" in text
    assert text.count("class Layer") == text.count("for layer in self.layers") == 1


@pytest.mark.parametrize(
    ("source", "passes"), [(MODEL, 2), (HEAD + "attention(2, mask=keep) if y is None else attention(2)", 2)]
)
def test_handing_an_input_on_makes_no_variant(source, passes, monkeypatch):
    calls, run_pass = [], variants.run_pass
    monkeypatch.setattr(variants, "run_pass", lambda *args: calls.append(args) or run_pass(*args))
    netdsl.loads(source)
    assert len(calls) == passes


def test_the_number_of_variants_is_limited():
    inputs = "input x: [B, T, 4]\n" + "".join(f"input m{at}: bool[B, T] = None\n" for at in range(20))
    assert codes(inputs + "".join(f"attention(2, mask=m{at})\n" for at in range(20))) == []
    assert codes(inputs + "".join(f"if m{at} is None:\n    relu()\n" for at in range(20))) == ["E_LIMIT"]


def test_a_requirement_holds_only_where_its_input_is_given():
    assert netdsl.loads(MODEL).requires == ["T >= 2 if y is not None"]
    model = build(MODEL)
    assert model(X[:, :1]).shape == (2, 1, 4)
    with pytest.raises(ValueError, match="requires T >= 2 if y is not None"):
        model(X[:, :1], y=Y[:, :1])
    with pytest.raises(ValueError, match="keep must have the shape"):
        model(X, KEEP[:, :2])
    with pytest.raises(ValueError, match="keep must be bool"):
        model(X, KEEP.long())


def test_a_size_that_only_optional_inputs_have_is_read_off_whichever_is_given():
    model = build(
        "input x: [B, 4]\ninput a: [B, S] = None\ninput b: [B, 2 * S] = None\nassert S <= 3\n"
        "out = x if a is None and b is None else x * S"
    )
    x = torch.ones(1, 4).double()
    assert [model(x, *more)[0, 0] for more in ([], [x[:, :3]], [None, x])] == [1, 3, 2]
    for more in ([x], [x[:, :3], x]):
        with pytest.raises(ValueError, match=r"S <= 3|b must have"):
            model(x, *more)


@pytest.mark.parametrize("test", ["y is None", "y is not None", "y == None", "None in [y]"])
def test_a_width_is_inferred_in_one_variant_for_all(test):
    source = f"{HEAD}output a: [B, T, 7]\noutput b\nh = linear(attention(x, 2, mask=keep))\n"
    model = build(f"{source}if {test}:\n    a = h\nelse:\n    b = relu(h)")
    assert model(X).shape == model(X, y=Y).shape == (2, 3, 7)


@pytest.mark.parametrize(
    ("body", "code", "words", "notes"),
    [
        ("x + y", "E_ARGUMENT", "test `y is None` first", ()),
        ("concat([x, y])", "E_ARGUMENT", "test `y is None` first", ()),
        ("x * y.shape[1]", "E_ARGUMENT", "test `y is None` first", ()),
        ("out = y", "E_ARGUMENT", "test `y is None` first", ()),
        ("if y is None:\n    x + y", "E_ARGUMENT", "`y` is None here", ("when `y` is None",)),
        ("if y is not None:\n    x + linear(y, 5)", "E_CONSTRAINT", "5", ("when `y` is given",)),
        ("linear(x, 3 if y is None else 5)", "E_CONSTRAINT", "other layers or sizes when `y` is given", ()),
        ("linear(x, 3, trainable=y is None)", "E_CONSTRAINT", "another `tie=`", ()),
        ("x * buffer(tensor([1.0]) * (1 if y is None else 2), name='b')", "E_CONSTRAINT", "or value", ()),
        ("relu(name='a') if y is None else tanh(name='a')", "E_CONSTRAINT", "another kind of layer", ()),
        ("for _ in range(1 if y is None else 2):\n    linear(4)", "E_CONSTRAINT", "number of times", ()),
        ("h = linear(x)\nout = x if y is None else y", "E_UNUSED", "`h` is never used", ()),
        ("relu()", "E_UNUSED", "the input `y`", ()),
        ("output a\noutput b\na = x if y is None else y", "E_NAME", "`b` is never assigned", ()),
        ("output a\nif y is None:\n    a = x", "E_NAME", "no output is assigned", ("when `y` is given",)),
        ("input z: [B, S] = None\nout = x * S if y is None else y", "E_ARGUMENT", "test `z is None`", None),
        ("input z: [B, 2]\nout = z if y is None else y", "E_ARGUMENT", "follows an optional one", None),
        ("input z: [B, 2] = 0\nout = x if y is None else y", "E_SYNTAX", "None", None),
    ],
)
def test_a_mistake_is_located_and_names_its_variant(body, code, words, notes):
    found = diagnostics(f"input x: [B, T, 4]\ninput y: [B, T, 4] = None\n{body}")
    first = next(each for each in found if each.code == code)
    assert words in " ".join([first.message, *(fix.text for fix in first.fixes)])
    if notes is not None:
        assert (len(found), first.notes) == (1, notes)


def test_a_layer_that_some_variant_uses_is_not_unused():
    source = "input x: [B, 4]\ninput y: [B, 4] = None\nh = linear(x)\nout = x if y is None else h + y"
    model = build(source)
    torch.testing.assert_close(model(X[0]), X[0])
    torch.testing.assert_close(model(X[0], Y[0]), model.n0(X[0]) + Y[0])


def test_weights_and_buffers_of_one_variant_are_initialised():
    torch.manual_seed(0)
    body = "out = x if y is None else y * weight(4, name='w') + buffer(tensor([3.0]), name='b')"
    model = netdsl.loads(f"input x: [B, 4]\ninput y: [B, 4] = None\n{body}").build()
    assert 0 < model.w.abs().max() < 0.2
    torch.testing.assert_close(model(torch.ones(1, 4), torch.ones(1, 4)), model.w[None] + 3)


def test_the_table_and_json_show_each_variant():
    network = netdsl.loads(MODEL)
    assert "keep=bool[B, T] or None" in str(network)
    assert "If y is not None: -> error=[B, T - 1, 4], aux=[B, T, 3]" in str(network)
    assert "If y is not None" in network._repr_html_()
    found = network.to_json()
    assert [name for name, each in found["inputs"].items() if each.get("optional")] == network.optional
    assert [(each["given"], list(each["outputs"])) for each in found["variants"]] == [
        ({"y": False}, ["scores"]),
        ({"y": True}, ["error", "aux"]),
    ]


def test_copies_and_faster_forms_take_the_same_inputs(tmp_path):
    model = build(MODEL)
    netdsl.save(model, tmp_path / "model.safetensors")
    lean = netdsl.loads(MODEL, dtype="float64").build(optimize=True, weights=model.state_dict()).eval()
    restored, frozen = netdsl.restore(tmp_path / "model.safetensors").eval(), netdsl.freeze(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(frozen)), restored, frozen, lean):
        for inputs in ({}, {"y": None}, {"keep": KEEP}, {"y": Y}):
            torch.testing.assert_close(other(X, **inputs), model(X, **inputs))


def test_weights_saved_before_the_optional_inputs_were_added_still_load(tmp_path):
    before = build("input x: [B, T, 4]\nattention(2)\nlinear(4)")
    netdsl.save(before, tmp_path / "model.safetensors")
    source = f"{HEAD}attention(2, mask=keep)\nh = linear(4)\nout = h if y is None else h - y"
    after = netdsl.loads(source, dtype="float64").build(weights=tmp_path / "model.safetensors")
    torch.testing.assert_close(after(X, y=Y), before(X) - Y)


def test_an_fx_trace_is_of_the_call_without_optional_inputs():
    model = build(MODEL)
    traced = torch.fx.symbolic_trace(model)
    torch.testing.assert_close(traced(X), model(X))
    with pytest.raises(ValueError, match="does not take y"):
        traced(X, y=Y)


@pytest.mark.parametrize("inputs", [{}, {"y": Y}])
def test_export_takes_the_inputs_that_it_is_told_to(inputs, tmp_path):
    model = build(MODEL)
    netdsl.export(model, tmp_path / "model.pt2", given=inputs)
    torch.testing.assert_close(
        torch.export.load(tmp_path / "model.pt2").module()(X, **inputs), model(X, **inputs)
    )
    with pytest.raises(ValueError, match="no optional input 'x'"):
        netdsl.export(model, tmp_path / "other.pt2", given=["x"])


def test_a_step_takes_an_optional_mask_in_all_steps_or_none():
    model = netdsl.loads(MODEL, dtype="float64").build(generate=True).eval()
    for keep in (None, KEEP):
        cache, masks = model.new_cache(), [None] * 3 if keep is None else keep.split(1, 1)
        steps = [model.step(x, cache, mask) for x, mask in zip(X.split(1, 1), masks, strict=True)]
        torch.testing.assert_close(torch.cat(steps, 1), model(X, keep))
    with pytest.raises(ValueError, match="`keep` must be given in every step"):
        model.step(X, cache)


def test_profile_and_diff_see_the_variants():
    network = netdsl.loads(MODEL, dims={"B": 2, "T": 3})
    macs = [netdsl.profile(network, given=given).to_json()["macs"] for given in ([], ["y"])]
    assert macs[1] - macs[0] == 2 * 3 * 4 * 3
    changes = netdsl.diff(netdsl.loads(MODEL), netdsl.loads(MODEL.replace("h, 3)", "h, 5)"))).layers
    assert [change.path for change in changes] == ["n5"]


def test_the_source_holds_the_options():
    network = netdsl.loads("param n = 3\n" + MODEL.replace("h, 3)", "h, n)"), params={"n": 6}, dims={"B": 2})
    assert str(netdsl.loads(network.source)) == str(network)


def test_attention_without_its_optional_mask_makes_no_mask_of_its_own(monkeypatch):
    source = "input x: [B, T, 8]\ninput keep: bool[B, T] = None\nattention(x, 2, causal=True, mask=keep)"
    model, x = netdsl.loads(source).build(), torch.randn(2, 5, 8)
    wanted, kernel, masks = model(x, torch.ones(2, 5, dtype=torch.bool)), F.scaled_dot_product_attention, []

    def noting(q, k, v, mask, **options):
        masks.append(mask)
        return kernel(q, k, v, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    torch.testing.assert_close(model(x), wanted)
    assert masks == [None]


def test_a_shared_block_hands_a_mask_on_for_an_optional_input_too():
    model = build("""
input x: [B, T, 4]
input keep: bool[B, T] = None
input y: [B, T, 4] = None
def encoder(x, mask):
    attention(2, mask=mask)
encode = shared(encoder)
out = encode(x, keep) if y is None else encode(x, keep) - encode(y, keep)
""")
    x, y = torch.randn(2, 2, 3, 4, dtype=torch.float64)
    for keep in (None, torch.tensor([[True, False, True], [True, True, False]])):
        torch.testing.assert_close(model(x, keep, y), model(x, keep) - model(y, keep))


@pytest.mark.parametrize(
    "test", ["if y is not None:\n    if has_aux:", "if y is None:\n    pass\nelif has_aux:"]
)
def test_an_inner_test_of_a_param_may_leave_an_output_out(test):
    source = f"""param has_aux = False
input x: [B, 4]
input y: [B, 4] = None
output out
output aux
out = x if y is None else x + y
{test}
        aux = linear(y, 1)
"""
    assert list(netdsl.loads(source).outputs) == ["out"]
    assert list(netdsl.loads(source, params={"has_aux": True}).outputs) == ["out", "aux"]
