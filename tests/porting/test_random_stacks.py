"""Random stacks of layers against live Keras."""

import keras
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers as L

from tests.porting.harness import check, quiet

small = st.integers(1, 3)
activations = st.sampled_from([None, "tanh", "sigmoid", "elu", "swish", "gelu", "softplus"])


def layers_for(x):
    """A strategy for the layers that can follow `x`."""
    rank, width = len(x.shape) - 2, x.shape[-1]
    options = [
        st.builds(L.Dense, small, activations, st.booleans()),
        st.builds(L.BatchNormalization, momentum=st.just(0.5), center=st.booleans(), trainable=st.booleans()),
        st.builds(L.LayerNormalization, epsilon=st.just(0.1)),
        st.builds(L.PReLU),
        st.just(lambda x: L.Add()([x, L.Dense(width, "tanh", kernel_regularizer="l2")(x)])),
        st.just(lambda x: L.Concatenate()([L.LeakyReLU()(x), x * 0.5])),
        st.just(lambda x: keras.Sequential([L.Dense(2), L.Activation("tanh")])(x)),
    ]
    if rank:
        window = st.integers(1, min(3, *x.shape[1:-1]))
        geometry = {"strides": st.integers(1, 2), "padding": st.sampled_from(["same", "valid"])}
        kinds = {name: getattr(L, name.replace("#", str(rank))) for name in KINDS}
        options += [
            st.builds(kinds["Conv#D"], small, window, activation=activations, **geometry),
            st.builds(kinds["Conv#DTranspose"], small, window, **geometry),
            st.builds(kinds["SeparableConv#D"], small, window, depth_multiplier=small, **geometry),
            st.builds(kinds["MaxPooling#D"], window, **geometry),
            st.builds(kinds["AveragePooling#D"], window, **geometry),
            st.builds(kinds["ZeroPadding#D"], small),
            st.builds(kinds["GlobalAveragePooling#D"], keepdims=st.booleans()),
            st.builds(L.Flatten),
            st.builds(L.Reshape, st.just((-1, width))),
        ]
    if rank == 1:
        flags = {"return_sequences": st.booleans(), "use_bias": st.booleans()}
        recurrent = st.one_of([st.builds(kind, small, **flags) for kind in (L.LSTM, L.GRU, L.SimpleRNN)])
        options += [recurrent, recurrent.map(L.Bidirectional), st.just(lambda x: L.MultiHeadAttention(2, 2)(x, x))]
    return st.one_of(options[::-1]) if rank else st.one_of(*options, st.builds(L.RepeatVector, small))


KINDS = ["Conv#D", "Conv#DTranspose", "SeparableConv#D", "MaxPooling#D", "AveragePooling#D", "ZeroPadding#D"]
KINDS += ["GlobalAveragePooling#D"]


@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_random_stacks(examples):
    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def run(data):
        keras.utils.set_random_seed(0)
        x = y = keras.Input(data.draw(st.lists(st.integers(2, 7), min_size=2, max_size=3)))
        with quiet():
            for _ in range(data.draw(st.integers(3, 7))):
                y = data.draw(layers_for(y))(y)
        check(keras.Model(x, y), tolerance=1e-4)

    run()
