"""What callbacks and metrics add to a fit. The progress bar is drawn on a pseudo-terminal."""

import contextlib
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import kerastorch as kt
from benchmarks import networks
from benchmarks.workloads import WORKLOADS, Workload


def compare(workload: Workload, variants: dict[str, dict[str, Any]], epochs: int, rounds: int) -> None:
    """Time `fit` plainly and with each variant's options, in turn, and print the median of the rounds' ratios."""
    x, y = workload.data()
    variants = {"plain": {}} | variants
    models = {name: kt.Model(getattr(networks, workload.network)()) for name in variants}
    for name, model in models.items():
        metrics = ["accuracy", *variants[name].pop("metrics", ())]
        model.compile("adam", "sparse_categorical_crossentropy", metrics=metrics)
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    with terminal():
        for round_ in range(rounds + 1):
            for name in list(variants)[:: -1 if round_ % 2 else 1]:
                start = time.perf_counter()
                models[name].fit(x, y, workload.batch_size, epochs, **{"verbose": 0} | variants[name])
                seconds[name].append(time.perf_counter() - start)
    print(f"{workload.network}, {epochs} x {workload.steps} steps a fit, {rounds} rounds after one to warm up")
    for name, times in seconds.items():
        ratios = [own / plain for own, plain in zip(times[1:], seconds["plain"][1:], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        step = statistics.median(times[1:]) / epochs / workload.steps * 1e6
        print(f"{name:>40}: {step:8.0f} us a step, {middle:.3f}x (quartiles {low:.3f} to {high:.3f})")


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    """Send standard output to a pseudo-terminal whose other end throws it away."""
    screen, line = os.openpty()

    def drain() -> None:
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
            while file.read(65536):
                pass

    threading.Thread(target=drain, daemon=True).start()
    with open(line, "w") as file, contextlib.redirect_stdout(file):
        yield


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [kt.callbacks.TensorBoard(folder), kt.callbacks.EarlyStopping("loss", patience=99)]
        metrics = [kt.metrics.AUC(), kt.metrics.Precision(), kt.metrics.Recall(), kt.metrics.F1Score()]
        variants = {
            "bar, TensorBoard and EarlyStopping": {"verbose": 1, "callbacks": callbacks},
            "AUC, Precision, Recall and F1Score": {"metrics": metrics},
        }
        compare(replace(WORKLOADS["tabular"], full_batches=1000), variants, epochs=3, rounds=15)
    for batches in (10, 50):  # The sample cap is for a whole epoch, so short epochs are the harder case.
        measured = {"LayerSaturation()": {"callbacks": [kt.callbacks.LayerSaturation()]}}
        compare(replace(WORKLOADS["convnet"], full_batches=batches), measured, epochs=50 // batches, rounds=7)


if __name__ == "__main__":
    main()
