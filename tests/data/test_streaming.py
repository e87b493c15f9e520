"""Files that are larger than the window that holds them."""

import threading
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt
from kerastorch import data
from kerastorch.data import disk


def in_hdf5(array, **options):
    return h5py.File(f"{id(array)}", "w", driver="core", backing_store=False).create_dataset("x", data=array, **options)


def one_pass(stream):
    batches = list(stream.batches())
    assert all(torch.equal(x[:, 0], y) for x, y, _ in batches)
    return [y.tolist() for _, y, _ in batches]


@given(
    rows=st.integers(30, 400),
    size=st.integers(1, 9),
    chunk=st.integers(1, 20),
    window=st.integers(1, 200),
    shuffle=st.booleans(),
    join=st.booleans(),
)
def test_each_row_comes_once_a_pass_and_any_position_resumes(rows, size, chunk, window, shuffle, join):
    y = np.arange(rows)
    x = in_hdf5(np.stack([y, y], 1), chunks=(chunk, 1))
    with pytest.MonkeyPatch.context() as patch, x.file:
        patch.setattr(disk, "WINDOW_BYTES", window * 24)
        _, held_out = data.split_validation(x, y, None, 0.9)
        stream = data.open_stream(*held_out, batch_size=size, shuffle=shuffle)
        stream.join_single_row = join
        first, second = one_pass(stream), one_pass(stream)
        assert (first != second) == shuffle
        assert (sorted(sum(first, [])) if shuffle else sum(first, [])) == held_out[1].tolist()
        assert {len(batch) for batch in first[:-1]} == {size}
        stream.load_state_dict(stream.state_dict() | {"passes": 1, "position": len(second) // 2})
        assert one_pass(stream) == second[len(second) // 2 :]


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memmap_streams_in_bounded_memory_and_keeps_its_edits(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(disk, "WINDOW_BYTES", 100_000)
    np.save(tmp_path / "x.npy", np.ones((4000, 250), "float32"))
    x = np.load(tmp_path / "x.npy", mmap_mode=mode)
    if mode != "r":
        x[:] = 2
    stream = data.open_stream(x, shuffle=True)
    stream.peek()
    tracemalloc.start()
    total = sum(batch[0].sum().item() for batch in stream.batches())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == x.size * (1 if mode == "r" else 2)
    assert peak < x.nbytes / 8


def test_closing_mid_pass_ends_the_reading_thread(monkeypatch):
    monkeypatch.setattr(disk, "WINDOW_BYTES", 1000)
    stream = data.open_stream(in_hdf5(np.zeros((1000, 4))))
    next(stream.batches())
    assert any("kerastorch-read" in thread.name for thread in threading.enumerate())
    stream.close()
    assert not any("kerastorch-read" in thread.name for thread in threading.enumerate())


def test_a_file_sorted_by_label_trains_as_well_as_shuffled_memory(monkeypatch):
    x, y = load_digits(return_X_y=True)
    order = np.argsort(y, kind="stable")
    x, y = (x[order] / 16).astype("float32"), y[order]
    monkeypatch.setattr(disk, "WINDOW_BYTES", x.nbytes // 10)

    def loss_after(inputs, shuffle, seed):
        kt.utils.set_random_seed(seed)
        model = kt.Model(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)))
        model.compile(kt.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        model.fit(inputs, y, epochs=2, shuffle=shuffle, verbose=0)
        return model.evaluate(x, y, verbose=0)

    in_memory, on_disk, unshuffled = (
        np.mean([loss_after(inputs, shuffle, seed) for seed in range(8)])
        for inputs, shuffle in ((x, True), (in_hdf5(x, chunks=(16, 64)), True), (x, False))
    )
    assert on_disk < 1.15 * in_memory < unshuffled / 3
