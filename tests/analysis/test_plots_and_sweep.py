import copy
import math
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt
from kerastorch.utils.randomness import get_random_state

X, Y = load_digits(return_X_y=True)
X = X / 16


def classifier(optimizer):
    torch.manual_seed(0)
    model = kt.Model(
        nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
    )
    model.compile(optimizer(model.module), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_the_history_plot_is_aligned_by_epoch(tmp_path):
    history = kt.callbacks.History()
    for epoch in (3, 4, 5, 6):
        logs = {"loss": 1 / epoch, "saturation/_a$^$": 0.1, "saturation/b": 0.2, "note": "text"}
        history.on_epoch_end(epoch, logs | ({"val_loss": 2.0} if epoch % 2 else {}))
    loss, saturation = history.plot(path=tmp_path / "new/plot.png").axes
    assert [list(line.get_xdata()) for line in loss.lines] == [[4, 5, 6, 7], [4, 6]]
    assert len(saturation.get_legend().texts) == 2 and (tmp_path / "new/plot.png").stat().st_size
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        history.plot("los")


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
        kt.callbacks.History().to_frame()


OPTIMIZERS = {
    "named": lambda net: "adam",
    "torch": lambda net: torch.optim.SGD(net.parameters(), 0.01, momentum=0.9),
    "options": lambda net: kt.optimizers.Adam(
        kt.optimizers.schedules.CosineDecay(0.01, 50), use_ema=True, gradient_accumulation_steps=2
    ),
}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_sweep_leaves_the_model_as_it_was(kind, trained):
    weights = []
    for sweep in (False, True):
        model = classifier(OPTIMIZERS[kind])
        history = model.fit(X[:96], Y[:96], verbose=0) if trained else None
        if sweep:
            before = get_random_state()["torch"]
            model.find_learning_rate(X, Y, steps=20, end=1e4)
            assert torch.equal(before, get_random_state()["torch"]) and model.history is history
        model.fit(X[:96], Y[:96], verbose=0)
        weights.append(model.get_weights())
    np.testing.assert_equal(*weights)


@pytest.mark.filterwarnings("error")
def test_the_sweep_says_nothing_of_a_window_that_the_data_cuts_short():
    model = kt.Model(nn.Linear(64, 10))
    model.compile(kt.optimizers.SGD(gradient_accumulation_steps=3), "sparse_categorical_crossentropy")
    assert len(model.find_learning_rate(X[:128], Y[:128], end=1e-3, steps=5).rates) == 5


def test_the_sweep_matches_a_hand_written_loop():
    net = nn.Linear(64, 10)
    twin, model = copy.deepcopy(net), kt.Model(net)
    model.compile("sgd", "sparse_categorical_crossentropy")
    sweep = model.find_learning_rate(X, Y, start=1e-3, end=1, steps=7, shuffle=False)
    assert sweep.rates == pytest.approx(np.logspace(-3, 0, 7))
    batches = zip(torch.tensor(X).float().split(32), torch.tensor(Y).split(32), strict=True)
    for rate, found, (x, y) in zip(sweep.rates, sweep.losses, batches, strict=False):
        twin.zero_grad()
        loss = nn.functional.cross_entropy(twin(x), y)
        loss.backward()
        torch.optim.SGD(twin.parameters(), rate).step()
        assert found == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["named", "torch"])
def test_the_suggestion_trains_well(kind, tmp_path):
    model = classifier(OPTIMIZERS[kind])
    sweep = model.find_learning_rate(X, Y)
    assert sweep.plot(tmp_path / "sweep.png").axes[0].get_xscale() == "log"
    model.optimizer.learning_rate = sweep.suggestion
    assert model.fit(X, Y, epochs=3, verbose=0).history["accuracy"][-1] > 0.9


def test_the_sweep_stops_once_it_diverges():
    model = kt.Model(nn.Linear(64, 1))
    model.compile("sgd", "mse")
    sweep = model.find_learning_rate(X, Y, end=1e6)
    assert len(sweep.rates) < 70 and math.isfinite(model.evaluate(X, Y, verbose=0))
