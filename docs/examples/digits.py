"""Train a classifier on scikit-learn's digits, save it, and check it in a new process."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/digits", time.strftime("%Y%m%d-%H%M%S")))
parser.add_argument("--reload", action="store_true", help="only check the model that is saved in --out")
args = parser.parse_args()

x, y = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(x / 16, y, test_size=0.2, stratify=y, random_state=0)

if args.reload:
    model = kt.load_model(args.out / "model.h5")
    np.testing.assert_array_equal(model.predict(x_test, verbose=0), np.load(args.out / "predictions.npy"))
    print(f"Reloaded {args.out / 'model.h5'} in a new process: the predictions are equal.")
    sys.exit()

kt.utils.set_random_seed(0)
model = kt.Model(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)))
model.compile(kt.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.summary(x=x_train[:2])
callbacks = [
    kt.callbacks.ModelCheckpoint(args.out / "best.h5", save_best_only=True),
    kt.callbacks.EarlyStopping(patience=6, restore_best_weights=True, verbose=1),
    kt.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
    kt.callbacks.TensorBoard(args.out / "logs"),
]
model.fit(x_train, y_train, epochs=40, validation_split=0.15, callbacks=callbacks)

loss, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Accuracy on {len(y_test)} held-out digits: {accuracy:.1%}")
print(f"To see the curves: tensorboard --logdir {args.out.parent}", flush=True)

model.save(args.out / "model.h5")
np.save(args.out / "predictions.npy", model.predict(x_test, verbose=0))
subprocess.run([sys.executable, __file__, "--reload", "--out", args.out], check=True)
