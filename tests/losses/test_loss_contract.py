"""Every loss against live Keras, and the promises that every loss keeps."""

import inspect

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kerastorch as kt
from kerastorch.losses.functions import CLASSES
from kerastorch.utils.config import deserialize, serialize

ROWS = 12


def make(kind, shape=(ROWS, 4)):
    """Targets and outputs, as float32 arrays."""
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=shape), rng.integers(0, shape[-1], shape[:-1])
    softmax = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    bits, one_hot = rng.integers(0, 2, shape), np.eye(shape[-1])[labels]
    pair = {
        "real": (rng.normal(size=shape), scores),
        "positive": (rng.random(shape) * 3, np.exp(scores)),
        "bits": (bits, 1 / (1 + np.exp(-scores))),
        "bits, scores": (bits, scores),
        "signs": (2 * bits - 1, scores),
        "one-hot": (one_hot, softmax),
        "one-hot, scores": (one_hot, scores),
        "labels": (labels, softmax),
        "labels, scores": (labels, scores),
        "embeddings": (labels, scores / np.linalg.norm(scores, axis=-1, keepdims=True)),
        "sequences": (np.sort(rng.integers(0, 4, (ROWS, 3)))[:, ::-1], rng.normal(size=(ROWS, 8, 4))),
    }[kind]
    return [np.ascontiguousarray(part, "float32") for part in pair]


CASES = [
    ("MeanSquaredError", "real", {}),
    ("MeanAbsoluteError", "real", {}),
    ("MeanAbsolutePercentageError", "real", {}),
    ("MeanSquaredLogarithmicError", "real", {}),
    ("Huber", "real", {"delta": 0.7}),
    ("LogCosh", "real", {}),
    ("Poisson", "positive", {}),
    ("CosineSimilarity", "real", {}),
    ("Hinge", "bits, scores", {}),
    ("Hinge", "signs", {}),
    ("SquaredHinge", "signs", {}),
    ("CategoricalHinge", "one-hot, scores", {}),
    ("BinaryCrossentropy", "bits", {}),
    ("BinaryCrossentropy", "bits, scores", {"from_logits": True, "label_smoothing": 0.2}),
    ("BinaryFocalCrossentropy", "bits", {"gamma": 0.5, "label_smoothing": 0.1}),
    ("BinaryFocalCrossentropy", "bits, scores", {"from_logits": True, "apply_class_balancing": True}),
    ("CategoricalCrossentropy", "one-hot", {"label_smoothing": 0.1}),
    ("CategoricalCrossentropy", "one-hot, scores", {"from_logits": True}),
    ("CategoricalFocalCrossentropy", "one-hot", {"alpha": [0.1, 0.2, 0.3, 0.4], "label_smoothing": 0.1}),
    ("CategoricalFocalCrossentropy", "one-hot, scores", {"from_logits": True}),
    ("SparseCategoricalCrossentropy", "labels", {}),
    ("SparseCategoricalCrossentropy", "labels", {"ignore_class": 1, "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "labels, scores", {"from_logits": True, "label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "labels, scores", {"from_logits": True, "ignore_class": 0}),
    ("SparseCategoricalFocalCrossentropy", "labels", {"alpha": [0.1, 0.2, 0.3, 0.4], "ignore_class": 2}),
    ("SparseCategoricalFocalCrossentropy", "labels, scores", {"from_logits": True}),
    ("CategoricalGeneralizedCrossEntropy", "labels", {"q": 0.3}),
    ("KLDivergence", "one-hot", {}),
    ("Dice", "bits", {"axis": -1}),
    ("Dice", "bits", {}),
    ("Tversky", "bits", {"alpha": 0.3, "beta": 0.7, "axis": -1}),
    ("Tversky", "bits", {}),
    ("Circle", "embeddings", {"gamma": 20.0}),
    ("CTC", "sequences", {}),
]
IDS = [f"{name}-{kind}-{'-'.join(options)}" for name, kind, options in CASES]
every_loss = pytest.mark.parametrize(("name", "kind", "options"), CASES, ids=IDS)


def close(ours, theirs):
    ours, theirs = (torch.as_tensor(value).detach().numpy() for value in (ours, theirs))
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_the_cases_cover_keras():
    classes = {name for name, member in vars(keras.losses).items() if isinstance(member, type)} - {"Loss", "Reduction"}
    functions = {name for name, member in vars(keras.losses).items() if inspect.isfunction(member)}
    assert classes == {name for name, _, _ in CASES} and len(classes) == 23
    assert functions - {"serialize", "deserialize"} <= set(kt.losses.__all__)


@every_loss
@pytest.mark.filterwarnings("ignore:.*weights only scale it")
def test_values_match_keras(name, kind, options):
    for shape in [(ROWS, 4)] if name in ("Circle", "CTC") else [(ROWS, 4), (ROWS, 3, 4)]:
        y_true, y_pred = make(kind, shape)
        weights = np.random.rand(*shape[:-1]).astype("float32")
        for reduction in ("sum_over_batch_size", "mean_with_sample_weight", "sum", None):
            ours, theirs = (getattr(lib.losses, name)(reduction=reduction, **options) for lib in (kt, keras))
            assert ours.name == theirs.name
            close(ours(y_true, y_pred), theirs(y_true, y_pred))
            close(ours(y_true, y_pred, weights), theirs(y_true, y_pred, weights))


@every_loss
def test_gradients_match_keras(name, kind, options):
    y_true, y_pred = (torch.tensor(part) for part in make(kind))
    bound = getattr(kt.losses, name)(**options).settle(y_true, y_pred, kt.losses.OutputInfo(assumed=True))
    y_pred.requires_grad_()
    ours, theirs = bound(y_true, y_pred)[0], getattr(keras.losses, name)(**options)(y_true, y_pred)
    close(ours, theirs)
    np.testing.assert_allclose(*(torch.autograd.grad(v, y_pred)[0] for v in (ours, theirs)), rtol=1e-4, atol=1e-5)


@every_loss
def test_function_forms_and_signatures_match_keras(name, kind, options):
    (function,) = (function for function, loss in CLASSES.items() if loss.__name__ == name)
    theirs, (y_true, y_pred) = getattr(keras.losses, function.__name__), make(kind)
    close(function(y_true, y_pred, **options), theirs(torch.tensor(y_true), torch.tensor(y_pred), **options))
    for ours, reference in ((function, theirs), (getattr(kt.losses, name), getattr(keras.losses, name))):
        expected = list(inspect.signature(reference.__init__ if ours is not function else reference).parameters)
        expected = [parameter for parameter in expected if parameter != "self"]
        assert (
            list(inspect.signature(ours.__init__ if ours is not function else ours).parameters)[ours is not function :][
                : len(expected)
            ]
            == expected
        )
    assert type(kt.losses.get(function.__name__)) is type(kt.losses.get(function)) is type(kt.losses.get(name))


@every_loss
def test_config_round_trip(name, kind, options):
    loss = getattr(kt.losses, name)(reduction="sum", **options)
    again = deserialize(serialize(loss), {("kerastorch.losses", name): type(loss)}, {})
    close(again(*make(kind)), loss(*make(kind)))


@given(cuts=st.sets(st.integers(1, ROWS - 1), min_size=1), weighted=st.booleans(), data=st.data())
def test_results_do_not_depend_on_batch_size(cuts, weighted, data):
    reduction = data.draw(st.sampled_from(["mean", "mean_with_sample_weight", "sum"]))
    for name, kind, options in CASES:
        loss = getattr(kt.losses, name)(reduction=reduction, **options)
        if loss.compares_rows and name != "CTC":
            continue
        y_true, y_pred = (torch.tensor(part) for part in make(kind))
        weights = torch.linspace(0, 2, ROWS)
        bound = loss.settle(y_true, y_pred, kt.losses.OutputInfo(assumed=True))
        batches = zip(*(part.tensor_split(sorted(cuts)) for part in (y_true, y_pred, weights)), strict=True)
        parts = [bound(y, p, w if weighted else None) for y, p, w in batches]
        epoch = sum(value * count for value, count in parts) / sum(count for _, count in parts)
        close(epoch, bound(y_true, y_pred, weights if weighted else None)[0])


@pytest.mark.parametrize("shapes", [((5,), (5, 1)), ((5, 1), (5,)), ((5,), (5,)), ((5, 3), (5, 3, 1))])
def test_function_forms_keep_keras_shapes(shapes):
    y_true, y_pred = (torch.rand(shape) for shape in shapes)
    close(kt.losses.mean_squared_error(y_true, y_pred), keras.losses.mean_squared_error(y_true, y_pred))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("L1", {}),
        ("L2", {"l2": 0.3}),
        ("L1L2", {"l1": 0.1, "l2": 0.2}),
        ("L1L2", {}),
        ("OrthogonalRegularizer", {}),
        ("OrthogonalRegularizer", {"mode": "columns"}),
    ],
)
def test_regularizers_match_keras(name, options):
    weight = torch.randn(5, 3)
    close(getattr(kt.regularizers, name)(**options)(weight), getattr(keras.regularizers, name)(**options)(weight))


def test_regularizers_refuse_bad_input():
    with pytest.raises(ValueError, match="not negative"):
        kt.regularizers.L2(-1)
    with pytest.raises(ValueError, match="Did you mean 'l1_l2'"):
        kt.regularizers.get("l1_l3")
    assert kt.regularizers.L2(1.0)(torch.full((100_000,), 2.0, dtype=torch.float16)) == 400_000
