"""A GAN that restores the lower half of a digit, with an optimizer for each part, under K-fold cross-validation."""

import argparse

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()


class Networks(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))

    def forward(self, top):
        return self.generator(top)

    def judge(self, top, bottom, real):
        """The critic's loss for taking these digits to be real, or fake."""
        logits = self.critic(torch.cat([top, bottom], dim=1))
        return nn.functional.softplus(-logits if real else logits).mean()


class GAN(kt.Model):
    def prepare_batch(self, batch):
        return batch["top"], batch["bottom"], None

    def train_step(self, data):
        top, bottom = data
        judge, fake = self.module.judge, self(top)
        critic_loss = judge(top, bottom, real=True) + judge(top, fake.detach(), real=False)
        self.minimize(critic_loss, "critic")
        adversarial_loss = judge(top, fake, real=True)
        self.minimize(self.compute_loss(top, bottom, fake) + 0.02 * adversarial_loss, "generator")
        return {"critic_loss": critic_loss, "adversarial_loss": adversarial_loss}


kt.utils.set_random_seed(0)
samples = [{"top": pixels[:32], "bottom": pixels[32:]} for pixels in load_digits().data / 16]
stopping = kt.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
histories, scores = [], []
for fold, rows in enumerate(KFold(args.folds, shuffle=True, random_state=0).split(samples)):
    train, validation = (torch.utils.data.Subset(samples, part) for part in rows)
    model = GAN(Networks())
    optimizers = {"generator": kt.optimizers.Adam(5e-3, beta_1=0.5), "critic": kt.optimizers.Adam(1e-3, beta_1=0.5)}
    model.compile(optimizers, kt.losses.Sum({"l1": "mae", "l2": "mse"}))
    histories.append(model.fit(train, epochs=args.epochs, validation_data=validation, verbose=0, callbacks=[stopping]))
    scores.append(model.evaluate(validation, verbose=0, return_dict=True)["loss"])
    print(f"Fold {fold + 1}: validation loss {scores[-1]:.4f}, from epoch {stopping.best_epoch + 1}")
print(f"Mean {np.mean(scores):.4f}, standard deviation {np.std(scores):.4f}")
