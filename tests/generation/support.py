"""Small language models, and full recomputation as the oracle of their cached steps."""

import torch

import netdsl

VOCAB, WIDTH = 29, 12


def language_model(body, head="linear(29)"):
    return f"input ids: int64[B, T]\nembedding({VOCAB}, {WIDTH}, name='embed')\n{body}\n{head}\n"


def with_mask(source, name="keep"):
    return source.replace("\n", f"\ninput {name}: bool[B, T]\n", 1)


def standalone(source, plain):
    """The generated file by itself, without the runtime's shortcuts, and in training mode."""
    names = {"__name__": "standalone"}
    exec(netdsl.loads(source, dtype="float64").to_python(generate=True), names)
    model = names["Model"]()
    model.load_state_dict(plain.state_dict())
    return model


def build_pair(source, dtype="float64", **options):
    """The plain model and the generating one, in eval mode, with the same random weights."""
    torch.manual_seed(0)
    network = netdsl.loads(source, dtype=dtype, **options)
    plain, model = network.build().eval(), network.build(generate=True).eval()
    with torch.no_grad():
        for weight in plain.parameters():
            weight.normal_(std=0.4)
    model.load_state_dict(plain.state_dict())
    return plain, model


def random_ids(batch=2, length=5):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(length))


def in_steps(model, ids, sizes, capacity=0):
    cache = model.new_cache(capacity)
    return torch.cat([model.step(part, cache) for part in ids.split(sizes, dim=1)], dim=1)


@torch.no_grad()
def recomputed(forward, ids, count):
    """Greedy decoding without a cache."""
    for _ in range(count):
        ids = torch.cat((ids, forward(ids)[:, -1].argmax(-1, keepdim=True).to(ids.dtype)), dim=1)
    return ids
