"""Reading data: the cost of a batch, files larger than memory, and files that are sorted by label."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import kerastorch as kt
from kerastorch.data import disk, open_stream

WIDTH = 784


def compiled(width: int, rate: float = 1e-3) -> kt.Model:
    model = kt.Model(nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 10)), "cpu")
    model.compile(kt.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def best_times(jobs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def batches(folder: Path) -> None:
    """Microseconds a batch of 32 rows of 30 floats, shuffled."""
    x, y = torch.randn(32_768, 30), torch.randint(10, (32_768,))
    loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    jobs = {
        "arrays": open_stream(x.numpy(), y.numpy(), shuffle=True).batches,
        "TensorDataset": open_stream(loader.dataset, shuffle=True).batches,
        "DataLoader": open_stream(loader).batches,
        "the same DataLoader, iterated by hand": lambda: loader,
    }
    for name, seconds in best_times({n: lambda job=job: sum(1 for _ in job()) for n, job in jobs.items()}, 5).items():
        print(f"{name}: {seconds / len(loader) * 1e6:.1f} us a batch")


class Rows(Dataset):
    def __init__(self, file: h5py.File) -> None:
        self.x, self.y = file["x"], file["y"]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Any:
        return self.x[index], self.y[index]


def gzip(folder: Path, rows: int = 16_384) -> None:
    """A shuffled epoch of fit over a compressed file, against a DataLoader that reads it row by row."""
    random = np.random.default_rng(0)
    with h5py.File(folder / "gzip.h5", "w") as file:
        x = random.integers(16, size=(rows, WIDTH)).astype("float32")
        file.create_dataset("x", data=x, chunks=(32, WIDTH), compression="gzip")
        file["y"] = random.integers(10, size=rows)
    model = compiled(WIDTH)
    # The window is to this file as the real one is to a file of 0.5 GB.
    with h5py.File(folder / "gzip.h5") as file, patch.object(disk, "WINDOW_BYTES", x.nbytes // 8):
        jobs = {
            "streamed": lambda: model.fit(file["x"], file["y"], batch_size=128, verbose=0),
            "by row": lambda: model.fit(DataLoader(Rows(file), 128, shuffle=True), verbose=0),
        }
        times = best_times(jobs, 2)
    streamed, by_row = times.values()
    print(f"gzip: streamed {streamed:.2f} s, row by row {by_row:.2f} s: {by_row / streamed:.1f}x")


def _peak_megabytes(path: Path) -> float:
    x = np.load(path, mmap_mode="r") if path.suffix == ".npy" else h5py.File(path)["x"]
    compiled(WIDTH).fit(x, np.arange(len(x)) % 10, batch_size=512, validation_split=0.1, verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _write(path: Path, blocks: int) -> None:
    block = np.random.default_rng(0).random((8000, WIDTH), dtype="float32")  # 25 MB
    shape = (blocks * len(block), WIDTH)
    if path.suffix == ".npy":
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            for _ in range(blocks):
                block.tofile(file)
        return
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", shape, "float32", chunks=(250, WIDTH))
        for start in range(0, len(x), len(block)):
            x[start : start + len(block)] = block


def memory(folder: Path) -> None:
    """Peak resident memory of a process that trains for one epoch. It needs 3 GB of disk."""
    for path in (folder / "x.h5", folder / "x.npy"):
        for blocks in (12, 120):
            _write(path, blocks)
            with ProcessPoolExecutor(1, get_context("spawn")) as child:
                peak = child.submit(_peak_megabytes, path).result()
            print(f"{path.suffix} of {path.stat().st_size / 1e9:.1f} GB: peak {peak:.0f} MB")
            path.unlink()


def sorted_labels(folder: Path, seeds: int = 60) -> None:
    """scikit-learn's digits sorted by label, through a window of a tenth of the file, after two epochs."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.argsort(y, kind="stable")
    x, y = (x[order] / 16).astype("float32"), y[order]
    with h5py.File(folder / "digits.h5", "w") as file, patch.object(disk, "WINDOW_BYTES", x.nbytes // 10):
        on_disk = file.create_dataset("x", data=x, chunks=(16, 64))
        for name, inputs, shuffle in (("in memory", x, True), ("streamed", on_disk, True), ("unshuffled", x, False)):
            scores = []
            for seed in range(seeds):
                kt.utils.set_random_seed(seed)
                model = compiled(64, 0.01)
                model.fit(inputs, y, epochs=2, shuffle=shuffle, verbose=0)
                scores.append(model.evaluate(x, y, verbose=0))
            losses, accuracies = zip(*scores, strict=True)
            error = statistics.stdev(losses) / seeds**0.5
            print(f"{name}: loss {statistics.mean(losses):.3f} ± {error:.3f}, {statistics.mean(accuracies):.1%} right")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (batches, gzip, memory, sorted_labels)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-p", "--parts", nargs="+", choices=list(parts), default=list(parts))
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in parser.parse_args().parts:
            parts[chosen](Path(scratch))
