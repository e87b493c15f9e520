"""Write tests/porting/keras2/. Run it in an environment of its own: pip install tf-keras tensorflow-cpu

Each model is saved with its inputs, its targets, its outputs, and its loss and outputs after one more training step.
"""

import os
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers as L

FOLDER = Path(__file__).with_name("keras2")
legacy = keras.optimizers.legacy


def images():
    base = keras.Sequential([L.Conv2D(3, 2, 2, "same", kernel_regularizer="l2"), L.BatchNormalization()], name="base")
    base.layers[0].trainable = False
    x = keras.Input((7, 8, 2))
    y = L.BatchNormalization(momentum=0.5)(L.SeparableConv2D(3, 3, activation="hard_sigmoid")(base(x)))
    y = L.Conv2DTranspose(2, 3, 2, "same")(L.UpSampling2D(interpolation="bilinear")(L.LeakyReLU(0.1)(y)))
    y = L.AveragePooling2D(3, 2, "same")(L.ThresholdedReLU(0.01)(L.UpSampling2D(1)(y)))
    y = L.Dense(3, "softmax", activity_regularizer=keras.regularizers.L2(0.1))(L.Flatten()(y))
    return keras.Model(x, y), legacy.Adam(0.01, decay=0.1, amsgrad=True), "categorical_crossentropy"


def sequences():
    ids, extra = keras.Input((5,), dtype="int32", name="ids"), keras.Input((3,), name="extra")
    x = L.Embedding(5, 3, mask_zero=True)(ids)
    x = L.Add()([x, L.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)])
    x = L.Bidirectional(L.LSTM(2, return_sequences=True, recurrent_activation="hard_sigmoid"))(
        L.LayerNormalization()(x)
    )
    x = L.Concatenate()([L.TimeDistributed(L.Dense(2))(x), L.Attention(use_scale=True)([x, x])])
    steps, last = L.GRU(3, reset_after=False, return_sequences=True, return_state=True)(x, initial_state=extra)
    outputs = [L.Dense(2, name="steps")(steps), L.Dense(1, name="last")(last)]
    return (
        keras.Model([ids, extra], outputs),
        keras.optimizers.RMSprop(0.01, momentum=0.5),
        {"steps": "mse", "last": "mae"},
    )


def operations():
    x = keras.Input((None, 4))
    y = L.Conv1D(4, 2, padding="causal")(x)
    rows, steps = tf.shape(y)[0], tf.shape(y)[1]
    y = tf.reshape(tf.transpose(tf.reshape(y, (rows, steps, 2, 2)), [0, 1, 3, 2]), [rows, -1, 4])
    a, b = tf.split(1 - y * [1.0, 2.0, 3.0, 4.0], [1, -1], axis=-1)
    y = tf.concat([tf.nn.relu(a), tf.math.l2_normalize(b[:, ::-1], -1), tf.clip_by_value(a, -0.5, 0.5) ** 2], axis=2)
    y = tf.matmul(y, y, transpose_a=True) / tf.sqrt(tf.cast(steps, tf.float32))
    y = tf.reduce_mean(tf.pad(tf.nn.softmax(y), [[0, 0], [1, 0], [0, 1]]), axis=1) + tf.reduce_max(
        y[..., :1, 0], 1, True
    )
    y = tf.squeeze(tf.stack([tf.maximum(y, 0.2), tf.nn.gelu(-y)], 1)[:, tf.newaxis], 1)
    return keras.Model(x, y), legacy.SGD(0.05, momentum=0.9), "mse"


def graph_nodes():
    """The TensorFlowOpLayers that TensorFlow wrote until 2.3."""

    def node(op, inputs, constants, **attr):
        names = [f"i{number}" for number in range(len(inputs) + len(constants))]
        definition = {"name": op, "op": op, "input": names, "attr": {"T": {"type": "DT_FLOAT"}, **attr}}
        return keras.src.engine.base_layer.TensorFlowOpLayer(definition, op, constants)(inputs)

    x = keras.Input((3, 4))
    y = node("Mul", [L.Dense(4)(x)], {1: np.float32(0.5)})
    y = node("ConcatV2", [y, node("Tanh", [y], {})], {2: np.int32(1)}, N={"i": "2"})
    ends = {1: np.int32([0, 1, 2]), 2: np.int32([0, 5, 3]), 3: np.int32([1, 2, 1])}
    masks = {"begin_mask": {"i": "1"}, "end_mask": {"i": "1"}, "shrink_axis_mask": {"i": "4"}}
    y = node("StridedSlice", [y], ends, Index={"type": "DT_INT32"}, **masks)
    y = node("Mean", [y], {1: np.int32(1)}, keep_dims={"b": True})
    return keras.Model(x, y), legacy.RMSprop(0.01), "mse"


def shared():
    dense = L.Dense(3, "tanh")
    tower = keras.Sequential([keras.Input((3,)), dense, L.BatchNormalization(), keras.Sequential([L.Dense(2)])])
    left, right = keras.Input((3,)), keras.Input((3,))
    y = L.Dot(1, normalize=True)([tower(left), tower(L.Normalization()(right))])
    return keras.Model([left, right], y), keras.optimizers.Adam(0.01), keras.losses.Huber(0.5)


def adapted():
    """Its input has no width, its optimizer is a name, and its base lists the thawed layer's weights first."""
    normalization = L.Normalization()
    normalization.adapt(np.random.default_rng(0).normal(1, 2, (20, 6)))
    base = keras.Sequential([L.Dense(6, name="block/first"), L.Dense(6, name="block/second")])
    base.trainable, base.layers[1].trainable = False, True
    layers = [normalization, base, L.Reshape((3, 2)), L.LocallyConnected1D(2, 2), L.Flatten(), L.Dense(2)]
    return keras.Sequential(layers), "adam", "mse"


def added_loss():
    x = keras.Input((5, 4, 2))
    y = L.LocallyConnected2D(3, (2, 3), (2, 1))(x)
    y = tf.nn.space_to_depth(tf.pad(y, [[0, 0], [2, 0], [1, 1], [0, 0]], "SYMMETRIC"), 2)
    y = tf.slice(tf.add_n([y, tf.tanh(y), y]), [0, 1, 0, 2], [-1, 1, -1, 6])
    model = keras.Model(x, tf.gather(y, [3, 0], axis=3))
    model.add_loss(tf.reduce_mean(tf.square(y)))
    return model, legacy.SGD(0.05), "mse"


def save(build, *suffixes):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model, optimizer, loss = build()
    rng = np.random.default_rng(0)
    x = [
        rng.integers(0, 5, (4, *spec.shape[1:])) * (np.arange(5) < [[5], [3], [4], [2]])
        if spec.dtype.is_integer
        else rng.normal(size=(4, *(size or 6 for size in spec.shape[1:]))).astype("float32")
        for spec in model.inputs
    ]
    y = [rng.random(output.shape, dtype="float32") for output in tf.nest.flatten(model(x))]
    y = [target / target.sum(-1, keepdims=True) for target in y] if build is images else y
    model.compile(optimizer, loss, metrics=["mae", keras.metrics.RootMeanSquaredError()])
    for _ in range(2):
        model.train_on_batch(x, y)
    for suffix in suffixes:
        model.save(FOLDER / f"{build.__name__}{suffix}")
    if build is images:
        (FOLDER / "images.json").write_text(model.to_json())
        model.save_weights(str(FOLDER / "images_weights.h5"))
    groups = {"x": x, "y": y, "before": tf.nest.flatten(model.predict_on_batch(x))}
    logs = model.train_on_batch(x, y, return_dict=True)
    groups["after"] = tf.nest.flatten(model.predict_on_batch(x))
    arrays = {f"{name}{number}": array for name, group in groups.items() for number, array in enumerate(group)}
    np.savez_compressed(
        FOLDER / f"{build.__name__}.npz", **arrays, **{f"log_{key}": value for key, value in logs.items()}
    )


def save_cudnn():
    """The CuDNN layers cannot run here, so the outputs come from their weights, converted by Keras for its own."""
    v1 = keras.src.layers.rnn
    layers = [L.Bidirectional(v1.cudnn_lstm.CuDNNLSTM(2, return_sequences=True)), v1.cudnn_gru.CuDNNGRU(3)]
    plain = [L.Bidirectional(L.LSTM(2, return_sequences=True)), L.GRU(3)]
    cudnn, plain = (keras.Sequential([keras.Input((4, 3)), *stack]) for stack in (layers, plain))
    rng = np.random.default_rng(0)
    cudnn.set_weights([rng.normal(size=weight.shape) for weight in cudnn.get_weights()])
    cudnn.save(FOLDER / "cudnn.h5")
    plain.load_weights(str(FOLDER / "cudnn.h5"))
    x = rng.normal(size=(2, 4, 3)).astype("float32")
    np.savez_compressed(FOLDER / "cudnn.npz", x0=x, before0=plain.predict_on_batch(x))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    save(images, ".h5")
    save(sequences, ".h5", ".keras")
    save(operations, ".h5")
    save(graph_nodes, ".h5")
    save(shared, ".h5", ".keras")
    save(adapted, ".h5", ".keras")
    save(added_loss, ".h5")
    save_cudnn()
