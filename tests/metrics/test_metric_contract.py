"""Every metric against live Keras, and the promises that every metric keeps."""

import inspect

import keras
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import kerastorch as kt
from kerastorch.utils.config import deserialize, serialize

ROWS, CLASSES = 48, 4


def make(kind):
    rng = np.random.default_rng(1)
    labels, bits = rng.integers(0, CLASSES, ROWS), rng.integers(0, 2, (ROWS, CLASSES))
    one_hot, noise = np.eye(CLASSES)[labels], rng.normal(size=(ROWS, CLASSES))
    softmax = np.exp(noise + one_hot) / np.exp(noise + one_hot).sum(1, keepdims=True)
    pair = {
        "values": (noise,),
        "real": (noise, noise + rng.normal(size=noise.shape)),
        "positive": (np.exp(noise), rng.random(noise.shape)),
        "bits": (bits, 1 / (1 + np.exp(-noise - 2 * bits + 1))),
        "bits, scores": (bits, noise + bits),
        "column": (bits[:, :1], np.clip(np.round(0.3 * noise[:, :1] + 0.3 + 0.4 * bits[:, :1], 1), 0, 1)),
        "one-hot": (one_hot, softmax),
        "labels": (labels, softmax),
        "labels, labels": (labels, softmax.argmax(1)),
        "labels, ranking": (labels, np.argsort(-softmax)),
    }[kind]
    return [torch.tensor(part, dtype=torch.float32) for part in pair]


def squared_difference(y_true, y_pred, scale=1):
    return scale * (y_true - y_pred) ** 2


COUNTS = ("TruePositives", "FalsePositives", "TrueNegatives", "FalseNegatives")
PLAIN = ("MeanSquaredError", "MeanAbsoluteError", "MeanAbsolutePercentageError", "RootMeanSquaredError", "LogCoshError")
CASES = [
    *[(name, "real", {}) for name in (*PLAIN, "CosineSimilarity", "PearsonCorrelation", "ConcordanceCorrelation")],
    *[(name, "positive", {}) for name in ("MeanSquaredLogarithmicError", "Poisson")],
    *[(name, "bits, scores", {}) for name in ("Hinge", "SquaredHinge")],
    *[(name, "one-hot", {}) for name in ("CategoricalHinge", "KLDivergence", "CategoricalAccuracy", "F1Score")],
    *[(name, "bits", {}) for name in (*COUNTS, "Precision", "Recall", "AUC", "BinaryAccuracy", "BinaryCrossentropy")],
    *[(name, "column", {"thresholds": [0.7, 0.2, 0.5]}) for name in (*COUNTS, "Precision", "Recall")],
    *[(name, "one-hot", {"top_k": 2}) for name in ("Precision", "Recall")],
    *[
        ("AUC", "bits", {"curve": curve, "summation_method": method})
        for curve in ("PR", "PRGAIN")
        for method in ("interpolation", "minoring", "majoring")
    ],
    *[("F1Score", "bits", {"average": average, "threshold": 0.4}) for average in ("micro", "macro", "weighted")],
    *[("R2Score", "real", {"class_aggregation": how}) for how in (None, "variance_weighted_average")],
    ("R2Score", "real", {"num_regressors": 3}),
    ("Mean", "values", {}),
    ("Sum", "values", {}),
    ("MeanMetricWrapper", "real", {"fn": squared_difference, "name": "wrapped", "scale": 2}),
    ("Accuracy", "labels, labels", {}),
    ("BinaryAccuracy", "bits, scores", {"threshold": 0.0}),
    ("BinaryAccuracy", "column", {"threshold": 0.7}),
    ("SparseCategoricalAccuracy", "labels", {}),
    ("TopKCategoricalAccuracy", "one-hot", {"k": 2}),
    ("SparseTopKCategoricalAccuracy", "labels", {"k": 2}),
    ("SparseTopKCategoricalAccuracy", "labels, ranking", {"k": 2, "from_sorted_ids": True}),
    ("BinaryCrossentropy", "bits, scores", {"from_logits": True, "label_smoothing": 0.1}),
    ("CategoricalCrossentropy", "one-hot", {"label_smoothing": 0.1}),
    ("SparseCategoricalCrossentropy", "labels", {}),
    ("Precision", "one-hot", {"class_id": 2, "thresholds": 0.3}),
    ("Recall", "one-hot", {"class_id": 1, "top_k": 2, "thresholds": [0.2, 0.4]}),
    ("AUC", "column", {"num_thresholds": 11}),
    ("AUC", "column", {"thresholds": [0.6, 0.25]}),
    ("AUC", "bits, scores", {"from_logits": True}),
    ("AUC", "bits", {"label_weights": [1, 2, 3, 0]}),
    ("AUC", "bits", {"multi_label": True, "label_weights": [1, 2, 3, 0], "thresholds": [0.2, 0.3, 0.6]}),
    ("PrecisionAtRecall", "bits", {"recall": 0.8}),
    ("RecallAtPrecision", "bits", {"precision": 0.8, "class_id": 1}),
    ("SensitivityAtSpecificity", "bits", {"specificity": 0.8, "num_thresholds": 20}),
    ("SpecificityAtSensitivity", "bits", {"sensitivity": 0.8}),
    ("FBetaScore", "one-hot", {"beta": 2.0, "average": "macro"}),
    ("IoU", "labels, labels", {"num_classes": CLASSES, "target_class_ids": [1, 3], "ignore_class": 0}),
    ("MeanIoU", "labels", {"num_classes": CLASSES, "sparse_y_pred": False}),
    ("MeanIoU", "labels, labels", {"num_classes": CLASSES + 2}),
    ("OneHotIoU", "one-hot", {"num_classes": CLASSES, "target_class_ids": [0, 2]}),
    ("OneHotMeanIoU", "one-hot", {"num_classes": CLASSES}),
    ("BinaryIoU", "column", {"threshold": 0.6}),
]
IDS = [f"{name}-{kind}-{'-'.join(options)}" for name, kind, options in CASES]
every_metric = pytest.mark.parametrize(("name", "kind", "options"), CASES, ids=IDS)


def build(name, options):
    return getattr(kt.metrics, name)(**options)


def close(ours, theirs):
    ours, theirs = (torch.as_tensor(value).detach().numpy() for value in (ours, theirs))
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_the_cases_cover_keras():
    classes = {name for name, member in vars(keras.metrics).items() if isinstance(member, type)} - {"Metric"}
    functions = {name for name, member in vars(keras.metrics).items() if inspect.isfunction(member)}
    assert classes == {name for name, _, _ in CASES} and len(classes) == 45
    assert functions - {"serialize", "deserialize"} <= set(kt.metrics.__all__)


@every_metric
@pytest.mark.parametrize("weighted", [False, True])
def test_values_match_keras(name, kind, options, weighted):
    keras.utils.clear_session(free_memory=False)
    ours, theirs = build(name, options), getattr(keras.metrics, name)(**options)
    # Keras truncates the weights of an IoU to whole numbers.
    weights = torch.randint(0, 4, (ROWS,)) if "IoU" in name else torch.rand(ROWS)
    for *batch, w in zip(*(part.split(30) for part in (*make(kind), weights)), strict=True):
        ours.update_state(*(part.numpy() for part in batch), sample_weight=w.numpy() if weighted else None)
        theirs.update_state(*batch, sample_weight=w if weighted else None)
    close(ours.result(), theirs.result())
    assert ours.name == theirs.name
    assert ours.direction == getattr(theirs, "_direction", ours.direction)
    expected = list(inspect.signature(type(theirs).__init__).parameters)
    assert list(inspect.signature(type(ours).__init__).parameters)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("binary_accuracy", "bits"),
        ("categorical_accuracy", "one-hot"),
        ("sparse_categorical_accuracy", "labels"),
        ("top_k_categorical_accuracy", "one-hot"),
        ("sparse_top_k_categorical_accuracy", "labels"),
        ("pearson_correlation", "real"),
        ("concordance_correlation", "real"),
    ],
)
def test_function_forms_match_keras(name, kind):
    options = {"k": 2} if "top_k" in name else {}
    close(getattr(kt.metrics, name)(*make(kind), **options), getattr(keras.metrics, name)(*make(kind), **options))
    assert kt.metrics.get(getattr(kt.metrics, name)).additive


def test_every_name_that_keras_takes_is_known():
    from keras.src.metrics import ALL_OBJECTS_DICT

    for name, kind in ALL_OBJECTS_DICT.items():
        parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
        if kind.__name__ not in ("Metric", "Mean", "Sum") and parameters[0].default is not inspect.Parameter.empty:
            assert kt.metrics.get(name).name == name


@settings(max_examples=8)
@given(cuts=st.sets(st.integers(1, ROWS - 1), min_size=1, max_size=5), weighted=st.booleans())
def test_results_do_not_depend_on_batches_or_processes(cuts, weighted):
    for name, kind, options in CASES:
        columns = [*make(kind), *([torch.linspace(0, 2, ROWS)] if weighted else [])]
        batched, merged, states = build(name, options), build(name, options), [build(name, options).state_dict()]
        for batch in zip(*(part.tensor_split(sorted(cuts)) for part in columns), strict=True):
            process = build(name, options)
            batched.update_state(*batch), process.update_state(*batch)
            states.append(process.state_dict())
        merged.merge_state_dicts(states)
        whole = build(name, options)(*columns)
        close(batched.result(), whole), close(merged.result(), whole)


@every_metric
def test_state_is_saved_and_reset(name, kind, options):
    metric = build(name, options)
    assert all(value.isfinite() for value in metric.logs().values())
    result = metric(*make(kind))
    assert kt.metrics.source_of(result) is metric
    known = {("kerastorch.metrics", name): type(metric)}
    again = deserialize(serialize(metric), known, {"squared_difference": squared_difference})
    again.load_state_dict(metric.state_dict())
    tensors = [variable.data_ptr() for variable in metric.variables]
    metric.reset_state()
    assert not any(variable.any() for variable in metric.variables)
    close(again.result(), result), close(metric(*make(kind)), result)
    assert tensors == [variable.data_ptr() for variable in metric.variables]


@every_metric
def test_additive_updates_can_be_traced(name, kind, options):
    metric, batch = build(name, options), make(kind)
    if name in ("Mean", "Sum", "MeanMetricWrapper"):
        assert not metric.additive
        return
    first = [part[:24] for part in (*batch, torch.rand(ROWS))]
    second = [part[24:] for part in (*batch, torch.rand(ROWS))]
    update = metric.settle(*first[:2], kt.losses.OutputInfo(assumed=True))
    graph = make_fx(lambda y_true, y_pred, weights: update(y_true, y_pred, weights))(*first)
    metric.reset_state()
    graph(*second)
    assert metric.additive
    close(metric.result(), build(name, options)(*second))
