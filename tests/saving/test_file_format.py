import collections
import json
import math
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import kerastorch as kt
from kerastorch.saving import FileError, read_state, write_state
from kerastorch.saving.encoding import DTYPES


def rewrite_manifest(path, change):
    """Edit a file as an HDF5 tool would, with the checksum that the docs describe."""
    with h5py.File(path, "r+") as file:
        document = json.loads(file["manifest"][()].tobytes())
        del document["crc32"], file["manifest"]
        change(document)
        body = json.dumps(document).encode()[:-1]
        file["manifest"] = np.frombuffer(body + b',"crc32":"%08x"}\n' % zlib.crc32(body), "u1")


def test_plain_values_come_back_as_they_were():
    state = {
        "numbers": [None, True, 2**130, -0.1, math.inf, "é\n\udc80", b"\0"],
        "nested": {1: (2, [3]), (4, "x"): {"tensor": 0}, "dict": {}},
        "other": [{1, 2}, collections.deque([1], maxlen=3), torch.float16, np.float32(0.1), np.int64(3)],
    }
    write_state("a.h5", state | {"nan": math.nan})
    loaded = read_state("a.h5")
    assert math.isnan(loaded.pop("nan"))
    assert repr(loaded) == repr(state)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits():
    bits = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    write_state("a.h5", {name: bits.view(dtype) for name, dtype in DTYPES.items()})
    for name, tensor in read_state("a.h5").items():
        assert tensor.dtype == DTYPES[name] and torch.equal(tensor.view(torch.uint8), bits)


def test_views_arrays_and_sparse_tensors():
    base = torch.randn(2, 3, 4, 5)
    state = {
        "views": [base, base.transpose(0, 1), base[0], base[1], base[:, 1, ::2], base[0, 0, 0, 0], base[:0]],
        "odd": [torch.ones(1).expand(4), torch.randn(2, dtype=torch.cfloat).conj(), base[0, 0].to_sparse()],
        "last": base.contiguous(memory_format=torch.channels_last),
        "arrays": [np.arange(6, dtype=">i4").reshape(2, 3).T.astype("i4"), np.arange(3)[::-1].copy(), np.array(1.5)],
    }
    write_state("a.h5", state | {"big_endian": np.arange(3, dtype=">i4"), "text": np.array([["a", "bc"]])})
    loaded = read_state("a.h5")
    assert loaded.pop("big_endian").tolist() == [0, 1, 2] and loaded.pop("text").tolist() == [["a", "bc"]]
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_large_state_goes_through_threads_in_order():
    state = {str(index): torch.full((1 << 20,), float(index)) for index in range(6)}
    write_state("a.h5", state)
    torch.testing.assert_close(read_state("a.h5"), state)


def test_tied_tensors_are_stored_once():
    weight = torch.randn(100, 100)
    write_state("a.h5", {"a": weight, "b": weight.detach()})
    assert Path("a.h5").stat().st_size < 42_000
    loaded = read_state("a.h5")
    assert loaded["a"] is loaded["b"]


def test_h5py_alone_reads_a_tensor():
    state = {"first": torch.arange(3), "second": torch.randn(2, 3)}
    write_state("a.h5", state)
    with h5py.File("a.h5") as file:
        entry = json.loads(file["manifest"][()].tobytes())["tensors"][1]
        block = file["data"][entry["offset"] :].tobytes()
    assert zlib.crc32(block) == int(entry["crc32"], 16) and entry["name"] == "second"
    np.testing.assert_array_equal(np.frombuffer(block, entry["dtype"]).reshape(entry["shape"]), state["second"])


def test_a_whole_file_starts_no_process_and_a_repacked_one_still_opens(monkeypatch):
    write_state("a.h5", {"x": torch.arange(5)})
    with h5py.File("a.h5") as source, h5py.File("b.h5", "w") as target:
        for name in ("data", "manifest"):
            target.create_dataset(name, data=source[name][()], compression="gzip")
    assert kt.saving.is_kerastorch_file("b.h5")
    assert read_state("b.h5")["x"].tolist() == [0, 1, 2, 3, 4]
    monkeypatch.delattr("subprocess.run")
    assert read_state("a.h5")["x"].tolist() == [0, 1, 2, 3, 4]


def test_what_could_not_be_read_back_is_not_written():
    with pytest.raises(TypeError, match="a/0, a function"):
        write_state("a.h5", {"a": [lambda: 0]})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="limit of 100 levels"):
        write_state("a.h5", {"a": loop})
    assert not Path("a.h5").exists()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(version=2), "version 2, newer"),
        (lambda document: document["tensors"][0].update(shape=[10**6, 10**6]), "'x' does not fit"),
        (lambda document: document["tensors"][0].update(shape=[-1, -5]), "'x' does not fit"),
        (lambda document: document["tensors"].append(document["tensors"][0]), "'x' does not fit"),
        (lambda document: document.update(state={"dict": {"a": nested(200)}}), "limit of 100 levels"),
        (lambda document: document.update(state={"import": "os"}), "unknown kind"),
    ],
)
def test_a_manifest_that_asks_too_much_is_refused(change, message):
    write_state("a.h5", {"x": torch.arange(5)})
    rewrite_manifest("a.h5", change)
    with pytest.raises(FileError, match=f"a.h5.*{message}"):
        read_state("a.h5")


def test_version_1_opens_for_ever():
    model = kt.load_model(Path(__file__).with_name("version_1.h5"))
    assert [type(layer).__name__ for layer in model.module] == ["Linear", "BatchNorm1d", "ReLU", "Dropout", "Linear"]
    assert (type(model.optimizer).__name__, model.optimizer.iterations, model.optimizer.beta_1) == ("Adam", 3, 0.8)
    x, y = np.array([[1.0, 2.0], [-1.0, 0.5]]), np.array([1.0, 0.0])
    np.testing.assert_allclose(model.predict(x, verbose=0).ravel(), [-0.3869936, -0.6502686], rtol=1e-5)
    assert model.evaluate(x, y, verbose=0, return_dict=True).keys() == {"loss", "mae"}
    model.fit(x, y, verbose=0)
    assert model.optimizer.iterations == 4
