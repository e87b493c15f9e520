import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import kerastorch as kt
from tests.callbacks.helpers import Script, X, Y, fit, regressor, same_weights


def twins(optimizer, **options):
    """The same linear model in Keras and here."""
    import keras

    reference = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    reference.compile(getattr(keras.optimizers, optimizer)(**options), "mse")
    model = regressor(getattr(kt.optimizers, optimizer)(**options), nn.Linear(3, 1))
    reference.set_weights([weight.T for weight in model.get_weights()])
    return (reference, keras), (model, kt)


@pytest.mark.parametrize("schedule", [lambda epoch, rate: rate * 0.5**epoch, lambda epoch: 0.1 / (epoch + 1)])
def test_a_function_schedule_matches_keras(schedule):
    expected, found = (
        fit(model, library.callbacks.LearningRateScheduler(schedule), epochs=3, shuffle=False).history
        for model, library in twins("SGD", learning_rate=0.1)
    )
    assert found == {key: pytest.approx(values, rel=1e-4) for key, values in expected.items()}


def test_a_schedules_own_error_is_not_swallowed():
    def broken(epoch, rate=None):
        return 0.1 if rate is None else rate + "oops"

    with pytest.raises(TypeError, match="unsupported operand"):
        fit(regressor(), kt.callbacks.LearningRateScheduler(broken))
    with pytest.raises(ValueError, match="returned None"):
        fit(regressor(), kt.callbacks.LearningRateScheduler(lambda epoch: None))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("make", "interval", "window", "per_execution"),
    [
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5), "epoch", 1, 1),
        (lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99), "epoch", 1, 1),
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=15), None, 1, 1),
        (lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4), "step", 2, 1),
        (lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8), "step", 1, 4),
    ],
)
def test_a_torch_scheduler_matches_a_hand_written_loop(make, interval, window, per_execution):
    net = nn.Linear(3, 1)
    twin = copy.deepcopy(net)
    scheduler = make(optimizer := torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9))
    batches = list(zip(torch.tensor(X).split(8), torch.tensor(Y).split(8), strict=True))
    for _ in range(3):
        losses = []
        for start in range(0, 5, window):
            optimizer.zero_grad()
            losses.append(torch.stack([nn.functional.mse_loss(twin(x), y) for x, y in batches[start:][:window]]).mean())
            losses[-1].backward()
            optimizer.step()
            if interval != "epoch":
                scheduler.step()
        if interval == "epoch":
            plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
            scheduler.step(*[torch.stack(losses).mean().item()] * plateau)

    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    callback = kt.callbacks.LearningRateScheduler(make(optimizer), interval=interval, monitor="loss")
    wrapped = kt.optimizers.wrap(optimizer, gradient_accumulation_steps=window) if window > 1 else optimizer
    fit(regressor(wrapped, net, steps_per_execution=per_execution), callback, epochs=3, shuffle=False)
    torch.testing.assert_close(net.weight, twin.weight)


def test_a_function_by_step_is_called_once_for_each_real_update():
    seen = []
    callback = kt.callbacks.LearningRateScheduler(lambda step: seen.append(step) or 0.01, interval="step")
    fit(regressor(kt.optimizers.SGD(gradient_accumulation_steps=2)), callback, epochs=2)
    assert seen == list(range(7))


def test_a_scheduler_of_another_optimizer_is_refused():
    other = lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters()), 1)
    with pytest.raises(ValueError, match="does not use"):
        fit(regressor(), kt.callbacks.LearningRateScheduler(other))


@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_swap_ema_weights_matches_keras(swap_on_epoch):
    results = []
    for model, library in twins("SGD", learning_rate=0.05, use_ema=True, ema_momentum=0.8):
        seen = []
        look = library.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs, model=model, seen=seen: seen.extend(model.get_weights()[0].ravel())
        )
        swap = library.callbacks.SwapEMAWeights(swap_on_epoch)
        history = fit(model, swap, look, epochs=3, shuffle=False, validation_data=(X, Y)).history
        results.append([*history["loss"], *history["val_loss"], *seen, *model.get_weights()[0].ravel()])
    np.testing.assert_allclose(*results, rtol=1e-4)


def test_a_run_that_stops_early_still_ends_on_the_averages():
    model = regressor(kt.optimizers.SGD(use_ema=True))
    stopping = kt.callbacks.EarlyStopping("loss", min_delta=1e9)
    fit(model, kt.callbacks.SwapEMAWeights(True), script := Script([0] * 9), stopping, epochs=9)
    assert len(script.weights) == 2 and same_weights(model.get_weights(), script.weights[-1])


def test_an_error_in_validation_puts_the_raw_weights_back():
    fit(plain := regressor(kt.optimizers.SGD()))
    model = regressor(kt.optimizers.SGD(use_ema=True))
    failing = kt.callbacks.LambdaCallback(on_test_batch_end=lambda batch, logs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(model, kt.callbacks.SwapEMAWeights(), failing, validation_data=(X, Y))
    assert same_weights(model.get_weights(), plain.get_weights())
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(plain, kt.callbacks.SwapEMAWeights())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_terminate_on_nan_stops_at_that_batch(bad, capsys):
    y = Y.copy()
    y[17] = bad
    options = {"batch_size": 8, "epochs": 3, "shuffle": False, "verbose": 0}
    model = regressor()
    assert model.fit(X, y, callbacks=[kt.callbacks.TerminateOnNaN()], **options).epoch == [0]
    assert model.optimizer.iterations == 3 and "Batch 2" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="batch 2|Batch 2"):
        regressor().fit(X, y, callbacks=[kt.callbacks.TerminateOnNaN(raise_error=True)], **options)
