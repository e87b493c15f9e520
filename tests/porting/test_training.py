"""Compile settings and optimizer state come along, so fit continues as it would in Keras."""

import copy

import keras
import numpy as np
import pytest
import torch
from keras import layers as L
from keras import optimizers as K

import kerastorch as kt
from tests.porting.harness import assert_close, example, quiet, stack

OPTIMIZERS = {
    "adam": lambda: K.Adam(K.schedules.ExponentialDecay(0.05, 2, 0.5), amsgrad=True, global_clipnorm=0.5),
    "ema_and_accumulation": lambda: K.AdamW(0.05, use_ema=True, ema_momentum=0.5, gradient_accumulation_steps=2),
    "rmsprop": lambda: K.RMSprop(0.01, momentum=0.5, centered=True),
    "nadam": lambda: K.Nadam(0.05),
    "sgd": lambda: K.SGD(K.schedules.InverseTimeDecay(0.5, 1, 0.5)),
}
MORE = {name: lambda name=name: getattr(K, name)(0.05) for name in ("Adamax", "Adagrad", "Adadelta", "Lion", "Ftrl")}


@pytest.mark.parametrize("name", [*OPTIMIZERS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE)])
def test_fit_retraces_keras(name, tmp_path):
    layers = [L.Conv1D(3, 2, use_bias=False), L.BatchNormalization(), L.GRU(2), L.Dense(3, trainable=False)]
    model = stack((4, 2), *layers, L.Dense(3, "softmax", kernel_regularizer="l2"))
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, name="top2")]
    model.compile((OPTIMIZERS | MORE)[name](), "sparse_categorical_crossentropy", metrics=metrics)
    x, y = example(model, rows=12), np.arange(12) % 3
    with quiet():
        for _ in range(3):
            model.train_on_batch(x, y)
        kt.from_keras(model).save(tmp_path / "ours.h5")
        ported = kt.load_model(tmp_path / "ours.h5")
        # One more step closes the window of accumulation, which an epoch's end would otherwise cut short.
        for trainer in (model, ported):
            trainer.train_on_batch(x, y)
        want, got = (m.fit(x, y, batch_size=6, epochs=2, shuffle=False, verbose=0).history for m in (model, ported))
        assert got.keys() == want.keys()
        assert_close(got, want, 1e-4)
        assert_close(ported.predict(x, verbose=0), model.predict(x, verbose=0), 1e-4)


def test_masked_steps_count_for_neither_loss_nor_metrics():
    layers = [L.Embedding(5, 3, mask_zero=True), L.Dense(4, "softmax")]
    model = stack((4,), *layers, dtype="int32")
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], weighted_metrics=["accuracy"])
    x, y, weights = example(model, rows=8), np.arange(32).reshape(8, 4) % 3, np.arange(32.0).reshape(8, 4)
    with quiet():
        ported = kt.from_keras(model)
        for sample_weight in (None, weights):
            want, got = (m.fit(x, y, epochs=3, sample_weight=sample_weight, verbose=0).history for m in (model, ported))
            assert_close(got, want)
    whole = ported.evaluate(x, y, verbose=0)
    assert ported.evaluate(x, y, batch_size=3, verbose=0) == pytest.approx(whole)


def test_several_outputs_keep_their_names_losses_and_weights():
    a, b = keras.Input((3,), name="user id"), keras.Input((1,), name="age")
    hidden = L.Concatenate()([a, b])
    model = keras.Model([a, b], [L.Dense(1, name="z")(hidden), L.Dense(1, "sigmoid", name="click")(hidden)])
    losses = {"z": keras.losses.Huber(0.2), "click": "binary_crossentropy"}
    model.compile("adam", losses, {"z": 0.5, "click": 2.0}, {"z": ["mae"], "click": [keras.metrics.AUC(name="auc")]})
    x, y = example(model, rows=8), {"z": np.ones((8, 1)), "click": np.arange(8.0)[:, None] % 2}
    with quiet():
        ported, want = kt.from_keras(model), model.evaluate(x, y, return_dict=True, verbose=0)
    for inputs in (x, {"age": x[1][:, 0], "user id": x[0]}):
        assert ported.evaluate(inputs, y, return_dict=True, verbose=0) == pytest.approx(want, rel=1e-5)
    with pytest.raises(ValueError, match="'age' is missing"):
        ported.predict({"user id": x[0], "aeg": x[1]}, verbose=0)
    with pytest.raises(ValueError, match=r"shape \(None, 3\), as in Keras"):
        ported.predict([x[0][:, :2], x[1]], verbose=0)


def test_classes_stay_last_where_the_shapes_tie():
    model = stack((3, 3), L.Dense(3))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    x, y = example(model), np.arange(12).reshape(4, 3) % 2
    with quiet():
        assert kt.from_keras(model).test_on_batch(x, y) == pytest.approx(model.test_on_batch(x, y), rel=1e-5)


def test_a_custom_loss_is_asked_for(tmp_path):
    def quartic(y_true, y_pred):
        return ((y_true - y_pred) ** 4).mean(-1)

    model = stack((2,), L.Dense(1))
    model.compile("sgd", quartic)
    with quiet():
        model.save(path := tmp_path / "model.keras")
    with pytest.warns(UserWarning, match=r"not compiled.*'quartic'.*custom_objects"):
        assert not kt.load_model(path).compiled
    assert not kt.load_model(path, compile=False).compiled
    x = example(model)
    got = kt.load_model(path, {"quartic": quartic}).evaluate(x, x[:, :1], verbose=0)
    assert got == pytest.approx(model.evaluate(x, x[:, :1], verbose=0))


def test_mixed_precision_comes_along_and_copies_are_independent():
    model = stack((2,), L.Dense(2, dtype="mixed_bfloat16", activity_regularizer="l1", kernel_regularizer="l2"))
    with quiet():
        ported = kt.from_keras(model)
    assert ported.precision == "mixed_bfloat16"
    ported.module(torch.ones(1, 2))
    twin = copy.deepcopy(ported.module)
    for parameter in twin.parameters():
        parameter.detach().zero_()
    assert twin.regularization_loss() == 0 < ported.module.regularization_loss()
