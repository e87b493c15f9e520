"""Times saving and loading ResNet-50's weights beside PyTorch's own calls, interleaved.

python -m benchmarks.saving
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torchvision.models import resnet50

import kerastorch as kt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    options = parser.parse_args()
    net = resnet50()
    model = kt.Model(net, device="cpu")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ours, theirs = Path(folder, "weights.h5"), Path(folder, "weights.pt")

        def torch_save():
            with open(theirs, "wb") as file:
                torch.save(net.state_dict(), file)
                file.flush()
                os.fsync(file.fileno())

        pairs = {
            "save_weights / torch.save + fsync": (lambda: model.save_weights(ours), torch_save),
            "load_weights / torch.load + load_state_dict": (
                lambda: model.load_weights(ours),
                lambda: net.load_state_dict(torch.load(theirs)),
            ),
            "read_state / torch.load": (lambda: kt.saving.read_state(ours), lambda: torch.load(theirs)),
        }
        for name, calls in pairs.items():
            times = ([], [])
            for turn in range(options.rounds):
                for side in (0, 1) if turn % 2 else (1, 0):
                    began = time.perf_counter()
                    calls[side]()
                    times[side].append(time.perf_counter() - began)
            mine, other = (1000 * statistics.median(side) for side in times)
            print(f"{name:45} {mine:6.1f} ms / {other:6.1f} ms = {mine / other:.2f}")


if __name__ == "__main__":
    main()
