"""The same networks in Keras, channels last. Each function maps the input to the features under the last layer."""

from typing import Any

import keras
from keras import layers

from benchmarks.workloads import VOCABULARY


def _chain(x: Any, *steps: Any) -> Any:
    for step in steps:
        x = step(x)
    return x


def tabular(x: Any) -> Any:
    return _chain(x, layers.Dense(64, "relu"), layers.Dense(64, "relu"))


def mlp(x: Any) -> Any:
    return _chain(x, layers.Dense(512, "relu"), layers.Dropout(0.2), layers.Dense(512, "relu"), layers.Dropout(0.2))


def convnet(x: Any) -> Any:
    for filters in (32, 64):
        x = _chain(x, layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D())
    return _chain(x, layers.Flatten(), layers.Dropout(0.5))


def text(x: Any) -> Any:
    conv = layers.Conv1D(128, 5, activation="relu")
    return _chain(x, layers.Embedding(VOCABULARY, 64), conv, layers.GlobalMaxPooling1D())


def lstm(x: Any) -> Any:
    return layers.LSTM(64)(x)


def gru(x: Any) -> Any:
    return layers.GRU(64)(x)


def _normalised(x: Any, filters: int, size: int, stride: int = 1) -> Any:
    return _chain(x, layers.Conv2D(filters, size, stride, "same", use_bias=False), layers.BatchNormalization())


def resnet(x: Any) -> Any:
    x = _chain(_normalised(x, 64, 7, 2), layers.ReLU(), layers.MaxPooling2D(3, 2, "same"))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // x.shape[-1]
        branch = _normalised(layers.ReLU()(_normalised(x, filters, 3, stride)), filters, 3)
        x = layers.ReLU()(branch + (x if stride == 1 else _normalised(x, filters, 1, stride)))
    return layers.GlobalAveragePooling2D()(x)


def resnet50(x: Any) -> Any:
    return keras.applications.ResNet50(include_top=False, weights=None, pooling="avg")(x)


def own_class(x: Any) -> Any:
    x = layers.Dense(128)(x)
    for _ in range(3):
        normal = layers.LayerNormalization()(x)
        x = x + layers.Dense(128, "gelu")(normal) * layers.Dense(128, "sigmoid")(normal)
    return layers.Dropout(0.1)(x)


def attention(x: Any) -> Any:
    x = layers.Dense(64)(x)
    for _ in range(2):
        attended = layers.Dropout(0.1)(layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + attended)
        fed = _chain(x, layers.Dense(128, "relu"), layers.Dropout(0.1), layers.Dense(64), layers.Dropout(0.1))
        x = layers.LayerNormalization()(x + fed)
    return layers.GlobalAveragePooling1D()(x)


def batchnorm(x: Any) -> Any:
    for _ in range(3):
        x = _chain(x, layers.Dense(256), layers.BatchNormalization(), layers.ReLU())
    return x


def depthwise(x: Any) -> Any:
    x = layers.ReLU()(_normalised(x, 32, 3, 2))
    for filters, stride in ((64, 1), (128, 2), (128, 1)):
        conv = layers.DepthwiseConv2D(3, stride, "same", use_bias=False)
        x = layers.ReLU()(_normalised(_chain(x, conv, layers.BatchNormalization(), layers.ReLU()), filters, 1))
    return layers.GlobalAveragePooling2D()(x)


def ragged(x: Any) -> Any:
    for filters in (16, 32):
        x = _chain(x, layers.Conv1D(filters, 5, activation="relu"), layers.MaxPooling1D())
    return layers.Flatten()(x)
