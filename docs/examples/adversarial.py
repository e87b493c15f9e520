"""Multi-label images with "free" adversarial training: one backward pass moves both weights and perturbation.

Each batch is replayed a few times. The perturbation carries over to the next batch, and survives a restart.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epsilon", type=float, default=0.05, help="the most that a pixel may change")
parser.add_argument("--replays", type=int, default=3)
parser.add_argument("--epochs", type=int, default=7)
parser.add_argument("--out", type=Path, default=Path("runs/adversarial"))
args = parser.parse_args()
ATTRIBUTES = {"even": [0, 2, 4, 6, 8], "large": [5, 6, 7, 8, 9], "loop": [0, 6, 8, 9]}
BATCH_SIZE = 64


class FreeAdversarial(kt.Model):
    def __init__(self, module):
        super().__init__(module)
        self.perturbation = torch.zeros(BATCH_SIZE, 1, 8, 8, device=self.device)

    def train_step(self, data):
        x, y = data
        perturbation = self.perturbation[: len(x)]
        for _ in range(args.replays):
            perturbed = (x + perturbation).clamp(0, 1).requires_grad_()
            y_pred = self(perturbed)
            (gradient,) = self.minimize(self.compute_loss(x, y, y_pred), inputs=[perturbed])
            perturbation.add_(args.epsilon * gradient.sign()).clamp_(-args.epsilon, args.epsilon)
        return self.compute_metrics(x, y, y_pred)

    def state_dict(self):
        return super().state_dict() | {"perturbation": self.perturbation}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.perturbation.copy_(state["perturbation"])


kt.utils.set_random_seed(0)
digits = load_digits()
x = digits.images[:, None] / 16
y = np.stack([np.isin(digits.target, members) for members in ATTRIBUTES.values()], axis=1)

net = nn.Sequential(
    nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, len(ATTRIBUTES))
)
model = FreeAdversarial(net)
rate = kt.optimizers.schedules.CosineDecayRestarts(0.01, first_decay_steps=24 * args.replays)
accuracy = kt.metrics.BinaryAccuracy(name="accuracy", class_names=list(ATTRIBUTES))
model.compile(kt.optimizers.Adam(rate), "binary_crossentropy", metrics=[accuracy])
backup = kt.callbacks.BackupAndRestore(args.out / "backup")
history = model.fit(x, y, BATCH_SIZE, args.epochs, validation_split=0.15, callbacks=[backup])
