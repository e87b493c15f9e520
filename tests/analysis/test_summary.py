import re

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt


def summary(model, **options):
    texts = []
    model.summary(print_fn=texts.append, **options)
    return [re.split(r"\s{2,}", line) for line in texts[0].splitlines()]


def test_counts_and_shapes_match_keras():
    import keras

    layers = keras.layers
    reference = keras.Sequential(
        [keras.Input((5,)), layers.Dense(7, trainable=False), layers.BatchNormalization(), layers.Dense(2)]
    )
    model = kt.Model(nn.Sequential(nn.Linear(5, 7).requires_grad_(False), nn.BatchNorm1d(7), nn.Linear(7, 2)))
    lines = summary(model, x=np.ones((1, 5)), show_trainable=True)
    assert model.count_params() == reference.count_params()
    for line, layer in zip(lines[3:6], reference.layers, strict=True):
        assert line[1:] == [str(layer.output.shape), str(layer.count_params()), "Y" if layer.trainable else "N"]
    texts = []
    reference.summary(print_fn=texts.append)
    assert [line[0] for line in lines[-3:]] == [line.strip() for line in texts[0].splitlines()[-3:]]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.shift = nn.Embedding(10, 4), nn.Parameter(torch.zeros(4))
        self.body = nn.ModuleDict({"gru": nn.GRU(4, 4, batch_first=True), "act": nn.ReLU()})
        self.head = nn.Linear(4, 10)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.body["gru"](self.body["act"](self.embed(tokens) + self.shift))[0]
        return self.head(self.body["act"](hidden[:, -1]))


def test_shared_weights_count_once_and_the_module_is_left_alone():
    model = kt.Model(net := Tied())
    assert summary(model, x=np.ones((3, 6), "int32"))[3:8] == [
        ["(Tied)", "(None, 10)", "4"],
        ["embed (Embedding)", "(None, 6, 4)", "40"],
        ["body.gru (GRU)", "[(None, 6, 4), (1, None, 4)]", "120"],
        ["body.act (ReLU)", "multiple", "0"],
        ["head (Linear)", "(None, 10)", "10 (shared)"],
    ]
    assert model.count_params() == sum(parameter.numel() for parameter in net.parameters())
    assert all(layer.training and not layer._forward_hooks and not layer._forward_pre_hooks for layer in net.modules())


def test_rows_can_be_folded_and_chosen():
    model = kt.Model(Tied())
    assert ["body (ModuleDict)", "?", "120"] in summary(model, expand_nested=False)
    assert [line[0] for line in summary(model, layer_range=("embed", "body.gru"))[3:6]][:2] == [
        "embed (Embedding)",
        "body.gru (GRU)",
    ]
    assert len(summary(model, layer_range=("embed", "body"))) == len(summary(model)) - 2
    assert len(summary(model, line_length=100)[2][0]) == 100


def test_lazy_layers_and_shapes_from_training():
    model = kt.Model(nn.Sequential(nn.LazyLinear(3)))
    assert ["0 (LazyLinear)", "?", "0 (unbuilt)"] in summary(model)
    with pytest.raises(ValueError, match="build"):
        model.count_params()
    model.compile("sgd", "mse")
    model.fit(np.ones((5, 2)), np.ones((5, 3)), verbose=0)
    assert ["0 (Linear)", "(None, 3)", "9"] in summary(model)
