"""An autoencoder on batches that carry file names, watched in TensorBoard. It resumes if it is killed."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=Path, help="a folder of .png and .jpg files; the default is 8x8 digits")
parser.add_argument("--size", type=int, default=8, help="the side to which images are resized")
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--out", type=Path, default=Path("runs/autoencoder"))
args = parser.parse_args()

if args.images is None:
    args.images = args.out / "digits"
    args.images.mkdir(parents=True, exist_ok=True)
    for index, digit in enumerate(load_digits().images):
        Image.fromarray((digit / 16 * 255).astype("uint8")).save(args.images / f"{index:04d}.png")


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("L").resize((args.size, args.size))
        return {"image": np.asarray(image, dtype="float32")[None] / 255, "name": self.paths[index].name}


class Autoencoder(kt.Model):
    def prepare_batch(self, batch):
        return batch["image"], batch["image"], None


class ShowReconstructions(kt.callbacks.Callback):
    """After each validation, shows some held-out images above their reconstructions."""

    def __init__(self, board, batch):
        self.board, self.batch = board, batch

    def on_epoch_end(self, epoch, logs=None):
        if "val_loss" in logs:
            images = self.batch["image"]
            pairs = torch.cat([images, self.model(images).cpu()], dim=2)
            self.board.validation_writer.add_images("reconstructions", pairs, epoch)
            self.board.validation_writer.add_text("files", ", ".join(self.batch["name"]), epoch)


kt.utils.set_random_seed(0)
train, validation = torch.utils.data.random_split(Files(args.images), [0.85, 0.15])
shape, pixels = (1, args.size, args.size), args.size**2
encoder = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 128), nn.ReLU(), nn.Linear(128, 12))
decoder = nn.Sequential(nn.Linear(12, 128), nn.ReLU(), nn.Linear(128, pixels), nn.Sigmoid(), nn.Unflatten(1, shape))
model = Autoencoder(nn.Sequential(encoder, decoder))
model.compile(kt.optimizers.Adam(5e-3), "mse")

board = kt.callbacks.TensorBoard(args.out / "logs", write_timing=True)
callbacks = [
    board,
    ShowReconstructions(board, next(iter(torch.utils.data.DataLoader(validation, batch_size=8)))),
    kt.callbacks.EarlyStopping(patience=3, min_delta=1e-4, restore_best_weights=True),
    kt.callbacks.BackupAndRestore(args.out / "backup"),
]
history = model.fit(train, epochs=args.epochs, validation_data=validation, validation_freq=2, callbacks=callbacks)
model.save_weights(args.out / "autoencoder.safetensors")
