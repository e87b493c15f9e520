import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import kerastorch as kt
from tests.callbacks.helpers import Script, X, Y, fit, regressor, same_weights

curves = st.lists(st.integers(0, 8).map(lambda value: value / 4), min_size=3, max_size=10)
shared = {
    "mode": st.sampled_from(["min", "max"]),
    "patience": st.integers(0, 3),
    "min_delta": st.sampled_from([0, 0.25]),
}


def in_keras(name, options, values):
    """Feed a curve to Keras's callback. Returns it, and the logs of the epochs that ran."""
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.125), "mse")
    model.stop_training, history = False, []
    callback = getattr(keras.callbacks, name)("score", **options)
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, value in enumerate(values):
        if not model.stop_training:
            history.append({"score": value})
            callback.on_epoch_end(epoch, history[-1])
    return callback, history


@given(
    curves,
    st.fixed_dictionaries(shared | {"baseline": st.sampled_from([None, 1]), "start_from_epoch": st.integers(0, 2)}),
)
def test_early_stopping_matches_keras(values, options):
    reference, logs = in_keras("EarlyStopping", options, values)
    stopping = kt.callbacks.EarlyStopping("score", restore_best_weights=True, **options)
    history = fit(model := regressor(), script := Script(values), stopping, epochs=len(values), batch_size=40)
    assert len(history.epoch) == len(logs)
    for name in ("best", "best_epoch", "stopped_epoch", "wait"):
        assert getattr(stopping, name) == getattr(reference, name)
    assert same_weights(model.get_weights(), script.weights[reference.best_epoch])


@given(curves, st.fixed_dictionaries(shared | {"cooldown": st.integers(0, 2), "min_lr": st.sampled_from([0, 0.02])}))
def test_reduce_lr_on_plateau_matches_keras(values, options):
    _, logs = in_keras("ReduceLROnPlateau", options | {"factor": 0.5}, values)
    plateau = kt.callbacks.ReduceLROnPlateau("score", factor=0.5, **options)
    history = fit(regressor(kt.optimizers.SGD(0.125)), Script(values), plateau, epochs=len(values), batch_size=40)
    assert history.history["learning_rate"] == pytest.approx([each["learning_rate"] for each in logs])


@pytest.fixture(params=["EarlyStopping", "ReduceLROnPlateau", "ModelCheckpoint"])
def watcher(request, tmp_path):
    options = {"filepath": tmp_path / "best.h5", "save_best_only": True}
    options = options if request.param == "ModelCheckpoint" else {"patience": 9}
    return lambda monitor, **more: getattr(kt.callbacks, request.param)(monitor=monitor, **options, **more)


def test_nan_never_wins(watcher):
    fit(
        regressor(),
        Script([math.nan, 3.0, math.nan, 2.0, math.nan]),
        callback := watcher("score", mode="min"),
        epochs=5,
    )
    assert callback.best == 2.0


def test_a_misspelt_monitor_raises_with_the_keys(watcher, tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'val_loss'.*hold: .*loss"):
        fit(regressor(), watcher("val_los"), epochs=2, validation_data=(X, Y), validation_freq=2)
    with pytest.raises(ValueError, match="validation_data"):
        fit(regressor(), watcher("val_loss"))
    assert not os.listdir(tmp_path)


def test_the_direction_comes_from_the_metric(watcher):
    model = regressor(metrics=["mae", kt.metrics.R2Score(name="fit")])
    up, down = watcher("val_fit"), watcher("val_mae")
    history = fit(model, up, down, epochs=3, validation_data=(X, Y)).history
    assert (up.best, down.best) == (max(history["val_fit"]), min(history["val_mae"]))
    with pytest.raises(ValueError, match='Pass mode="max"'):
        fit(model, Script([1.0]), watcher("score"))
    with pytest.raises(ValueError, match="Did you mean 'max'"):
        watcher("loss", mode="maxi")


def test_no_best_leaks_to_the_next_model(watcher):
    callback = watcher("score", mode="min")
    fit(regressor(), Script([1.0]), callback)
    fit(regressor(), Script([5.0]), callback)
    assert callback.best == 5.0


def test_a_run_too_short_to_validate_says_so(watcher):
    with pytest.warns(UserWarning, match="never saw 'val_loss'"):
        fit(regressor(), watcher("val_loss"), validation_data=(X, Y), validation_freq=2)


def test_epochs_without_validation_do_not_count():
    stopping = kt.callbacks.EarlyStopping(patience=2, min_delta=1e9)
    assert len(fit(regressor(), stopping, epochs=20, validation_data=(X, Y), validation_freq=3).epoch) == 9


def test_best_weights_are_a_copy_with_the_buffers_and_never_nan():
    model = regressor(net=nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    stopping = kt.callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True)
    fit(model, script := Script([math.nan, 1.0, 2.0, 2.0]), stopping, epochs=4)
    assert same_weights(model.get_weights(), script.weights[1])


def test_an_interrupted_fit_keeps_its_latest_weights():
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    stopping = kt.callbacks.EarlyStopping("score", mode="min", patience=9, restore_best_weights=True)
    model, script = regressor(), Script([1.0, 2.0])
    with pytest.raises(KeyboardInterrupt):
        fit(model, script, stopping, kt.callbacks.LambdaCallback(on_epoch_begin=interrupt), epochs=3)
    assert same_weights(model.get_weights(), script.weights[1])


def test_plateau_keeps_group_proportions_and_refuses_a_schedule():
    net = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD([{"params": net[0].parameters(), "lr": 0.01}, {"params": net[1].parameters()}], 0.1)
    plateau = kt.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    fit(regressor(optimizer, net), plateau, epochs=2)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.005, 0.05])
    model = regressor(kt.optimizers.SGD(kt.optimizers.schedules.CosineDecay(0.1, 10)))
    with pytest.raises(TypeError, match="follows a schedule"):
        fit(model, plateau)
    assert model.optimizer.iterations == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("{epoch:02d}", {}),
        ("{epoch}-{batch}", {"save_freq": 3}),
        (
            "{epoch}-{score:.1f}",
            {"save_best_only": True, "monitor": "score", "mode": "max", "initial_value_threshold": 1},
        ),
    ],
)
def test_checkpoint_writes_the_files_that_keras_does(name, options, tmp_path):
    import keras

    reference = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    reference.compile("sgd", "mse")
    for model, library in ((reference, keras), (regressor(), kt)):
        path = str(tmp_path / library.__name__ / f"{name}.weights.h5")
        score = library.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update(score=[1, 3, 2, 4][epoch])
        )
        fit(model, score, library.callbacks.ModelCheckpoint(path, save_weights_only=True, **options), epochs=4)
    assert sorted(os.listdir(tmp_path / "kerastorch")) == sorted(os.listdir(tmp_path / "keras"))


def test_the_best_checkpoint_loads_and_lasts_across_fits(tmp_path):
    checkpoint = kt.callbacks.ModelCheckpoint(tmp_path / "best.keras", "score", save_best_only=True, mode="min")
    fit(model := regressor(), script := Script([2.0, 1.0, 3.0]), checkpoint, epochs=3)
    fit(model, Script([1.5]), checkpoint)
    assert same_weights(kt.load_model(tmp_path / "best.keras").get_weights(), script.weights[1])


def test_max_to_keep_deletes_only_its_own_files(tmp_path):
    (tmp_path / "0.h5").write_text("older run")
    (tmp_path / "notes.txt").write_text("mine")
    checkpoint = kt.callbacks.ModelCheckpoint(tmp_path / "{epoch}.h5", every_n_epochs=2, max_to_keep=2)
    checkpoint.load_state_dict(checkpoint.state_dict() | {"_kept": [str(tmp_path / "notes.txt")]})
    fit(regressor(), checkpoint, kt.callbacks.ModelCheckpoint(tmp_path / "last.h5", max_to_keep=1), epochs=7)
    assert sorted(os.listdir(tmp_path)) == ["0.h5", "4.h5", "6.h5", "last.h5", "notes.txt"]


def test_best_only_between_batches(tmp_path):
    losses = []
    record = kt.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: losses.append(logs["loss"]))
    checkpoint = kt.callbacks.ModelCheckpoint(tmp_path / "m.h5", "loss", save_best_only=True, save_freq=2)
    fit(regressor(), record, checkpoint, epochs=2)
    assert checkpoint.best == np.min(losses[1::2])


def test_checkpoint_paths(tmp_path):
    with pytest.raises(ValueError, match="no validation results"):
        kt.callbacks.ModelCheckpoint("m.h5", save_best_only=True, save_freq=2)
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        fit(regressor(), kt.callbacks.ModelCheckpoint(tmp_path / "{los}.h5"))
    checkpoint = kt.callbacks.ModelCheckpoint(tmp_path / "{epoch}-{val_loss:.0f}.h5")
    fit(regressor(), checkpoint, validation_data=(X, Y), validation_freq=2, epochs=2)
    assert len(os.listdir(tmp_path)) == 2 and (tmp_path / "1-nan.h5").exists()
