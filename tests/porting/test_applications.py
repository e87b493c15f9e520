"""The smallest member of each family in keras.applications, against live Keras."""

import keras
import numpy as np
import pytest
import torch

from tests.porting.harness import call, generated, port, quiet, randomize

QUICK = {"MobileNetV3Small": 32}
SLOW = dict.fromkeys(["VGG16", "ResNet50", "ResNet50V2", "DenseNet121", "MobileNet", "MobileNetV2", "NASNetMobile"], 33)
SLOW |= dict.fromkeys(["MobileNetV3Large", "EfficientNetB0", "EfficientNetV2B0", "ConvNeXtTiny"], 40)
SLOW |= {"InceptionV3": 75, "InceptionResNetV2": 75, "Xception": 71}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_application(name):
    size = (QUICK | SLOW)[name]
    with quiet():
        model = getattr(keras.applications, name)(
            weights=None, input_shape=(size, size, 3), classes=10, classifier_activation=None
        )
    x = np.random.default_rng(0).uniform(0, 255, (8, size, size, 3)).astype("float32")
    randomize(model)
    # With statistics that fit the activations, the input still matters at the last layer.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    with torch.no_grad():
        model(x, training=True)
        want = model.predict_on_batch(x[:3])
        module, translation = port(model)
        spread = want.std(0).mean()
        assert spread > 1e-3 * np.abs(want).max()
        for net in (module, generated(module, translation)):
            np.testing.assert_allclose(call(net.eval(), x[:3]), want, rtol=0, atol=2e-3 * spread)
