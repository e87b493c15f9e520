"""A variational autoencoder, whose loss uses the input and three outputs, and logs each term."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()


class Network(nn.Module):
    def __init__(self, latent=6):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, 128), nn.ReLU(), nn.Linear(128, 64))

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(code), mean, log_variance


class VAE(kt.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        logits, mean, log_variance = y_pred
        reconstruction = nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="none").sum(1).mean()
        kl = (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        self.log("reconstruction_loss", reconstruction)
        self.log("kl_loss", kl)
        return reconstruction + kl


kt.utils.set_random_seed(0)
x = load_digits().data / 16
model = VAE(Network())
model.compile(kt.optimizers.Adam(3e-3))
history = model.fit(x, epochs=args.epochs, validation_split=0.15)
