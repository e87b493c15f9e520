"""Name the digits in a picture of two: macro F1 at a threshold, no limit on epochs, two "best" files, and ONNX."""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--threshold", type=float, default=0.4)
parser.add_argument("--patience", type=int, default=4)
parser.add_argument("--out", type=Path, default=Path("runs/multilabel_f1"))
args = parser.parse_args()


def side_by_side(images, labels):
    partner = np.random.permutation(len(images))
    pictures = np.concatenate([images, images[partner]], axis=2)[:, None].astype("float32") / 16
    return pictures, np.maximum(kt.utils.to_categorical(labels), kt.utils.to_categorical(labels[partner]))


kt.utils.set_random_seed(0)
digits = load_digits()
x, y = side_by_side(digits.images[:1500], digits.target[:1500])
x_val, y_val = side_by_side(digits.images[1500:], digits.target[1500:])

net = nn.Sequential(nn.Conv2d(1, 64, 8, stride=8), nn.ReLU(), nn.Conv2d(64, 10, 1), nn.MaxPool2d((1, 2)), nn.Flatten())
model = kt.Model(net)
f1 = kt.metrics.F1Score(average="macro", threshold=args.threshold, name="f1")
model.compile(kt.optimizers.Adam(0.01), "binary_crossentropy", metrics=[f1])
callbacks = [
    kt.callbacks.EarlyStopping("val_f1", min_delta=1e-3, patience=args.patience, restore_best_weights=True),
    kt.callbacks.ModelCheckpoint(args.out / "best_f1.h5", "val_f1", save_best_only=True),
    kt.callbacks.ModelCheckpoint(args.out / "best_loss.h5", "val_loss", save_best_only=True),
]
history = model.fit(x, y, epochs=None, validation_data=(x_val, y_val), callbacks=callbacks)

model.export(args.out / "model.onnx", format="onnx", activation="sigmoid")
session = onnxruntime.InferenceSession(args.out / "model.onnx")
(probabilities,) = session.run(None, {session.get_inputs()[0].name: x_val})
np.testing.assert_allclose(probabilities, model.predict(x_val, activation="sigmoid", verbose=0), atol=1e-5)
print(f"{args.out / 'model.onnx'} gives the model's probabilities.")
