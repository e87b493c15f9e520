import keras
import pytest
from keras import layers

import kerastorch as kt


@pytest.mark.parametrize("functional", [False, True])
def test_freezing_by_place_freezes_what_it_does_in_keras(functional):
    inner = keras.Sequential([layers.Dense(2), layers.Dense(2)])
    stack = [layers.SeparableConv1D(2, 1), layers.Bidirectional(layers.GRU(2)), layers.Flatten(), inner]
    original = keras.Sequential([keras.Input((3, 2)), *stack, layers.ReLU(), layers.Dense(1)])
    if functional:
        original = keras.Model(original.inputs, original.outputs)
    model = kt.from_keras(original)
    assert len(model.layers) == len(original.layers)
    for ours, theirs in zip(model.layers, original.layers, strict=True):
        before = len(model.trainable_weights)
        ours.trainable = False
        assert (len(model.trainable_weights) < before) == bool(theirs.weights)
    assert not model.trainable
