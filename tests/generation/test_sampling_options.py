"""The options of `generate` that the runtime adds, beside those of `transformers`."""

import pytest
import torch
import transformers

import netdsl
from tests.generation.support import VOCAB, build_pair, language_model, random_ids, standalone
from tests.generation.test_causality import STATEFUL_PLUGIN

SOURCE = language_model("attention(3, causal=True, rope=True)\n9 * tanh()")
PROMPTS = [torch.tensor([3, 3, 7, 1]), torch.tensor([5]), torch.tensor([8, 2])]


class Recorder:
    def __init__(self):
        self.values, self.ends = [], 0

    def put(self, value):
        self.values.append(value.tolist() if torch.is_tensor(value) else [row.tolist() for row in value])

    def end(self):
        self.ends += 1


@pytest.fixture(scope="module")
def llamas():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCAB, initializer_range=0.5, eos_token_id=None, **sizes)
    theirs = transformers.LlamaForCausalLM(config).eval()
    params = {"vocab": VOCAB, "width": 16, "hidden": 8, "layers": 1, "heads": 2, "kv_heads": 2}
    network = netdsl.load("examples/llama.net", params=params | {"tied": False, "theta": 1e4, "eps": 1e-6})
    return network.build(weights=theirs.state_dict(), generate=True), theirs


@pytest.fixture(params=["padded", "staggered"])
def model(request, tmp_path):
    (plugin := tmp_path / "total.py").write_text(STATEFUL_PLUGIN)
    source = SOURCE if request.param == "padded" else SOURCE.replace("9 * tanh()", "total()\ntanh()")
    return build_pair(source, plugins=[plugin])[1]


@pytest.mark.parametrize("penalty", [0.7, 1.3, 5.0])
def test_the_penalty_and_the_stream_are_those_of_transformers(llamas, penalty):
    (ours, theirs), ids, streams = llamas, random_ids(3), (Recorder(), Recorder())
    options = {"max_new_tokens": 20, "repetition_penalty": penalty}
    expected = theirs.generate(ids, attention_mask=torch.ones_like(ids), streamer=streams[0], **options)
    assert torch.equal(ours.generate(ids, streamer=streams[1], **options), expected)
    assert vars(streams[0]) == vars(streams[1])
    assert not torch.equal(ours.generate(ids, 20), expected)


@pytest.mark.parametrize("others", [{}, {"top_p": 0.8}, {"top_k": 5, "repetition_penalty": 3.0}], ids=str)
def test_min_p_draws_from_the_distribution_that_transformers_does(llamas, others):
    (ours, theirs), prompt, count = llamas, random_ids(1, 4), 10000
    options = {"max_new_tokens": 1, "temperature": 1.5, "min_p": 0.1, "top_k": VOCAB} | others
    reference = theirs.generate(
        prompt, do_sample=True, output_scores=True, return_dict_in_generate=True, **options
    )
    chances = reference.scores[0].softmax(-1)[0]
    drawn = ours.generate(prompt.expand(count, -1), generator=torch.Generator().manual_seed(0), **options)
    shares = drawn[:, -1].bincount(minlength=VOCAB) / count
    assert torch.equal(shares > 0, chances > 0) and 1 < (shares > 0).sum() < VOCAB
    torch.testing.assert_close(shares, chances, atol=0.02, rtol=0)


def test_a_stop_sequence_ends_a_row_where_a_criterion_of_transformers_does(llamas):
    (ours, theirs), ids = llamas, random_ids(1)
    stop = ours.generate(ids, 12)[0, -5:-2].tolist()

    def has_stop(tokens, scores, **_):
        return torch.tensor([tokens[0, 5:][-3:].tolist() == stop])

    expected = theirs.generate(ids, max_new_tokens=12, stopping_criteria=[has_stop])
    assert torch.equal(ours.generate(ids, 12, stop=[stop]), expected) and expected.shape[1] < 17


def test_each_row_of_a_batch_is_penalized_stopped_and_streamed_as_it_is_alone(model):
    options = {"max_new_tokens": 9, "repetition_penalty": 2.0}
    free = [model.generate(prompt[None], **options)[0, len(prompt) :].tolist() for prompt in PROMPTS]
    stop, eos, stream = [free[0][1:3], [PROMPTS[1].item(), free[1][0]]], free[2][5], Recorder()

    def cut(row):
        ends = [end for end in range(1, 10) if row[end - 1] == eos or row[:end][-2:] in stop]
        return row[: min(ends, default=9)]

    expected = [cut(row) for row in free]
    assert len(set(map(len, expected))) > 1
    rows = model.generate(PROMPTS, stop=stop, eos=eos, streamer=stream, **options)
    assert [row[len(prompt) :].tolist() for row, prompt in zip(rows, PROMPTS, strict=True)] == expected
    longest = max(map(len, expected))
    columns = [[row[min(at, len(row) - 1)] for row in expected] for at in range(longest)]
    assert stream.values == [[prompt.tolist() for prompt in PROMPTS], *columns] and stream.ends == 1


def test_a_token_is_streamed_before_the_next_is_computed(model):
    stream, streamed = Recorder(), []
    model.embed.register_forward_hook(lambda *_: streamed.append(len(stream.values)))
    model.generate(random_ids(), 3, streamer=stream)
    assert streamed == [1, 2, 3]
    assert model.generate([], 3, streamer=stream, repetition_penalty=2, stop=[[1]]) == [] and stream.ends == 2


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"min_p": 0.1}, ValueError, "temperature above 0"),
        ({"min_p": 2, "temperature": 1}, ValueError, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"stop": [1, 2]}, TypeError, "a list of lists"),
        ({"stop": "."}, TypeError, "a list of lists"),
        ({"stop": [[]]}, ValueError, "at least one id"),
        ({"stop": [[VOCAB]]}, ValueError, "from 0 to 28"),
        ({"streamer": print}, TypeError, "`put` and `end`"),
        ({"do_sample": True}, TypeError, r"generate\(\) got an unexpected keyword argument 'do_sample'"),
    ],
)
def test_refuses_a_bad_option(llamas, arguments, error, words):
    with pytest.raises(error, match=words):
        llamas[0].generate(random_ids(), 2, **arguments)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("min_p", 0.1, TypeError),
        ("top_p", 0, ValueError),
        ("temperature", -1, ValueError),
        ("eos", 29, ValueError),
    ],
)
def test_a_standalone_file_refuses_what_it_cannot_do(name, value, error):
    with pytest.raises(error, match=name):
        standalone(SOURCE, build_pair(SOURCE)[0]).generate(random_ids(), 2, **{name: value})
