"""A stream that loads a saved position goes on exactly as the one that saved it."""

import copy
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, TensorDataset

import kerastorch as kt
from kerastorch import data
from kerastorch.utils.randomness import get_random_state, set_random_state

ROWS = 11


class Augmented(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


class OwnNoise(Augmented):
    def __init__(self):
        self.generators = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def __getitem__(self, index):
        return torch.tensor([index, *(generator.random() for generator in self.generators)])


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        rows = list(range(ROWS))
        while rows:
            yield torch.tensor([rows.pop(torch.randint(len(rows), ())), np.random.rand()])


class LazySampler:
    def __iter__(self):
        return (int(torch.randint(ROWS, ())) for _ in range(ROWS))


class Reshuffled(kt.utils.PyDataset):
    def __init__(self):
        self.order = np.arange(ROWS)

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.order[4 * index : 4 * index + 4] + np.random.rand()

    def on_epoch_end(self):
        np.random.shuffle(self.order)


SOURCES = {
    "arrays": lambda: (np.arange(ROWS), {}),
    "Dataset": lambda: (Augmented(), {}),
    "unshuffled Dataset": lambda: (Augmented(), {"shuffle": False}),
    "Dataset with generators": lambda: (OwnNoise(), {}),
    "Dataset with workers": lambda: (Augmented(), {"loader_options": {"num_workers": 1, "persistent_workers": True}}),
    "IterableDataset": lambda: (ShuffleBuffer(), {}),
    "PyDataset": lambda: (Reshuffled(), {}),
    "loader": lambda: (DataLoader(Augmented(), 4, shuffle=True), {}),
    "tensor loader": lambda: (DataLoader(TensorDataset(torch.arange(ROWS)), 4, shuffle=True), {}),
    "loader with workers": lambda: (DataLoader(Augmented(), 4, shuffle=True, num_workers=2), {}),
    "loader with generators": lambda: (DataLoader(OwnNoise(), 4, True, generator=torch.Generator()), {}),
    "lazy sampler": lambda: (DataLoader(Augmented(), 4, sampler=LazySampler()), {}),
    "DistributedSampler": lambda: (DataLoader(Augmented(), 4, sampler=DistributedSampler(Augmented(), 1, 0)), {}),
}


def start(make, seed=0):
    kt.utils.set_random_seed(seed)
    source, options = make()
    stream = data.open_stream(source, **{"batch_size": 4, "shuffle": True} | options)
    stream.peek()
    return stream


def train(stream, passes=2):
    """What each step sees, with a draw that stands for dropout, and the state after each step and each pass."""
    while stream.passes < passes:
        for batch in itertools.chain(stream.batches(), [None]):
            seen = batch is not None and (data.unpack_batch(batch)[0].tolist(), torch.rand(()).item())
            yield seen, copy.deepcopy((stream.state_dict(), get_random_state()))


@pytest.mark.filterwarnings("error:Resuming")
@pytest.mark.parametrize("name", SOURCES)
def test_resuming_is_exact_at_every_position(name):
    passes = 2 if "workers" in name else 3
    seen, states = zip(*train(start(SOURCES[name]), passes), strict=True)
    assert seen[:3] != seen[4:7]
    for position in (1, 3, 4) if "workers" in name else range(len(states)):
        stream = start(SOURCES[name], seed=1)
        stream.load_state_dict(states[position][0])
        set_random_state(states[position][1])
        assert tuple(step for step, _ in train(stream, passes)) == seen[position + 1 :], position


def test_augmentation_does_not_depend_on_the_workers():
    alone, helped = ([step for step, _ in train(start(SOURCES[name]))] for name in ("Dataset", "Dataset with workers"))
    assert alone == helped


@pytest.mark.parametrize("name", [name for name in SOURCES if "workers" not in name])
def test_peeking_draws_nothing(name):
    stream = data.open_stream(SOURCES[name]()[0])
    stream.peek()
    drawn = torch.rand(()).item(), np.random.rand(), random.random()
    kt.utils.set_random_seed(0)
    if name == "PyDataset":
        data.open_stream(Reshuffled())
    assert drawn == (torch.rand(()).item(), np.random.rand(), random.random())


def test_a_position_in_other_data_is_refused():
    for make in (np.arange, lambda rows: DataLoader(range(rows), 4)):
        with pytest.raises(ValueError, match="different data.*10 rows.*11 rows"):
            data.open_stream(make(11)).load_state_dict(data.open_stream(make(10)).state_dict())


def test_a_generator_says_once_that_it_cannot_be_resumed():
    stream = data.open_stream(iter([np.zeros(2)]))
    with pytest.warns(UserWarning, match="cannot be exact: a generator") as caught:
        stream.load_state_dict(stream.state_dict())
    assert len(caught) == 1


def test_persistent_workers_warn_but_still_resume_in_the_same_order():
    def make():
        return DataLoader(torch.arange(ROWS), 4, shuffle=True, num_workers=1, persistent_workers=True), {}

    with pytest.warns(UserWarning, match="persistent workers") as caught:
        seen, states = zip(*train(start(make)), strict=True)
    assert len(caught) == 1
    stream = start(make)
    with warnings.catch_warnings(action="ignore"):
        stream.load_state_dict(states[4][0])
        set_random_state(states[4][1])
        assert tuple(step for step, _ in train(stream)) == seen[5:]


def test_a_replay_that_goes_another_way_warns():
    calls = itertools.count()

    class Drifting:
        def __iter__(self):
            return iter(np.full((3, 2), next(calls)))

    stream = data.open_stream(Drifting())
    next(stream.batches())
    stream.load_state_dict(stream.state_dict())
    with pytest.warns(UserWarning, match="did not repeat its batches"):
        next(stream.batches())


def test_rewinding_restarts_what_can_restart_and_continues_a_generator():
    for source, expected in ((np.arange(9), [0, 0]), (iter(np.arange(9).reshape(9, 1)), [0, 1])):
        stream, firsts = data.open_stream(source, batch_size=1, purpose="evaluate"), []
        for _ in range(2):
            stream.rewind()
            firsts.append(data.unpack_batch(next(stream.batches()))[0].item())
        assert firsts == expected


VALIDATION = {
    "persistent workers": lambda: DataLoader(Augmented(), 4, num_workers=1, persistent_workers=True),
    "IterableDataset": ShuffleBuffer,
}


@pytest.mark.parametrize(
    ("name", "validation"),
    [*((name, "IterableDataset") for name in SOURCES if "workers" not in name), ("arrays", "persistent workers")],
)
def test_a_fit_that_fails_mid_epoch_resumes_to_the_same_weights(name, validation, tmp_path):
    class Summing(kt.Model):
        def prepare_batch(self, batch):
            x = data.unpack_batch(batch)[0].float()
            x = x.reshape(len(x), -1).sum(1, keepdim=True)
            return x, x, None

    def run(folder, stop=None):
        kt.utils.set_random_seed(0)
        model = Summing(torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)), "cpu")
        model.compile("adam", "mse")

        def fail(batch, logs):
            if model.optimizer.iterations == stop:
                raise TimeoutError

        callbacks = [kt.callbacks.BackupAndRestore(tmp_path / folder, 1)]
        callbacks.append(kt.callbacks.LambdaCallback(on_train_batch_end=fail))
        source, options = SOURCES[name]()
        history = model.fit(source, None, 4, 3, 0, callbacks, validation_data=VALIDATION[validation](), **options)
        return model.get_weights(), history.history["loss" if "workers" in validation else "val_loss"]

    with pytest.raises(TimeoutError):
        run("stopped", 5)
    np.testing.assert_equal(run("stopped"), run("whole"))
