"""The examples that index, transform and resize, against plain torch or `transformers`."""

from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import netdsl
from tests.support import assert_same, build

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, **params):
    model = build((EXAMPLES / f"{name}.net").read_text(), params=params)
    return model, dict(model.named_parameters())


def test_the_graph_network_is_its_dense_formula():
    model, w = example("gcn", features=5, hidden=4, classes=3)
    source, target = torch.tensor([0, 1, 1, 2, 3, 0]), torch.tensor([1, 0, 2, 1, 1, 3])
    adjacency = torch.eye(5).double().index_put((target, source), torch.tensor(1.0).double())
    degree = adjacency.sum(1)
    spread = adjacency / torch.outer(degree, degree).sqrt()

    def dense(x, *_):
        h = (spread @ x @ w["conv1.lin.weight"].T + w["conv1.bias"]).relu()
        return spread @ h @ w["conv2.lin.weight"].T + w["conv2.bias"]

    assert_same(model, dense, torch.randn(5, 5).double(), source, target)


def test_the_fourier_operator_is_the_one_with_complex_weights():
    model, w = example("fno", width=3, modes=2, layers=2)

    def plain(x):
        x = F.conv2d(x, w["lift.weight"], w["lift.bias"])
        for at in range(2):
            spectrum, rows = torch.fft.rfft2(x), [0, 1, -2, -1]
            mixing = torch.complex(w[f"spectral.{at}.real"], w[f"spectral.{at}.imag"])
            kept = torch.zeros_like(spectrum)
            kept[:, :, rows, :2] = torch.einsum("bihw,iohw->bohw", spectrum[:, :, rows, :2], mixing)
            local = F.conv2d(x, w[f"local.{at}.weight"], w[f"local.{at}.bias"])
            x = F.gelu(torch.fft.irfft2(kept, x.shape[2:]) + local)
        return F.conv2d(x, w["project.weight"], w["project.bias"])

    for size in ((4, 4), (7, 5), (6, 9)):
        assert_same(model, plain, torch.randn(2, 3, *size).double())


def test_the_vq_vae_trains_as_the_one_in_torch():
    model, w = example("vqvae", hidden=4, dim=3, entries=6)
    image = torch.randn(2, 3, 8, 12).double()
    z = model.encoder(image).movedim(1, -1)
    codes = torch.cdist(z, w["book"]).argmin(-1)
    nearest = F.embedding(codes, w["book"])
    reconstruction = model.decoder((z + (nearest - z).detach()).movedim(-1, 1))
    loss = F.mse_loss(reconstruction, image) + F.mse_loss(nearest, z.detach())
    loss = loss + 0.25 * F.mse_loss(z, nearest.detach())
    found = model(image)
    assert len(codes.unique()) > 1
    torch.testing.assert_close(found, {"reconstruction": reconstruction, "codes": codes, "loss": loss})
    torch.testing.assert_close(*(torch.autograd.grad(y, list(w.values())) for y in (found["loss"], loss)))


def test_dinov2_takes_any_size():
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=2, patch_size=2, image_size=6
    )
    theirs = transformers.Dinov2Model(config).eval()
    for weight in theirs.parameters():
        weight.detach().normal_(std=0.3)
    net = netdsl.load(
        EXAMPLES / "dinov2.net", params={"width": 8, "layers": 2, "heads": 2, "patch": 2, "grid": 3}
    )
    ours = net.build(weights=theirs.state_dict()).eval()
    for size in ((6, 6), (4, 10), (2, 2)):
        image = torch.randn(2, 3, *size)
        torch.testing.assert_close(ours(image), theirs(image).last_hidden_state, rtol=1e-4, atol=1e-5)
