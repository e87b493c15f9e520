"""A text CNN that tells which folder a paragraph came from, with the bookkeeping of a research run."""

import argparse
import json
import logging
import random
import re
import zlib
from pathlib import Path

import numpy as np
import sklearn
import torch
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--texts", type=Path, default=Path(sklearn.__file__).parent, help="a folder for each class")
parser.add_argument("--pattern", default="*.py", help="the default texts are scikit-learn's own source files")
parser.add_argument("--per-class", type=int, default=250, help="paragraphs; a class with fewer is left out")
parser.add_argument("--learning-rate", type=float, default=5e-3)
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--out", type=Path, default=Path("runs/text_cnn"))
args = parser.parse_args()
VOCABULARY, LENGTH = 8192, 40


def paragraphs(folder):
    """The distinct paragraphs of 20 words or more, each as hashed words. 0 is left for padding."""
    texts = (path.read_text("utf-8", errors="replace").lower() for path in folder.glob(args.pattern))
    words = {tuple(re.findall(r"[^\W\d_]+", part)[:LENGTH]) for text in texts for part in text.split("\n\n")}
    return [[1 + zlib.crc32(w.encode()) % (VOCABULARY - 1) for w in each] for each in sorted(words) if len(each) >= 20]


class TextCNN(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        nn.init.normal_(self.embedding.weight[1:], std=0.05)
        self.convolutions = nn.ModuleList(nn.Conv1d(32, 48, width) for width in (1, 3))
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(0.3), nn.Linear(96, classes))

    def forward(self, tokens):
        embedded = self.embedding(tokens).transpose(1, 2)
        return self.head(torch.cat([convolution(embedded).amax(2) for convolution in self.convolutions], dim=1))


def log_epoch(epoch, logs):
    log.info("epoch %d: %s", epoch + 1, ", ".join(f"{key} {value:.4g}" for key, value in logs.items()))


kt.utils.set_random_seed(0)
found = {folder.name: paragraphs(folder) for folder in sorted(args.texts.iterdir()) if folder.is_dir()}
classes = [name for name, texts in found.items() if len(texts) >= args.per_class]
x = kt.utils.pad_sequences([text for name in classes for text in random.sample(found[name], args.per_class)], LENGTH)
y = np.repeat(np.arange(len(classes)), args.per_class)
order = np.random.permutation(len(y))  # validation_split takes the last rows

args.out.mkdir(parents=True, exist_ok=True)
(args.out / "settings.json").write_text(json.dumps(vars(args) | {"classes": classes}, default=str, indent=2))
log = logging.getLogger("text_cnn")
log.setLevel(logging.INFO)
log.handlers = [logging.StreamHandler(), logging.FileHandler(args.out / "train.log")]

net = TextCNN(len(classes))
optimizer = torch.optim.AdamW(net.parameters(), args.learning_rate)
model = kt.Model(net)
top5 = kt.metrics.SparseTopKCategoricalAccuracy(5, name="top5")
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy", top5])
callbacks = [
    kt.callbacks.LearningRateScheduler(torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)),
    kt.callbacks.ModelCheckpoint(args.out / "latest.h5"),
    kt.callbacks.ModelCheckpoint(args.out / "epoch-{epoch:03d}.h5", every_n_epochs=2, max_to_keep=3),
    kt.callbacks.ModelCheckpoint(args.out / "best.h5", monitor="val_accuracy", save_best_only=True),
    kt.callbacks.LambdaCallback(on_epoch_end=log_epoch),
]
history = model.fit(x[order], y[order], epochs=args.epochs, validation_split=0.2, verbose=0, callbacks=callbacks)
