"""Each script in docs/examples runs, learns, and leaves the files that it promises."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.metrics import f1_score

import kerastorch as kt
from tests.callbacks.helpers import events, same_weights, scalars

ROOT = Path(__file__).parents[2]
DIGITS = load_digits()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example in a temporary folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run_example(name, arguments=""):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        return runpy.run_path(str(ROOT / f"docs/examples/{name}.py"), run_name="__main__")

    return run_example


@pytest.fixture
def crash_in_epoch(monkeypatch):
    """Makes the next run die as that epoch begins."""

    def arm(when):
        def crash(self, epoch, logs=None):
            if epoch == when:
                monkeypatch.delattr(kt.callbacks.History, "on_epoch_begin")
                raise ConnectionError

        monkeypatch.setattr(kt.callbacks.History, "on_epoch_begin", crash, raising=False)

    return arm


def digit_folders(root, count):
    for index, (image, label) in enumerate(zip(DIGITS.images[:count], DIGITS.target, strict=False)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype("uint8")).save(root / f"{label}/{index}.png")


def test_examples_use_only_public_names():
    for script in (ROOT / "docs/examples").glob("*.py"):
        assert not re.search(r"\._[a-z]|from kerastorch|import kerastorch\.", script.read_text()), script


def test_digits(run, capfd):
    found = run("digits")
    assert found["accuracy"] > 0.95
    assert "the predictions are equal" in capfd.readouterr().out
    assert {"best.h5", "model.h5", "logs"} <= set(os.listdir(found["args"].out))


def test_saturation_study_skips_a_finished_run(run, capsys, tmp_path):
    digit_folders(tmp_path / "few", 40)
    arguments = "--images few --size 8 --networks shufflenet_v2_x0_5 --precision mixed_bfloat16 --epochs 1"
    first = run("saturation_study", arguments)
    assert "Epoch 1/1" in capsys.readouterr().out
    assert run("saturation_study", arguments)["history"].history == first["history"].history
    assert "Epoch 1/1" not in capsys.readouterr().out
    table = pd.read_csv(first["folder"] / "log.csv")
    assert len(table) == 1 and 0 < table["saturation/conv1.0"][0] <= 1
    assert (first["folder"] / "saturation.png").exists()


@pytest.mark.slow
def test_saturation_study_learns(run):
    assert run("saturation_study")["history"].history["val_accuracy"][-1] > 0.9


def test_autoencoder(run, crash_in_epoch, tmp_path):
    digit_folders(tmp_path / "few", 500)
    crash_in_epoch(3)
    with pytest.raises(ConnectionError):
        run("autoencoder", "--images few --epochs 8")
    found = run("autoencoder", "--images few --epochs 8")
    assert found["history"].history["val_loss"][-1] < 0.6 * (DIGITS.data / 17).var(0).mean()
    train = scalars("runs/autoencoder/logs/train")
    for tag in ("loss", "learning_rate", "seconds", "data_wait_seconds"):
        assert [step for step, _ in train[f"epoch_{tag}"]] == list(range(8))
    assert [image.step for image in events("runs/autoencoder/logs/validation").Images("reconstructions")] == [
        1,
        3,
        5,
        7,
    ]
    assert events("runs/autoencoder/logs/train").Graph().node


def test_vae(run):
    logs = run("vae", "--epochs 8")["history"].history
    assert logs["val_loss"][-1] < logs["val_loss"][0] - 1
    assert logs["loss"] == pytest.approx(np.add(logs["reconstruction_loss"], logs["kl_loss"]))


def test_text_cnn(run):
    found = run("text_cnn", "--epochs 4")
    logs, out, classes = found["history"].history, found["args"].out, len(found["classes"])
    assert classes > 5 and logs["val_top5"][-1] > logs["val_accuracy"][-1] > 3 / classes
    assert logs["learning_rate"] == pytest.approx([5e-3] * 3 + [2.5e-3])
    assert {path.stem for path in out.glob("*.h5")} == {"latest", "best", "epoch-002", "epoch-004"}
    assert json.loads((out / "settings.json").read_text())["epochs"] == 4
    assert len((out / "train.log").read_text().splitlines()) == 4


def test_adversarial_resumes_exactly(run, crash_in_epoch):
    whole = run("adversarial", "--epochs 3")
    assert all(whole["history"].history[f"val_accuracy_{name}"][-1] > 0.85 for name in whole["ATTRIBUTES"])
    assert whole["model"].perturbation.abs().max() == pytest.approx(0.05)
    crash_in_epoch(2)
    with pytest.raises(ConnectionError):
        run("adversarial", "--epochs 3")
    resumed = run("adversarial", "--epochs 3")["model"]
    assert torch.equal(resumed.perturbation, whole["model"].perturbation)
    assert same_weights(resumed.get_weights(), whole["model"].get_weights())


def test_gan_kfold_ends_each_fold_on_its_best(run):
    found = run("gan_kfold", "--folds 2 --epochs 8")
    bottom = DIGITS.data[:, 32:] / 16
    guessing_the_mean = np.abs(bottom - bottom.mean(0)).mean() + bottom.var(0).mean()
    for history, score in zip(found["histories"], found["scores"], strict=True):
        assert score == pytest.approx(min(history.history["val_loss"])) and score < 0.85 * guessing_the_mean
        assert {"critic_loss", "adversarial_loss", "l1_loss", "l2_loss"} <= set(history.history)


def test_multilabel_f1(run):
    found = run("multilabel_f1", "--patience 2")
    exported = f1_score(found["y_val"], found["probabilities"] > 0.4, average="macro")
    assert exported > 0.85 and exported == pytest.approx(found["callbacks"][0].best, abs=1e-5)
    logs = found["history"].history
    for key, best in (("loss", min), ("f1", max)):
        model = kt.load_model(found["args"].out / f"best_{key}.h5")
        score = model.evaluate(found["x_val"], found["y_val"], verbose=0, return_dict=True)[key]
        assert score == pytest.approx(best(logs[f"val_{key}"]))


def test_fine_tuning(run):
    found = run("fine_tuning")
    logs = found["history"].history
    assert logs["val_accuracy"][-1] >= 0.95 and 2 <= found["history"].epoch[-1] < 49 and "gap" in logs
    assert len(found["supervisor"].seconds) == 7
