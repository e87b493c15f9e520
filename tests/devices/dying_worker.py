"""A run with a backup, in which the last process is killed mid-epoch on the first attempt."""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from torch import nn

import kerastorch as kt

x = np.random.default_rng(0).normal(size=(40, 4))


def train(folder, name, last_step):
    kt.utils.set_random_seed(0)
    model = kt.Model(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)), "cpu")
    model.compile("adam", "mse")
    steps = []

    def die(batch, logs):
        steps.append(batch)
        if model.optimizer.iterations == last_step and not model.is_main_process:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        kt.callbacks.BackupAndRestore(folder / name, save_freq=2),
        kt.callbacks.LambdaCallback(on_train_batch_end=die),
    ]
    history = model.fit(x, x.sum(1), batch_size=8, epochs=3, callbacks=callbacks, verbose=2).history
    if model.is_main_process:
        np.savez(folder / f"{name}.npz", *model.get_weights(), history["loss"], steps=len(steps))


if __name__ == "__main__":
    train(Path(sys.argv[1]), "resumed", 9 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else None)
    train(Path(sys.argv[1]), "undisturbed", None)
