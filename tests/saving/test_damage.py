"""Whatever happens to a file, loading it gives the right weights or a clear error."""

import io
import multiprocessing
import random
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.saving import FileError
from kerastorch.saving.hdf5 import open_hdf5
from kerastorch.saving.hdf5_check import cap_memory


def new_model():
    return kt.Model(nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.Linear(24, 8)), device="cpu")


def same(first, second):
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def mutate(content, chance):
    damaged, at, length = bytearray(content), chance.randrange(len(content)), chance.choice([1, 4, 8, 64])
    match chance.choices(["flip", "noise", "fill", "move", "cut", "insert"], [10, 4, 4, 2, 1, 1])[0]:
        case "flip":
            damaged[at] ^= 1 << chance.randrange(8)
        case "noise":
            damaged[at : at + length] = chance.randbytes(length)
        case "fill":
            damaged[at : at + length] = chance.choice([b"\0", b"\xff"]) * length
        case "move":
            damaged[at : at + length] = content[at // 2 : at // 2 + length]
        case "cut":
            del damaged[at:]
        case "insert":
            damaged[at:at] = chance.randbytes(length)
    return bytes(damaged)


def under_caps(trial, count):
    """Run `trial(seed)` for each seed in a fork, with 1 GiB more memory in all and 30 seconds each."""

    def run():
        cap_memory(1 << 30)
        for seed in range(count):
            signal.alarm(30)
            trial(seed)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["model.h5", "weights.safetensors", "weights.pt"])
def test_seeded_mutations(name, count):
    source, target = new_model(), new_model()
    source.compile("adam", "mse")
    source.train_on_batch(np.random.rand(4, 24), np.random.rand(4, 8))
    {"h5": source.save, "safetensors": source.save_weights}.get(
        name.partition(".")[2], lambda path: torch.save(source.module.state_dict(), path)
    )(name)
    content, right, before = Path(name).read_bytes(), source.get_weights(), target.get_weights()

    def trial(seed):
        Path(name).write_bytes(mutate(content, random.Random(seed)))
        target.set_weights(before)
        try:
            (target.load if name == "model.h5" else target.load_weights)(name)
        except FileError as error:
            assert name in str(error) and same(target.get_weights(), before), seed
        else:
            assert same(target.get_weights(), right), seed

    under_caps(trial, count)


def old_style_file():
    """Like Keras's files: no checksums in its metadata, and strings in a heap, where libhdf5 is at its frailest."""
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs["config"] = "text" * 20
        file.create_group("layer").attrs["names"] = ["kernel", "bias"]
        file["layer"].create_dataset("kernel", data=np.ones((4, 4)), compression="gzip")
    return buffer.getvalue()


@pytest.mark.parametrize("count", [8, pytest.param(400, marks=pytest.mark.slow)])
def test_seeded_mutations_of_other_peoples_hdf5(count):
    content = old_style_file()

    def trial(seed):
        try:
            with open_hdf5(mutate(content, random.Random(seed)), "theirs.h5") as file:
                assert file.attrs["config"] is not None and len(file["layer"].attrs["names"]) >= 0
                file["layer/kernel"][()]
        except FileError as error:
            assert "theirs.h5" in str(error)

    under_caps(trial, count)


def test_metadata_on_which_libhdf5_loops_or_fails_is_refused():
    content = bytearray(old_style_file())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = bytes(16)  # Free space of length 0: the heap's reader never advances.
    with pytest.raises(FileError, match="damaged"), open_hdf5(bytes(content)):
        pass


def test_a_flipped_bit_names_the_tensor():
    model = new_model()
    model.save_weights("a.h5")
    content = bytearray(Path("a.h5").read_bytes())
    content[content.index(model.module[2].weight.detach().numpy().tobytes()) + 9] ^= 1
    Path("a.h5").write_bytes(content)
    with pytest.raises(FileError, match=r"a\.h5.*2\.weight.*checksum"):
        model.load_weights("a.h5")


@pytest.mark.parametrize("keep", [0, 5, 300, 900, -1])
def test_a_truncated_file_is_refused(keep):
    new_model().save("a.h5")
    Path("a.h5").write_bytes(Path("a.h5").read_bytes()[:keep])
    with pytest.raises(FileError, match=r"a\.h5.*(truncated|damaged)"):
        new_model().load_weights("a.h5")


def virtual(file):
    layout = h5py.VirtualLayout((4,), "u1")
    layout[:] = h5py.VirtualSource("other.h5", "data", (4,))
    file.create_virtual_dataset("data", layout)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda file: file.update(data=h5py.ExternalLink("other.h5", "data")), "external link"),
        (lambda file: file.update(data=h5py.SoftLink("/manifest")), "soft or external link"),
        (lambda file: file.create_dataset("data", (4,), "u1", external=[("other.bin", 0, 4)]), "external storage"),
        (virtual, "virtual dataset"),
        (lambda file: file.create_dataset("data", (1 << 40,), "u1", chunks=(1 << 20,)), "size limit"),
        (lambda file: [file.create_dataset(str(i), (1 << 24,), "u1") for i in range(8)], "size limit"),
        (lambda file: file.create_group("/".join("a" * 70)), "64 levels"),
        (lambda file: file.create_group("a").update(loop=file["/"]), "one group twice"),
        (lambda file: None, "kerastorch did not write it"),
    ],
)
def test_hdf5_features_that_can_hurt_are_refused(add, message):
    new_model().save("a.h5")
    with h5py.File("a.h5", "r+") as file:
        del file["data"]
        add(file)
    with pytest.raises(FileError, match=rf"a\.h5.*{message}"):
        new_model().load("a.h5")
