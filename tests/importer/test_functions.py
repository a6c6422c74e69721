"""Each of torch's functions is captured at one size, and compared at two others."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.importer.oracle import Function, assert_same, imported


def assign(x):
    y = torch.zeros(x.shape[0], x.shape[1], 8)
    y[:, :, 0::2], y[:, :, 1::2] = x[..., :4].sin(), x[..., 2:].cos()
    y[:, 0] = 1.5
    y[:, 1:, 2] += x[:, :-1, 0]
    y[y > 1] = -1
    return y


def change_a_view(x):
    y = x * 2
    z, first = y.transpose(1, 2), y[:, 0]
    z[:, :2].mul_(3)
    y.view(y.shape[0], -1).relu_()
    return y, z, first


def pad_if_odd(x):
    if x.shape[1] % 4:
        x = F.pad(x, (0, 0, 0, 4 - x.shape[1] % 4))
    return x.unflatten(1, (-1, 4)).amax(2)


def pad_to_multiple(x):
    missing = -x.shape[1] % 4
    if missing > 0:
        x = F.pad(x, (0, 0, 0, missing))
    return x.unflatten(1, (-1, 4)).amax(2)


def heads(x):
    q, k, v = x.reshape(len(x), -1, 3, 2, 1).permute(2, 0, 3, 1, 4).unbind(0)
    return q * k - v


SEQUENCES = [
    lambda x: (x + 1) * x - x / 3 + 2 / (x.abs() + 1) - (1 - x) ** 2 + 2**x,
    lambda x: (x.long() // 2 + x.long() % 3) / 2 + (x > 0) * x + (x.int() + 0.5),
    lambda x: torch.div((x * 9).long(), -2, rounding_mode="trunc") + torch.div(x, 0.3, rounding_mode="floor"),
    lambda x: ((x > 0) & ~(x > 1) | (x < -1)) ^ torch.logical_and(x, x[:, :1]),
    lambda x: torch.where(x > 0, x, 0.0) + torch.where(x < 1, 1, 2) + x.masked_fill(x[..., :1] > 0, -1e9),
    lambda x: x.clamp(-1, 1) + x.clamp_min(0) + torch.max(x, x * 2) + x.clamp(max=x.mean()),
    lambda x: (
        x / x.shape[1] + x * (1 / x.size(1)) + x.shape[0] + int(x.shape[1] / 2) + math.ceil(x.shape[1] / 3)
    ),
    lambda x: (
        F.gelu(x, approximate="tanh") + F.elu(x) + F.celu(x, 2.0) + F.selu(x) + F.softplus(x) + F.mish(x)
    ),
    lambda x: F.hardtanh(x) + F.relu6(x) + F.logsigmoid(x) + F.softsign(x) + F.threshold(x, 0.1, 2.0),
    lambda x: F.glu(x) + torch.lerp(x, x * x, 0.3)[..., :3] + torch.addcmul(x, x, x, value=2)[..., 3:],
    lambda x: (x.sum(), x.mean(0), x.amax((1, 2), keepdim=True), x.max(1), x.min(), x.argmax(), x.prod(-1)),
    lambda x: (x.var(2), x.std(dim=-1, unbiased=False, keepdim=True), torch.var_mean(x, 2), x.logsumexp(1)),
    lambda x: (
        x.norm(dim=1),
        x.norm(),
        torch.linalg.norm(x, 1, -1),
        F.normalize(x, dim=-1),
        F.normalize(x, 1),
    ),
    lambda x: (F.cosine_similarity(x, x[:, :1], -1), F.pairwise_distance(x, x * 2), torch.cdist(x, x + 1)),
    lambda x: (
        x.softmax(0),
        x.softmax(1),
        F.log_softmax(x, dim=-1),
        x.cumsum(1),
        (x > 0).cumsum(0),
        x.cumprod(2),
    ),
    lambda x: (
        x.topk(2),
        x.sort(1, descending=True),
        x.argsort(),
        (x > 0).any(1),
        (x > 0).all(),
        (x > 0).sum(1),
    ),
    lambda x: (x @ x.mT, x @ x[0].T, x[:, 0] @ x[:, 0].t(), torch.baddbmm(x @ x.mT, x, x.mT, alpha=0.5)),
    lambda x: (
        torch.einsum("...d,...d", x, x),
        torch.einsum("btd,bsd->tsb", x, x[:, :1]),
        x[0, 0].outer(x[0, 1]),
    ),
    lambda x: (x[0], x[-1, 1:], x[:, -1], x[None], x[..., None, ::2], x[:, [1, 0]], x[:, :100], x[:, -2:, 1]),
    lambda x: x[torch.arange(len(x)), x[..., 0].argmax(1)] + x.gather(1, x.argsort(1)[:, :1])[:, 0],
    lambda x: (
        x.chunk(3, -1),
        x.split([1, 5], 2),
        x.split(4, 2),
        x.narrow(1, 1, 1),
        x.select(2, 1),
        x.diff(dim=1),
    ),
    lambda x: (torch.cat([x, x]), torch.cat([x, x.long()], 1), torch.stack([x, -x]), torch.stack([x, x], -1)),
    lambda x: (
        x.flatten(),
        x.flatten(0, 1),
        x.view(-1, 6),
        x.permute(1, 0, 2),
        x.movedim(0, -1),
        x.unsqueeze(0),
    ),
    lambda x: x.transpose(1, 2).reshape(x.shape) + x.transpose(0, 1).reshape(x.shape) + x.flip(0).roll(1, 0),
    lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1), x[:, :1].expand(-1, x.shape[1], -1), x.tile(2)),
    lambda x: x[:, :, None] + x[:, None] + (x[:, :, None] - x[:, None]).abs() + x.mean(0)[:, None],
    lambda x: (F.pad(x, (1, 2, 0, 1), value=2), F.pad(x, (1, 1), "reflect"), F.pad(x, (0, 0, 0, 0, 1, 0))),
    lambda x: x @ x.mT + torch.full((x.shape[1],) * 2, -math.inf).triu(1) + torch.eye(x.shape[1]),
    lambda x: (
        x + torch.linspace(-1, 1, x.shape[1])[:, None] + x.new_ones(6) + torch.tensor([x.shape[1], 2]).sum()
    ),
    lambda x: F.one_hot(x.argmax(-1), 6) + torch.zeros_like(x).scatter_(2, x.argmin(2, keepdim=True), 3.0),
    lambda x: torch.meshgrid(torch.arange(x.shape[1]), torch.arange(6.0).long(), indexing="xy")[0].T + x,
    lambda x: (
        F.max_pool1d(x, 2),
        F.avg_pool1d(x, 3, 2, 1),
        F.adaptive_max_pool1d(x, 1),
        F.layer_norm(x, (6,)),
    ),
    lambda x: (
        F.cross_entropy(x.transpose(1, 2), x.argmax(-1)) + F.mse_loss(x, x * 2) + F.smooth_l1_loss(x, -x)
    ),
    lambda x: (
        F.scaled_dot_product_attention(x, x, x, x @ x.mT > 0)
        + F.scaled_dot_product_attention(x, x, x, None, 0, True)
    ),
    lambda x: x + torch.randn_like(x) + torch.tensor([0.5, 1, 2, 3, 4, 5]) + x.detach(),
    lambda x: torch.fft.fft2(x).real + torch.fft.ifft(torch.fft.fft(x, dim=1, norm="ortho") * 2, dim=1).abs(),
    lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(x + 1).conj(), s=x.shape[1:]),
    lambda x: torch.view_as_real(
        torch.view_as_complex(x.unflatten(2, (-1, 2))) * torch.polar(torch.ones(3), torch.arange(3.0))[None]
    ),
    lambda x: (
        x[0, 0].diag(),
        (x @ x.mT).diagonal(0, 1, 2),
        (x[0] @ x[0].T).trace(),
        x[0].clone().fill_diagonal_(2),
    ),
    lambda x: (
        x.median(1),
        x.count_nonzero(2),
        torch.bucketize(x, torch.tensor([-1.0, 0.5])),
        x.rot90(1, (1, 2)),
    ),
    lambda x: x.sigmoid().logit() + x.erfc() + torch.logaddexp(x, -x) + F.hardshrink(x) + F.softshrink(x),
    lambda x: torch.tensordot(x.index_fill(2, torch.tensor([0, -1]), 5), x, ([1, 0], [1, 0])),
    lambda x: x + torch.autograd.Variable(torch.zeros(x.shape[1], 1) + 2),
    lambda x: (
        x[:, :1]
        + torch.arange(6.0).view(1, 2, 3).expand(len(x), -1, -1).permute(0, 2, 1).sin().flatten(1)[:, None]
    ),
    assign,
    change_a_view,
    pad_to_multiple,
    heads,
]
IMAGES = [
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    lambda x: [F.affine_grid(x[:, :2, :3, 0], x.shape, corners) for corners in (False, True)],
    lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
    lambda x: (
        F.avg_pool2d(x, x.shape[2:]),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (2, None)),
    ),
    lambda x: F.interpolate(F.avg_pool2d(x, 2), size=x.shape[-2:], mode="bilinear", align_corners=True) + x,
    lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=0.5, mode="bicubic")),
    lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 3, padding=1, stride=2)),
    lambda x: (
        F.group_norm(x, 2),
        F.instance_norm(x),
        F.local_response_norm(x, 3),
        x.flatten(2).transpose(1, 2),
    ),
    lambda x: F.conv2d(x, torch.tensor([[1.0, 0, -1]] * 3).expand(4, 1, 3, 3), groups=4, padding="same"),
    lambda x: (
        F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2)
        + F.linear(x[..., :2], torch.eye(2)).sum()
    ),
]


@pytest.mark.parametrize("function", SEQUENCES, ids=range(len(SEQUENCES)))
def test_on_sequences(function):
    module = Function(lambda self, x: function(x)).eval()
    net, _ = imported(module, torch.randn(2, 8, 6))
    assert "extern" not in net.source
    assert_same(module, net, torch.randn(3, 5, 6), torch.randn(4, 13, 6))


@pytest.mark.parametrize("function", IMAGES, ids=range(len(IMAGES)))
def test_on_images(function):
    module = Function(lambda self, x: function(x)).eval()
    net, _ = imported(module, torch.randn(2, 4, 8, 10))
    assert "extern" not in net.source
    assert_same(module, net, torch.randn(1, 4, 7, 5), torch.randn(3, 4, 12, 9))


def with_states(self, x):
    start = x[:, :1, :5].transpose(0, 1).repeat(2, 1, 1)
    return self.layer(x, (start, start * 2) if isinstance(self.layer, nn.LSTM) else start)


LAYERS = {
    "conv1d": lambda: (
        lambda self, x: self.layer(x.mT),
        nn.Conv1d(6, 4, 3, padding=2, padding_mode="circular"),
    ),
    "deconv": lambda: (lambda self, x: self.layer(x.mT), nn.ConvTranspose1d(6, 4, 3, 2, 1, 1, groups=2)),
    "weight_norm": lambda: (
        lambda self, x: self.layer(x),
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)),
    ),
    "bilinear": lambda: (lambda self, x: self.layer(x, x * 2), nn.Bilinear(6, 6, 3)),
    "prelu": lambda: (lambda self, x: self.layer(x.mT), nn.PReLU(6)),
    "rms_norm": lambda: (lambda self, x: self.layer(x), nn.RMSNorm(6)),
    "batch_norm": lambda: (lambda self, x: self.layer(x.flatten(0, 1)), nn.BatchNorm1d(6, momentum=None)),
    "lstm": lambda: (lambda self, x: self.layer(x), nn.LSTM(6, 5, 2, bidirectional=True, dropout=0.1)),
    "lstm_state": lambda: (with_states, nn.LSTM(6, 5, 2, batch_first=True)),
    "gru_state": lambda: (with_states, nn.GRU(6, 5, bidirectional=True, batch_first=True)),
    "rnn": lambda: (
        lambda self, x: self.layer(x)[0][:, -1],
        nn.RNN(6, 5, nonlinearity="relu", batch_first=True),
    ),
    "lstm_cell": lambda: (lambda self, x: self.layer(x[:, 1], self.layer(x[:, 0])), nn.LSTMCell(6, 5)),
    "gru_cell": lambda: (lambda self, x: self.layer(x[:, 1], self.layer(x[:, 0])), nn.GRUCell(6, 5)),
    "attention": lambda: (lambda self, x: self.layer(x, x, x), nn.MultiheadAttention(6, 2, batch_first=True)),
    "transformer": lambda: (
        lambda self, x: self.layer(
            x, x[:, 1:], tgt_mask=nn.Transformer.generate_square_subsequent_mask(x.size(1) - 1)
        ),
        nn.Transformer(6, 2, 1, 1, 8, batch_first=True),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    function, layer = LAYERS[name]()
    module = Function(function, layer=layer).eval()
    net, said = imported(module, torch.randn(2, 8, 6))
    assert "extern" not in net.source
    assert not said
    assert net.parameter_count == sum(weight.numel() for weight in module.parameters())
    assert_same(module, net, torch.randn(3, 5, 6), torch.randn(1, 13, 6))
