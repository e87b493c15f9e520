"""Files that tf-keras wrote, against the numbers that it stored with them."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import kerastorch as kt
from kerastorch.porting.files import read_keras_file
from kerastorch.porting.models import port_module
from tests.porting.harness import assert_close, call, generated

FOLDER = Path(__file__).with_name("keras2")
MODELS = sorted(
    path.name for path in FOLDER.iterdir() if path.suffix in (".h5", ".keras") and "weights" not in path.name
)


def stored(name, group):
    with np.load(FOLDER / f"{Path(name).stem}.npz") as arrays:
        if group == "log_":
            return {key.removeprefix(group): float(arrays[key]) for key in arrays if key.startswith(group)}
        found = [arrays[key] for key in sorted(arrays) if key[:-1] == group]
    return found if len(found) > 1 else found[0]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "cudnn.h5"])
def test_training_continues_as_in_keras_2(name):
    model, x = kt.load_model(FOLDER / name), stored(name, "x")
    assert_close(model.predict_on_batch(x), stored(name, "before"))
    assert model.train_on_batch(x, stored(name, "y"), return_dict=True) == pytest.approx(stored(name, "log_"), rel=1e-4)
    assert_close(model.predict_on_batch(x), stored(name, "after"), 2e-4)


@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith(".h5")])
def test_generated_source(name):
    twin = generated(*port_module(read_keras_file(FOLDER / name), {}))
    assert_close(call(twin.eval(), stored(name, "x")), stored(name, "before"))


def test_json_with_weights_that_were_saved_under_other_freezing():
    text = (FOLDER / "images.json").read_text()
    assert '"trainable": false' in text
    model = kt.model_from_json(text.replace('"trainable": false', '"trainable": true'))
    model.load_weights(FOLDER / "images_weights.h5")
    assert_close(model.predict_on_batch(stored("images", "x")), stored("images", "before"))


def test_an_archive_written_on_windows_by_keras_2_13(tmp_path):
    """That release stored layers under another attribute, counted in twos, and joined paths with backslashes."""

    def renamed(path):
        *folders, _, index = path.split("/")
        folders = [f"{name[:-1]}{2 * int(name[-1])}" if name[-2:-1] == "_" else name for name in folders]
        return "\\".join(folders).replace("layers", "_layer_checkpoint_dependencies") + f"/vars/{index}"

    with zipfile.ZipFile(FOLDER / "sequences.keras") as source, zipfile.ZipFile(tmp_path / "model", "w") as archive:
        with h5py.File(source.open("model.weights.h5")) as old, h5py.File(tmp_path / "weights", "w") as new:
            old.visititems(lambda path, node: new.update({renamed(path): node[()]}) if hasattr(node, "shape") else None)
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.13.1"}))
        archive.writestr("config.json", source.read("config.json"))
        archive.write(tmp_path / "weights", "model.weights.h5")
    model = kt.load_model(tmp_path / "model")
    assert_close(model.predict_on_batch(stored("sequences", "x")), stored("sequences", "before"))
