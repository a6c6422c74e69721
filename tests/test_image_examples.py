"""The image models in examples/ are the published ones."""

from pathlib import Path

import pytest
import torch
import transformers

import netdsl
from netdsl.testing import check_network
from tests.support import assert_same, build

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        ("vit", 86_567_656),
        ("mobilenet_v2", 3_504_872),
        ("convnext", 28_589_128),
    ],
)
def test_parameter_counts_are_the_published_ones(name, parameters):
    net = netdsl.load(EXAMPLES / f"{name}.net")
    assert net.parameter_count == parameters
    assert not net.diagnostics


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("unet", {"width": 2}),
        ("dcgan", {"width": 2}),
        ("dit", {"size": 6, "width": 8, "layers": 2, "heads": 2}),
    ],
)
def test_small_versions_build_and_run_as_printed(name, params):
    net = netdsl.load(EXAMPLES / f"{name}.net", params=params)
    assert not net.diagnostics
    check_network(net)


def weights_in_order_of_use(model, image):
    """The parameters that a forward pass meets, without regard to their names."""
    met = {}

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            operands = (*args, *(kwargs or {}).values())
            met.update({id(x): x for x in operands if isinstance(x, torch.nn.Parameter)})
            return function(*args, **(kwargs or {}))

    with Recorder():
        model(image)
    return list(met.values())


RESNET = {"embedding_size": 4, "depths": [2, 1, 2, 1]}


@pytest.mark.parametrize(
    ("name", "params", "config"),
    [
        (
            "resnet18",
            {"width": 4, "depths": (2, 1, 2, 1)},
            transformers.ResNetConfig(**RESNET, hidden_sizes=[4, 8, 16, 32], layer_type="basic"),
        ),
        (
            "resnet50",
            {"width": 4, "depths": (2, 1, 2, 1)},
            transformers.ResNetConfig(**RESNET, hidden_sizes=[16, 32, 64, 128]),
        ),
        (
            "mobilenet_v2",
            {},
            transformers.MobileNetV2Config(
                tf_padding=False, classifier_dropout_prob=0.2, layer_norm_eps=1e-5
            ),
        ),
        (
            "convnext",
            {"width": 4, "depths": (1, 2, 1, 1)},
            transformers.ConvNextConfig(
                hidden_sizes=[4, 8, 16, 32], depths=[1, 2, 1, 1], layer_norm_eps=1e-6
            ),
        ),
        (
            "vit",
            {"size": 48, "width": 8, "layers": 2, "heads": 2},
            transformers.ViTConfig(
                image_size=48, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
            ),
        ),
    ],
)
def test_classifiers_agree_with_transformers(name, params, config):
    ours = build((EXAMPLES / f"{name}.net").read_text(), params={"classes": config.num_labels, **params})
    theirs = transformers.AutoModelForImageClassification.from_config(config).double().eval()
    image = torch.randn(2, 3, 48, 48).double()
    pairs = zip(weights_in_order_of_use(ours, image), weights_in_order_of_use(theirs, image), strict=True)
    with torch.no_grad():
        for source, target in pairs:
            target.copy_(source.view_as(target))
    # Batch statistics keep the signal alive through many layers of random weights.
    assert_same(ours.train(), lambda x: theirs.train()(x).logits, image)
