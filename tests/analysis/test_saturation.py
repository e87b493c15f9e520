import copy
import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

import kerastorch as kt
from kerastorch.analysis.saturation import Moments
from kerastorch.callbacks import layer_saturation


def by_pca(rows, threshold=0.99):
    rows = rows.detach().double().numpy()
    return PCA(threshold, svd_solver="full").fit(rows).n_components_


def measure(net, x, *others, rate=0.0, batch_size=16, **options):
    model = kt.Model(net)
    model.compile(kt.optimizers.SGD(rate), "mse")
    callbacks = [*others, kt.callbacks.LayerSaturation(**options)]
    history = model.fit(
        x, torch.zeros(len(x)), batch_size, 2, 0, callbacks, validation_data=(x[:9] * 50, torch.zeros(9))
    )
    return {key: values[-1] for key, values in history.history.items()}


def skewed(*shape):
    """Data whose channels have very different variances, and a mean far from zero."""
    return (torch.randn(shape).movedim(1, -1) * torch.logspace(0, -2, shape[1]) + 3).movedim(-1, 1)


@pytest.mark.parametrize("threshold", [0.8, 0.99, 0.999])
def test_linear_layers_match_pca_before_an_in_place_activation(threshold):
    net, x = nn.Sequential(nn.Linear(12, 20), nn.ReLU(True), nn.Linear(20, 9), nn.Linear(9, 1)), skewed(101, 12)
    logs = measure(net, x, threshold=threshold)
    for name, end, width in (("0", 1, 20), ("2", 3, 9)):
        assert logs[f"intrinsic_dim/{name}"] == by_pca(net[:end](x), threshold)
        assert logs[f"saturation/{name}"] == logs[f"intrinsic_dim/{name}"] / width


@pytest.mark.parametrize("downsample", [None, 2])
@pytest.mark.parametrize("feature_maps", ["positions", "mean", "max", "flatten"])
def test_convolutions_match_pca(feature_maps, downsample):
    net, x = nn.Sequential(nn.Conv2d(6, 14, 3), nn.Flatten(), nn.Linear(14 * 16, 1)), skewed(70, 6, 6, 6)
    maps = nn.functional.avg_pool2d(net[0](x), 2) if downsample else net[0](x)
    rows = {
        "positions": maps.permute(0, 2, 3, 1).reshape(-1, 14),
        "mean": maps.mean((2, 3)),
        "max": maps.amax((2, 3)),
        "flatten": maps.flatten(1),
    }[feature_maps]
    logs = measure(net, x, feature_maps=feature_maps, downsample=downsample)
    assert logs["intrinsic_dim/0"] == by_pca(rows)
    assert logs["saturation/0"] == by_pca(rows) / rows.shape[1]


def test_a_network_large_enough_for_the_tuned_kernels_matches_pca():
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU())
    net, x = net.extend([nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1600, 1)]), skewed(128, 3, 28, 28)
    logs = measure(net, x, batch_size=64, threshold=0.9)
    for layer in (0, 3):  # The first is past the sample cap.
        assert logs[f"intrinsic_dim/{layer}"] == by_pca(net[: layer + 1](x).movedim(1, -1).flatten(0, 2), 0.9)


class Recurrent(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.layout, self.rnn = layout, nn.LSTM(5, 8, batch_first=layout != "time first", bidirectional=True)

    def sequences(self, x):
        if self.layout == "time first":
            return list(self.rnn(x.transpose(0, 1))[0].transpose(0, 1))
        if self.layout == "batch first":
            return list(self.rnn(x)[0])
        packed = nn.utils.rnn.pack_padded_sequence(x, 2 + 3 * (x[:, 0, 0] > 0), True, enforce_sorted=False)
        return nn.utils.rnn.unpack_sequence(self.rnn(packed)[0])

    def forward(self, x):
        return torch.stack([sequence.mean() for sequence in self.sequences(x)])


@pytest.mark.parametrize("layout", ["batch first", "time first", "packed"])
def test_recurrent_layers_match_pca(layout):
    net, x = Recurrent(layout), torch.randn(50, 7, 5)
    sequences = net.sequences(x)
    assert measure(net, x)["intrinsic_dim/rnn"] == by_pca(torch.cat(sequences))
    means = torch.stack([sequence.mean(0) for sequence in sequences])
    assert measure(net, x, feature_maps="mean")["intrinsic_dim/rnn"] == by_pca(means)


def test_the_sample_cap_is_kept_and_spans_the_epoch():
    x, counts = torch.zeros(400, 4), []
    for part in range(4):  # Each quarter of the epoch varies in a direction of its own.
        x[part * 100 : part * 100 + 100, part] = torch.randn(100)
    model = kt.Model(nn.Sequential(nn.Linear(4, 30), nn.Linear(30, 1)))
    model.compile(kt.optimizers.SGD(0.0), "mse")
    saturation = kt.callbacks.LayerSaturation(max_samples=80, layers=["0"])
    look = kt.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: counts.append(saturation.state_dict()["moments"]["0"]["count"])
    )
    history = model.fit(x, torch.zeros(400), 50, verbose=0, shuffle=False, callbacks=[look, saturation]).history
    assert counts == list(range(10, 81, 10))  # So wide a layer needs every batch.
    assert history["intrinsic_dim/0"] == [4] and "intrinsic_dim/1" not in history


def test_skipping_batches_keeps_the_answer():
    net, x = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 1)), skewed(8000, 12)
    hooked = []
    look = kt.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: hooked.append(bool(net[0]._forward_hooks)))
    logs = measure(net, x, look, batch_size=200, max_samples=2000, threshold=0.9)
    assert logs["intrinsic_dim/0"] == by_pca(net[0](x), 0.9)
    assert hooked == [True, False, False, False] * 20


def test_measuring_changes_nothing_and_reaches_earlier_callbacks(tmp_path):
    net, x = nn.Sequential(nn.Linear(12, 20), nn.Dropout(), nn.Linear(20, 1)), skewed(64, 12)
    twin, model = copy.deepcopy(net), kt.Model(net)
    for module, callbacks in (
        (net, [kt.callbacks.CSVLogger(tmp_path / "log.csv"), kt.callbacks.LayerSaturation(max_samples=8)]),
        (twin, []),
    ):
        kt.utils.set_random_seed(1)
        model = kt.Model(module)
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(x, torch.zeros(64), epochs=2, verbose=0, callbacks=callbacks)
    assert torch.equal(net[0].weight, twin[0].weight) and not net[0]._forward_hooks
    assert "saturation/0" in (tmp_path / "log.csv").read_text()


def test_a_callbacks_own_predictions_are_not_counted():
    net, x = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 1)), skewed(64, 12)

    class Predicting(kt.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.predict(100 * torch.randn(16, 12), verbose=0)

    assert measure(net, x, Predicting())["intrinsic_dim/0"] == by_pca(net[0](x))


@pytest.mark.parametrize("compiled_by_user", [False, True])
def test_a_compiled_module_is_measured(compiled_by_user):
    net, x = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 1)), skewed(800, 12)  # Enough steps to be replayed.
    module = torch.compile(net, backend="eager") if compiled_by_user else net
    assert measure(module, x)["intrinsic_dim/0"] == by_pca(net[0](x))


def test_degenerate_outputs():
    def directions(*batches):
        moments = Moments()
        for rows in batches:
            moments.add(rows.double())
        return moments.intrinsic_dim(1.0)

    assert directions(torch.full((7, 3), 0.1), torch.full((3, 3), 0.1)) == 0
    assert math.isnan(directions(torch.full((7, 3), np.nan)))
    assert directions(*(1e7 + torch.randn(90, 2).double() @ torch.randn(2, 5).double()).split(9)) == 2


def test_bad_settings_and_layers_too_wide(monkeypatch):
    net, x = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 1)), skewed(20, 12)
    with pytest.raises(ValueError, match="Did you mean 'mean'"):
        kt.callbacks.LayerSaturation(feature_maps="means")
    with pytest.raises(ValueError, match="layer 'fc'"):
        measure(net, x, layers=["fc"])
    monkeypatch.setattr(layer_saturation, "MAX_WIDTH", 10)
    with pytest.warns(UserWarning, match="left out"):
        assert [key for key in measure(net, x) if key.startswith("saturation")] == ["saturation/1"]
    with pytest.raises(ValueError, match="20 features"):
        measure(net, x, layers=["0"])
    assert not net[0]._forward_hooks
