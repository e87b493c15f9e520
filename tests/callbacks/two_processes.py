"""Trains under all the callbacks that need the processes to agree, and saves what came of it."""

import sys
from pathlib import Path

import numpy as np
from torch import nn

import kerastorch as kt
from tests.callbacks.helpers import X, Y


def train(folder, strategy):
    kt.utils.set_random_seed(0)
    model = kt.Model(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1)), "cpu", strategy=strategy)
    model.compile(kt.optimizers.SGD(0.1), "mse")
    rate = model.find_learning_rate(X, Y, steps=8, start=1e-3, end=0.3).suggestion
    callbacks = [
        kt.callbacks.LayerSaturation(),
        kt.callbacks.TerminateOnNaN(),
        kt.callbacks.EarlyStopping(patience=2, min_delta=1e9, restore_best_weights=True),
        kt.callbacks.ModelCheckpoint(folder / "{epoch}-{batch}.h5", "loss", save_freq=4, max_to_keep=1),
        kt.callbacks.CSVLogger(folder / "log.csv"),
        kt.callbacks.TensorBoard(folder, histogram_freq=1),
    ]
    history = model.fit(X, Y, 8, 9, callbacks=callbacks, validation_data=(X, Y)).history
    model.summary(print_fn=len)
    weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
    if model.is_main_process:
        np.savez(folder / "result.npz", weights=weights, rate=rate, **history)


if __name__ == "__main__":
    for name in ("auto", "fsdp"):
        train(Path(sys.argv[1], name), name)
