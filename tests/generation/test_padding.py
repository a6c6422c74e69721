"""Each row of a batch generates what it would alone, however it is padded."""

import random

import pytest
import torch

from tests.generation.support import (
    VOCAB,
    WIDTH,
    build_pair,
    language_model,
    random_ids,
    recomputed,
    standalone,
    with_mask,
)
from tests.generation.test_cached_logits import BODIES
from tests.generation.test_causality import STATEFUL_PLUGIN

# These need no mask, but hide padding by one as well.
MASKED = [
    "attention(3, causal=True, mask=keep)",
    "attention(3, causal=True, mask=keep, window_size=3, rope=True)",
    "latent_attention(2, 5, qk_rope_head_dim=2, mask=unsqueeze(keep, 1))",
]
# Its logarithm is not finite at padding, where attention gives zeros.
FRAGILE = "log(abs(attention(3, causal=True, bias=False)))"


def random_prompts(rng, count=3):
    lengths = [1, *(rng.randint(2, 7) for _ in range(count - 1))]
    return [torch.tensor([rng.randrange(VOCAB) for _ in range(n)]) for n in rng.sample(lengths, count)]


def padded(prompts, rng, width=9):
    """On the left, on the right or with holes, and with ids that the model could not read."""
    ids, keep = torch.full((len(prompts), width), -1), torch.zeros(len(prompts), width, dtype=torch.bool)
    for row, prompt in enumerate(prompts):
        ways = [range(width - len(prompt), width), range(len(prompt)), rng.sample(range(width), len(prompt))]
        keep[row, list(ways[row % 3])] = True
        ids[row, keep[row]] = prompt
    return ids, keep


def alone(forward, prompts, count):
    return [recomputed(forward, prompt[None], count)[0].tolist() for prompt in prompts]


def all_kept(plain):
    return lambda ids: plain(ids, torch.ones_like(ids, dtype=torch.bool))


def logits_of(model, *arguments, **keywords):
    """What `generate` returns, and the logits of each of its steps."""
    logits, step = [], model.step

    def recording(*inputs, **options):
        logits.append(step(*inputs, **options))
        return logits[-1]

    model.step = recording
    generated = model.generate(*arguments, **keywords)
    del model.step
    return generated, torch.cat(logits, dim=1)


@pytest.mark.parametrize("body", BODIES)
def test_every_causal_layer_reads_uneven_prompts_as_one_batch(body):
    source = language_model(body.replace("assert T >= 3\n", ""))
    plain, model = build_pair(source)
    prompts = random_prompts(random.Random(body))
    for each in (model, standalone(source, plain)):
        rows, logits = logits_of(each, prompts, 6)
        assert logits.shape == (3, 6, VOCAB)
        for prompt, row, own in zip(prompts, rows, logits, strict=True):
            assert row.tolist() == prompt.tolist() + own.argmax(-1).tolist()
            torch.testing.assert_close(own, plain(row[None, :-1])[0, -6:])


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks_with_random_padding(seed):
    rng = random.Random(seed)
    simple = [body for body in BODIES if not any(word in body for word in ("def ", "shared(", "assert"))]
    layers = [*rng.sample(simple, 3), rng.choice(MASKED)]
    body = f"\nlinear({WIDTH})\nlayer_norm()\n".join(rng.sample(layers, 4))
    plain, model = build_pair(with_mask(language_model(body)))
    prompts = random_prompts(rng, 4)
    ids, keep = padded(prompts, rng)
    generated, logits = logits_of(model, ids, 5, keep=keep)
    assert torch.equal(generated[:, :9], ids)
    for prompt, row, own in zip(prompts, generated, logits, strict=True):
        torch.testing.assert_close(own, all_kept(plain)(torch.cat((prompt, row[9:-1]))[None])[0, -5:])
    assert [row[-5:].tolist() for row in model.generate(prompts, 5)] == generated[:, 9:].tolist()


@pytest.mark.parametrize("after", ["attention(3, causal=True)", "mamba2(d_state=5, heads=3)", "gru(5)"])
def test_what_is_computed_at_padding_reaches_no_token(after):
    plain, model = build_pair(language_model(f"{FRAGILE}\n{after}\ngated_delta_attention(1, bias=True)"))
    prompts = random_prompts(random.Random(0))
    assert [row.tolist() for row in model.generate(prompts, 4)] == alone(plain, prompts, 4)


@pytest.mark.parametrize("index", ["cumsum(keep, 1) - 1", "ids % cumsum(keep, 1)", "ids - 1"])
def test_an_index_that_is_valid_at_every_token_is_valid_at_padding(index):
    body = f"x = identity()\nx + embedding({index}, 40, {WIDTH})\n{MASKED[0]}"
    plain, model = build_pair(with_mask(language_model(body)))
    prompts = [torch.tensor([5]), torch.tensor([1, 2, 3, 4])]
    assert [row.tolist() for row in model.generate(prompts, 3)] == alone(all_kept(plain), prompts, 3)


@pytest.mark.parametrize("stops", [False, True])
def test_a_plugin_with_a_state_never_sees_padding(stops, tmp_path):
    (plugin := tmp_path / "total.py").write_text(STATEFUL_PLUGIN)
    source = with_mask(language_model(f"pos_embed(19)\ntotal()\ntanh()\n{MASKED[0]}"))
    plain, model = build_pair(source, plugins=[plugin])
    rng, batches = random.Random(1), set()
    prompts = random_prompts(rng, 4)
    whole = alone(all_kept(plain), prompts, 6)
    eos = whole[0][-4] if stops else None
    expected = [model.generate(prompt[None], 6, eos=eos)[0].tolist() for prompt in prompts]
    assert all(row == free[: len(row)] for row, free in zip(expected, whole, strict=True))
    assert (expected == whole) == (eos is None)
    model.embed.register_forward_hook(lambda _, inputs, out: batches.add(len(out)))
    assert [row.tolist() for row in model.generate(prompts, 6, eos=eos)] == expected
    ids, keep = padded(prompts, rng)
    for prompt, row, own in zip(prompts, model.generate(ids, 6, eos=eos, keep=keep), expected, strict=True):
        assert row[9:].tolist() == own[len(prompt) :] + own[-1:] * (len(row) - 9 - len(own) + len(prompt))
    assert batches == {4}


def test_each_row_has_its_own_source():
    with open("examples/t5.net") as file:
        sizes = {"vocab": VOCAB, "width": WIDTH, "layers": 2, "heads": 2, "head_dim": 3}
        plain, model = build_pair(file.read(), params=sizes)
    source, lengths = random_ids(3, 7), [7, 2, 4]
    keep, prompts = torch.arange(7) < torch.tensor(lengths)[:, None], random_prompts(random.Random(2))
    rows, logits = logits_of(model, prompts, 5, source=source, keep=keep)
    with pytest.raises(TypeError, match="source must be one tensor"):
        model.generate(prompts, 5, source=list(source), keep=keep)
    for at, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        own = source[at, None, :length], keep[at, None, :length]
        torch.testing.assert_close(logits[at], plain(*own, row[None, :-1])[0, -5:])


@pytest.mark.parametrize("table", ["pos_embed(9)", "x = identity()\nx + parameter(9, 12)[:, :T]"])
def test_neither_padding_nor_an_ended_row_uses_up_a_table(table):
    plain, model = build_pair(with_mask(language_model(f"{table}\n{MASKED[0]}\n9 * tanh()")))
    long, short = random_ids(1, 9)[0], random_ids(1, 2)[0]
    (ending,), (going,) = alone(all_kept(plain), [long], 1), alone(all_kept(plain), [short], 8)
    assert ending[-1] not in going[2:]
    assert [row.tolist() for row in model.generate([long, short], 8, eos=ending[-1])] == [ending, going]
    ids, keep = padded([short], random.Random(0), width=30)
    assert model.generate(ids, 8, keep=keep)[0, 30:].tolist() == going[2:]


@pytest.mark.parametrize(
    ("mask", "shown"), [("flag & (ids != 3)", True), ("~flag", False), ("negated(flag)[:, None]", False)]
)
def test_a_padding_mask_is_followed_to_the_layer_that_takes_it(mask, shown):
    body = f"def negated(m):\n    return ~m\nx = pos_embed(19)\nx + attention(x, 3, causal=True, mask={mask})"
    plain, model = build_pair(with_mask(language_model(body), "flag"))
    prompts = random_prompts(random.Random(4))
    expected = alone(lambda ids: plain(ids, torch.full_like(ids, shown, dtype=torch.bool)), prompts, 5)
    assert [row.tolist() for row in model.generate(prompts, 5)] == expected
    ids, keep = padded(prompts, random.Random(4))
    assert model.generate(ids, 5, flag=keep == shown)[:, 9:].tolist() == [row[-5:] for row in expected]


@pytest.mark.parametrize(("name", "mask"), [("keep", "keep"), ("real", "real"), ("is_pad", "~is_pad")])
def test_a_padding_mask_that_the_program_tests(name, mask):
    body = f"if {name} is not None:\n    attention(3, causal=True, mask={mask}, name='mix')\nelse:\n"
    source = language_model(f"pos_embed(19)\n{body}    attention(3, causal=True, name='mix')")
    source = source.replace("\n", f"\ninput {name}: bool[B, T] = None\n", 1)
    plain, model = build_pair(source)
    prompts = random_prompts(random.Random(5))
    ids, keep = padded(prompts, random.Random(5))
    for each in (model, standalone(source, plain)):
        generated = each.generate(ids, 5, **{name: keep if name == mask else ~keep})
        assert generated[:, 9:].tolist() == [row[-5:] for row in alone(plain, prompts, 5)]


def test_a_mask_that_is_not_padding_stays_with_its_tokens():
    body = "x = identity()\nx + cast(unsqueeze(special, 2), 'float64')\nattention(3, causal=True, mask=real)"
    plain, model = build_pair(with_mask(with_mask(language_model(body), "real"), "special"))
    ids, real = padded(random_prompts(random.Random(3)), random.Random(3))
    special = ids % 2 == 0
    generated, logits = logits_of(model, ids, 4, special=special, real=real.long())
    for at, kept in enumerate(real):
        tokens = torch.cat((ids[at, kept], generated[at, 9:-1]))[None]
        flags = torch.cat((special[at, kept], torch.ones(3, dtype=torch.bool)))[None]
        torch.testing.assert_close(logits[at], plain(tokens, flags, flags | True)[0, -4:])


@pytest.mark.parametrize(
    ("ids", "keep", "error", "words"),
    [
        ([torch.tensor([1]), torch.tensor([]).long()], None, ValueError, "T >= 1"),
        ([torch.tensor([[1]])], None, ValueError, r"a list of \[T\]"),
        ([torch.tensor([1.0])], None, TypeError, "float32"),
        (torch.tensor([[1], [2]]), torch.tensor([[True], [False]]), ValueError, "every token of prompt 1"),
        (torch.tensor([[1, 2]]), torch.tensor([[True]]), ValueError, "`keep` must be shaped"),
        (torch.tensor([[1, 2]]), torch.tensor([[0.0, -torch.inf]]), ValueError, "only True and False"),
    ],
)
def test_refuses_prompts_that_it_cannot_continue(ids, keep, error, words):
    model = build_pair(with_mask(language_model(MASKED[0])))[1]
    with pytest.raises(error, match=words):
        model.generate(ids, 2, keep=keep)


def test_lists_may_be_empty_and_give_ordinary_tensors():
    model = build_pair(with_mask(language_model(MASKED[0])))[1]
    assert model.generate([], 3) == [] and model.generate(random_ids()[:0], 3).shape == (0, 8)
    prompts = [torch.tensor([1], dtype=torch.int32), torch.tensor([2, 3])]
    assert [row.tolist() for row in model.generate(prompts, 0)] == [[1], [2, 3]]
    rows = model.generate(prompts, 2, temperature=1.0)
    assert [(len(row), row.dtype, row.is_inference()) for row in rows] == [
        (3, torch.int32, False),
        (4, torch.int64, False),
    ]
