"""Fine-tune a network that knows the digits 0 to 4 on 5 to 9, under a callback that uses every hook."""

import argparse
import time
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", type=float, default=0.95, help="stop at this validation accuracy")
parser.add_argument("--out", type=Path, default=Path("runs/fine_tuning"))
args = parser.parse_args()


class Supervisor(kt.callbacks.Callback):
    """Stops once validation accuracy reaches a target, and adds up where the time went."""

    def __init__(self, target):
        self.target, self.seconds, self.started = target, {}, {}

    def start(self, name):
        self.started[name] = time.perf_counter()

    def stop(self, name):
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - self.started[name]

    def on_train_begin(self, logs=None):
        self.start("fit")

    def on_train_end(self, logs=None):
        self.stop("fit")

    def on_epoch_begin(self, epoch, logs=None):
        self.start("epochs")

    def on_epoch_end(self, epoch, logs=None):
        self.stop("epochs")
        logs["gap"] = logs["accuracy"] - logs["val_accuracy"]  # This reaches History and the progress line.
        if logs["val_accuracy"] >= self.target:
            self.model.stop_training = True

    def on_train_batch_begin(self, batch, logs=None):
        self.start("training batches")

    def on_train_batch_end(self, batch, logs=None):
        self.stop("training batches")

    def on_test_begin(self, logs=None):
        self.start("validation")

    def on_test_end(self, logs=None):
        self.stop("validation")

    def on_test_batch_begin(self, batch, logs=None):
        self.start("validation batches")

    def on_test_batch_end(self, batch, logs=None):
        self.stop("validation batches")

    def on_predict_begin(self, logs=None):
        self.start("prediction")

    def on_predict_end(self, logs=None):
        self.stop("prediction")

    def on_predict_batch_begin(self, batch, logs=None):
        self.start("prediction batches")

    def on_predict_batch_end(self, batch, logs=None):
        self.stop("prediction batches")


def network():
    convolutions = [nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU()]
    return nn.Sequential(nn.Sequential(*convolutions, nn.Flatten()), nn.Linear(256, 5))


kt.utils.set_random_seed(0)
digits = load_digits()
images, known = digits.images[:, None] / 16, digits.target < 5
objective = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}

# These weights stand in for ones that you would download.
pretrained = kt.Model(network())
pretrained.compile("adam", **objective)
pretrained.fit(images[known], digits.target[known], epochs=5, verbose=0)
pretrained.save_weights(args.out / "pretrained.safetensors")

x, x_val, y, y_val = train_test_split(images[~known], digits.target[~known] - 5, random_state=0)
model = kt.Model(network())
model.load_weights(args.out / "pretrained.safetensors")
backbone, head = model.module
supervisor = Supervisor(args.target)
options = {"validation_data": (x_val, y_val), "callbacks": [supervisor]}

backbone.requires_grad_(False)  # Its BatchNorm now keeps its statistics too.
head.reset_parameters()
model.compile(kt.optimizers.Adam(3e-3), **objective)
frozen = model.fit(x, y, epochs=2, **options)

backbone.requires_grad_(True)
model.compile(kt.optimizers.Adam(1e-3), **objective)
history = model.fit(x, y, initial_epoch=len(frozen.epoch), epochs=50, **options)

model.predict(x_val, callbacks=[supervisor])
print("Seconds:", ", ".join(f"{name} {seconds:.3f}" for name, seconds in supervisor.seconds.items()))
