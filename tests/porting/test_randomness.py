"""Initializers, noise and augmentation. Their draws differ from Keras's, so distributions are compared."""

import keras
import numpy as np
import pytest
import torch
from keras import layers as L
from torch import nn

import kerastorch as kt
from tests.porting.harness import branches, check, quiet, stack


def from_json(model):
    return kt.model_from_json(model.to_json()).module


def assert_alike(got, want):
    got, want = (torch.as_tensor(values).detach().flatten().double() for values in (got, want))
    levels = torch.linspace(0.02, 0.98, 9).double()
    torch.testing.assert_close(
        got.quantile(levels), want.quantile(levels), rtol=0, atol=0.12 * float(want.std()) + 1e-6
    )


def test_keras_init_draws_what_keras_draws():
    pairs = [
        (nn.Linear(80, 200), L.Dense(200), (80,)),
        (nn.Conv2d(30, 50, 3), L.Conv2D(50, 3), (5, 5, 30)),
        (nn.ConvTranspose1d(30, 90, 5), L.Conv1DTranspose(90, 5), (5, 30)),
        (nn.Conv2d(300, 600, 5, groups=300), L.DepthwiseConv2D(5, depth_multiplier=2), (5, 5, 300)),
        (nn.Embedding(300, 40), L.Embedding(300, 40), (5,)),
        (nn.LSTM(60, 50), L.LSTM(50), (5, 60)),
    ]
    for ours, theirs, shape in pairs:
        theirs.build((None, *shape))
        assert kt.keras_init(nn.Sequential(ours))[0] is ours
        for parameter, variable in zip(ours.parameters(), theirs.weights, strict=False):
            assert_alike(parameter, variable.value)
    torch.testing.assert_close(ours.weight_hh_l0.T @ ours.weight_hh_l0, torch.eye(50))
    assert torch.equal(ours.bias_ih_l0 + ours.bias_hh_l0, theirs.weights[2].value)


def test_keras_init_leaves_frozen_weights_and_refuses_lazy_ones():
    frozen = nn.Linear(2, 2).requires_grad_(False)
    before = frozen.weight.clone()
    assert torch.equal(kt.keras_init(frozen).weight, before)
    with pytest.raises(ValueError, match="lazy"):
        kt.keras_init(nn.LazyLinear(2))


def test_model_from_json_uses_the_initializers_that_the_layers_name():
    names = ["he_normal", "lecun_uniform", "glorot_normal", "orthogonal", "truncated_normal", "random_normal", "ones"]
    names += [keras.initializers.VarianceScaling(3.0, "fan_out", "untruncated_normal"), keras.initializers.Constant(2)]
    model = stack(
        (3, 90), *(L.Dense(100 + 20 * (n % 2), kernel_initializer=name) for n, name in enumerate(names)), L.LSTM(40)
    )
    module = from_json(model)
    for parameter, variable in zip(module.parameters(), model.weights, strict=True):
        assert_alike(parameter, variable.value)
    assert torch.equal(parameter, variable.value)


NOISY = {
    "dropout": lambda: L.Dropout(0.3),
    "shared": lambda: L.Dropout(0.3, noise_shape=(None, 1, None)),
    "spatial": lambda: L.SpatialDropout1D(0.3),
    "alpha": lambda: L.AlphaDropout(0.3),
    "gaussian": lambda: L.GaussianDropout(0.3),
    "noise": lambda: L.GaussianNoise(0.3),
    "lstm": lambda: L.LSTM(2, dropout=0.3),
    "lstm_gates": lambda: L.LSTM(2, dropout=0.3, recurrent_dropout=0.4),
    "gru_gates": lambda: L.GRU(2, dropout=0.3, recurrent_dropout=0.4, reset_after=False),
    "rnn": lambda: L.SimpleRNN(2, dropout=0.3, recurrent_dropout=0.4),
    "attention": lambda: lambda x: L.MultiHeadAttention(1, 2, dropout=0.4)(x, x),
}


def test_noise_has_the_mean_and_spread_that_it_has_in_keras():
    model = branches((3, 4), *(make() for make in NOISY.values()), before=L.Conv1D(4, 1))
    module = check(model, train=False).train()
    x = torch.randn(1, 3, 4).expand(8000, -1, -1)
    with torch.no_grad():
        for name, got, want in zip(NOISY, module(x), model(x, training=True), strict=True):
            for measure in (lambda y: y.mean(0), lambda y: y.std(0), lambda y: y.sum(1).std(0)):
                limit = 0.1 * float(want.std(0).max())
                torch.testing.assert_close(measure(got), measure(want), atol=limit, rtol=0.05, msg=name)


@pytest.mark.parametrize("fill_mode", ["reflect", "nearest", "wrap", "constant"])
def test_augmentations_with_a_fixed_amount_match_keras(fill_mode):
    fill = {"fill_mode": fill_mode, "fill_value": 9.0}
    layers = [L.RandomRotation((0.1, 0.1), **fill), L.RandomZoom((0.3, 0.3), (-0.2, -0.2), **fill)]
    layers += [L.RandomTranslation((0.2, 0.2), (-0.3, -0.3), **fill), L.RandomBrightness((0.2, 0.2))]
    model, x = branches((8, 10, 3), *layers), 255 * torch.rand(2, 8, 10, 3)
    with quiet():
        for layer, got, want in zip(layers, from_json(model)(x), model(x, training=True), strict=True):
            torch.testing.assert_close(
                got, want, atol=0.01, rtol=0, msg=lambda text, name=layer.name: f"{name}: {text}"
            )


def test_random_flips_crops_and_contrast():
    model = branches(
        (4, 5, 1), L.RandomFlip("horizontal"), L.RandomCrop(2, 3), L.RandomContrast(0.5), L.RandomZoom(0.2)
    )
    module = check(model, train=False).train()
    x = (100 + torch.arange(20.0)).view(1, 4, 5, 1).expand(4000, -1, -1, -1)
    flipped, cropped, contrasted, _ = module(x)
    is_flipped = (flipped == x.flip(2)).flatten(1).all(1)
    assert 0.45 < is_flipped.float().mean() < 0.55 and torch.equal(flipped[~is_flipped], x[~is_flipped])
    assert torch.equal(cropped - cropped.min(), x[:, :2, :3] - 100)
    assert {int(module(x[:1])[1].min()) - 100 for _ in range(80)} == {0, 1, 2, 5, 6, 7, 10, 11, 12}
    assert_alike(contrasted[:, 0, 0], np.array(model.layers[3](x, training=True)[:, 0, 0].tolist()))
