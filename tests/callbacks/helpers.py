"""Small models, scripted logs and readers that the callback tests share."""

import numpy as np
import torch
from torch import nn

import kerastorch as kt

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
Y = (X @ [1.0, -2.0, 0.5]).astype("float32")[:, None]


def regressor(optimizer="sgd", net=None, **options):
    torch.manual_seed(0)
    model = kt.Model(net or nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, **options):
    """Five batches an epoch, and no output."""
    return model.fit(X, Y, **{"batch_size": 8, "verbose": 0, "callbacks": list(callbacks)} | options)


class Script(kt.callbacks.Callback):
    """Logs `values[epoch]` under `key`, and remembers each epoch's weights."""

    def __init__(self, values, key="score"):
        self.values, self.key, self.weights = values, key, []

    def on_epoch_end(self, epoch, logs=None):
        if self.values[epoch] is not None:
            logs[self.key] = self.values[epoch]
        self.weights.append(self.model.get_weights())


def same_weights(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def events(folder):
    """The folder as TensorBoard's own reader sees it, with no event dropped."""
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    return EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE, purge_orphaned_data=False).Reload()


def scalars(folder):
    reader = events(folder)
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
