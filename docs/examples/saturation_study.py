"""Measure how much of its width each layer of a torchvision classifier uses.

Each setting gets a folder. Run the script again to resume a run that was killed; a finished one is skipped.
"""

import argparse
from pathlib import Path

import torch
import torchvision
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=Path, help="a folder of images for each class; the default is 8x8 digits")
parser.add_argument("--size", type=int, default=32, help="the side to which --images are resized")
parser.add_argument("--networks", nargs="+", default=["resnet18"], help="names from torchvision.models")
# On a CPU without bfloat16 instructions, mixed precision is far slower than float32.
parser.add_argument("--precision", default="mixed_float16" if torch.cuda.is_available() else "float32")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--out", type=Path, default=Path("runs/saturation"))
args = parser.parse_args()

if args.images:
    transforms = torchvision.transforms
    resize = transforms.Compose([transforms.Resize((args.size, args.size)), transforms.ToTensor()])
    images = torchvision.datasets.ImageFolder(args.images, resize)
    source, classes = f"{args.images.resolve().name}-{args.size}px", len(images.classes)
else:
    x, y = load_digits(return_X_y=True)
    x = torch.tensor(x / 16).view(-1, 1, 8, 8).expand(-1, 3, 8, 8)
    images = torch.utils.data.TensorDataset(x, torch.tensor(y))
    source, classes = "digits", 10
rows = train_test_split(range(len(images)), test_size=0.2, random_state=0)
train, validation = (torch.utils.data.Subset(images, part) for part in rows)

for name in args.networks:
    folder = args.out / f"{name}-{source}-{args.precision}-{args.epochs}epochs"
    kt.utils.set_random_seed(0)
    net = torchvision.models.get_model(name, num_classes=classes)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
    model = kt.Model(net, precision=args.precision)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        kt.callbacks.LearningRateScheduler(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)),
        kt.callbacks.LayerSaturation(),
        kt.callbacks.CSVLogger(folder / "log.csv"),
        kt.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False),
    ]
    history = model.fit(train, batch_size=128, epochs=args.epochs, validation_data=validation, callbacks=callbacks)
    history.plot(["loss", "accuracy", "saturation"], path=folder / "saturation.png")
    print(f"{folder}: validation accuracy {history.history['val_accuracy'][-1]:.1%}")
