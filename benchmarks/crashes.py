"""Kills training runs at random moments, restarts them, and compares each result with an undisturbed run's.

python -m benchmarks.crashes --kills 200
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset

import kerastorch as kt

LOSS = "sparse_categorical_crossentropy"


def rows(count=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 6)).astype("float32")
    return x, (x[:, :3] + x[:, 3:]).argmax(1)


def network():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))


class Augmented(Dataset):
    """Draws from all three global generators."""

    def __init__(self):
        self.x, self.y = rows()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + np.random.rand()
        return torch.from_numpy(self.x[index]) + 0.1 * noise, self.y[index]


class Adversarial(kt.Model):
    """A custom step with two optimizers, and state of its own."""

    def __init__(self, module):
        super().__init__(module, device="cpu")
        self.drift = torch.zeros(6)

    def train_step(self, data):
        real, maker, judge = data[0] + self.drift, self.module["maker"], self.module["judge"]
        fake = maker(torch.randn(len(real), 2))
        judging = (judge(fake.detach()).square() + (judge(real) - 1).square()).mean()
        self.minimize(judging, "judge")
        making = (judge(fake) - 1).square().mean()
        self.minimize(making, "maker")
        self.drift = 0.9 * self.drift + 0.1 * fake.detach().mean(0)
        return {"loss": making, "judging": judging}

    def state_dict(self):
        return super().state_dict() | {"drift": self.drift}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.drift = state["drift"].clone()


def arrays():
    """Shuffling, dropout, a schedule, accumulation, EMA, and the best weights put back."""
    rate = kt.optimizers.schedules.CosineDecay(0.1, 20)
    model = kt.Model(network(), device="cpu")
    model.compile(kt.optimizers.Adam(rate, gradient_accumulation_steps=2, use_ema=True), LOSS, metrics=["accuracy"])
    callbacks = [kt.callbacks.SwapEMAWeights(), kt.callbacks.EarlyStopping(patience=9, restore_best_weights=True)]
    return model, rows(), {"batch_size": 8, "validation_data": rows(16, 1), "callbacks": callbacks}


def plateau():
    """Float16 scaling, a rate that falls, and a stop that depends on patience."""
    model = kt.Model(network(), device="cpu", precision="mixed_float16")
    model.compile(kt.optimizers.SGD(0.1, momentum=0.9), LOSS)
    callbacks = [
        kt.callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
        kt.callbacks.EarlyStopping(patience=2, min_delta=9),
    ]
    return model, rows(), {"batch_size": 8, "validation_split": 0.2, "callbacks": callbacks}


def dataset():
    """Random augmentation, and passes over the data that span epochs."""
    model = kt.Model(network(), device="cpu")
    model.compile("rmsprop", LOSS, metrics=["accuracy"])
    return model, (Augmented(),), {"batch_size": 5, "steps_per_epoch": 4, "validation_data": Augmented()}


def loader(workers=0):
    """A user's loaders, with a torch optimizer and a scheduler by step."""
    model = kt.Model(network(), device="cpu")
    optimizer = torch.optim.AdamW(model.module.parameters(), 0.01)
    model.compile(optimizer, nn.CrossEntropyLoss())
    callbacks = [kt.callbacks.LearningRateScheduler(torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 40))]
    train = DataLoader(Augmented(), 10, shuffle=True, num_workers=workers)
    held_out = DataLoader(Augmented(), 10, shuffle=True, generator=torch.Generator().manual_seed(1))
    return model, (train,), {"validation_data": held_out, "validation_steps": 2, "callbacks": callbacks}


def workers():
    return loader(workers=2)


def adversarial():
    model = Adversarial(nn.ModuleDict({"maker": nn.Linear(2, 6), "judge": nn.Linear(6, 1)}))
    model.compile({"maker": "adam", "judge": "sgd"})
    return model, rows(), {"batch_size": 10}


SCENARIOS = {build.__name__: build for build in (arrays, plateau, dataset, loader, workers, adversarial)}


def train(scenario, folder, save_freq=1, callbacks=(), epochs=4):
    """Run the script from its start, and return all that must not depend on interruptions."""
    kt.utils.set_random_seed(0)
    model, data, options = SCENARIOS[scenario]()
    options["callbacks"] = [
        kt.callbacks.BackupAndRestore(folder / "backup", save_freq, delete_checkpoint=False),
        kt.callbacks.CSVLogger(folder / "log.csv", append=True),
        kt.callbacks.TensorBoard(folder / "board"),
        *options.get("callbacks", ()),
        *callbacks,
    ]
    history = model.fit(*data, epochs=epochs, verbose=0, **options)
    events = EventAccumulator(str(folder / "board" / "train"), purge_orphaned_data=False).Reload()
    return {
        "weights": hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest(),
        "history": json.dumps([history.epoch, history.history]),
        "csv": (folder / "log.csv").read_text(),
        "board": [[event.step, event.value] for event in events.Scalars("epoch_loss")],
    }


def unfinished_saves(folder):
    with suppress(FileNotFoundError):
        return {name for name in os.listdir(folder / "backup") if name.endswith(".tmp")}
    return set()


def attempt(scenario, folder, save_freq, lifetime, in_a_save=False):
    """Run in a fork, and SIGKILL it after `lifetime` seconds, or in the next save. Returns its result, or None."""

    def child():
        os.setsid()
        (folder / "result.json").write_text(json.dumps(train(scenario, folder, save_freq)))

    process = multiprocessing.get_context("fork").Process(target=child)
    earlier = unfinished_saves(folder)
    process.start()
    process.join(lifetime)
    while in_a_save and process.exitcode is None and not unfinished_saves(folder) - earlier:
        time.sleep(0.0005)
    if process.exitcode is None:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its loader's workers.
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise RuntimeError(f"{scenario} failed with exit code {process.exitcode}")
    return None if process.exitcode else json.loads((folder / "result.json").read_text())


def stress(kills, root, seed=0, scenarios=tuple(SCENARIOS)):
    """Go round the scenarios until `kills` have landed. Returns counts."""
    chance, counts, expected, seconds = random.Random(seed), Counter(), {}, {}
    while counts["kills"] < kills:
        scenario, folder = scenarios[counts["runs"] % len(scenarios)], root / f"run-{counts['runs']}"
        if scenario not in expected:
            expected[scenario] = train(scenario, root / scenario, "epoch")  # This also warms the parent up.
            seconds[scenario] = 0.1
        save_freq, result, tries = chance.choice([1, 1, 2, 3, "epoch"]), None, 0
        while result is None:
            earlier, tries = unfinished_saves(folder), tries + 1
            if counts["kills"] < kills:
                lifetime = chance.uniform(0, seconds[scenario] * tries)
                result = attempt(scenario, folder, save_freq, lifetime, in_a_save=chance.random() < 0.5)
            else:
                result = attempt(scenario, folder, save_freq, None)
            counts["kills"] += result is None
            counts["kills that left a save unfinished"] += bool(unfinished_saves(folder) - earlier)
        seconds[scenario] *= 0.5 if tries < 3 else 1.5 if tries > 6 else 1  # Aim at a few kills a run, on any machine.
        counts["runs"] += 1
        counts["runs that differ"] += result != expected[scenario]
        counts["stray files"] += len(list(folder.rglob(".*.tmp")))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # A fork cannot use its parent's thread pool.
    with tempfile.TemporaryDirectory() as root:
        counts = stress(options.kills, Path(root), options.seed)
    print("\n".join(f"{count:5} {what}" for what, count in counts.items()))
    sys.exit(bool(counts["runs that differ"] or counts["stray files"]))


if __name__ == "__main__":
    main()
