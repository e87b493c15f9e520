"""Logits or probabilities, shapes and class axes: settled from the graph and the shapes, or refused."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.losses import describe_output

approx = pytest.approx


class Then(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer(x))


def evaluate(module, loss, x, y, metrics=None, **options):
    model = kt.Model(module, device="cpu")
    model.compile("sgd", loss, metrics=metrics)
    return model.evaluate(x, y, verbose=0, **options)


KEEPING = {
    "reshape": lambda t: t.flatten(1).view(2, -1).T.contiguous(),
    "permute": lambda t: t.permute(0, 2, 3, 1).unsqueeze(1).squeeze(),
    "pool": lambda t: F.adaptive_avg_pool2d(F.max_pool2d(F.avg_pool2d(t, 1), 2), 1),
    "mean and max": lambda t: t.mean(2).max(2).values.amax(0),
    "interpolate": lambda t: F.interpolate(F.interpolate(t, scale_factor=2), size=5, mode="bilinear"),
    "slice": lambda t: t[:, 1:][[0, 1]].chunk(2)[0][..., -1],
    "cast": lambda t: t.bfloat16().float().clone(),
    "dropout": lambda t: F.dropout(t),
    "ensemble": lambda t: (t + t.flip(0)) / 2,
    "stack": lambda t: torch.stack([t, t]).mean(0),
    "mask": lambda t: t.masked_fill(t > 5, 0) * torch.ones(4),
    "pad": lambda t: F.pad(t, (1, 1)),
}


@pytest.mark.parametrize("step", KEEPING.values(), ids=KEEPING)
def test_looks_through(step):
    scores = nn.Conv2d(1, 4, 1)(torch.zeros(2, 1, 4, 4))
    assert describe_output(step(scores)).kind == "logits"
    assert describe_output(step(scores.softmax(1))).kind == "probabilities"
    assert describe_output(step(scores.sigmoid())).kind == "probabilities"
    assert describe_output(step(scores.log_softmax(1))).kind in ("log_probabilities", "logits")
    assert describe_output(step(scores.relu())).kind == "unclear"


ENDINGS = [
    ("logits", lambda t: t / 0.07),
    ("logits", lambda t: t * nn.Parameter(torch.zeros(())).exp()),
    ("logits", lambda t: t + t.relu()),
    ("logits", lambda t: nn.LayerNorm(4)(t.relu())),
    ("logits", lambda t: nn.BatchNorm1d(4)(t.sigmoid())),
    ("logits", lambda t: nn.RMSNorm(4)(t)),
    ("logits", lambda t: nn.Linear(4, 4, bias=False)(t.sigmoid())),
    ("logits", lambda t: F.normalize(t) @ F.normalize(t).T),
    ("logits", lambda t: (t * t.flip(0)).sum(1)),
    ("logits", lambda t: nn.Embedding(2, 4)(t.argmax(1) % 2)),
    ("log_probabilities", lambda t: (t.softmax(1) + 1e-8).log()),
    ("probabilities", lambda t: t.log_softmax(1).exp()),
    ("probabilities", lambda t: torch.cat([1 - t.sigmoid(), t.sigmoid()], 1)),
    ("probabilities", lambda t: t.sigmoid().clamp(1e-4, 1 - 1e-4)),
    ("probabilities", lambda t: 0.3 * t.softmax(1) + t.softmax(1) * 0.7),
    ("unclear", lambda t: t.tanh()),
    ("unclear", lambda t: t.clamp(0, 1)),
    ("unclear", lambda t: t.exp()),
    ("unclear", lambda t: 2 * t.sigmoid()),
    ("unclear", lambda t: torch.tensor(2.0) * t.sigmoid()),
    ("unclear", lambda t: t.sigmoid() - 0.5),
    ("unclear", lambda t: t.softmax(1) + t.softmax(1)),
    ("unclear", lambda t: t + t.sigmoid()),
    ("unclear", lambda t: t / t.sum()),
    ("unclear", lambda t: t.sigmoid() @ t.sigmoid()),
    ("unclear", lambda t: t.softmax(1) + 0.1),
    ("unclear", lambda t: torch.cat([t, t.sigmoid()], 1)),
]


@pytest.mark.parametrize(("kind", "ending"), ENDINGS)
def test_reads_the_last_operations(kind, ending):
    assert describe_output(ending(nn.Linear(4, 4)(torch.randn(4, 4)))).kind == kind


def test_a_very_deep_residual_sum_is_read():
    layer, total = nn.Linear(2, 2), torch.zeros(1, 2)
    for _ in range(3000):
        total = total + layer(total)
    assert describe_output(total).kind == "logits"


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_a_named_loss_gives_one_value_for_every_ending(ending):
    layer, x, y = nn.Linear(3, 4), torch.randn(20, 3), torch.randint(4, (20,))
    for loss, targets in [
        ("sparse_categorical_crossentropy", y),
        ("categorical_crossentropy", F.one_hot(y, 4)),
        ("ce", y),
        ("kld", F.one_hot(y, 4)),
    ]:
        value = evaluate(nn.Sequential(layer, ending), loss, x, targets)
        assert value == approx(F.cross_entropy(layer(x), y).item(), rel=1e-4)


def test_logits_that_look_like_probabilities_are_still_logits():
    layer, x, y = nn.Linear(1, 1), torch.rand(16, 1), torch.ones(16)
    nn.init.constant_(layer.weight, 0.3), nn.init.constant_(layer.bias, 0.1)
    loss, accuracy = evaluate(layer, "binary_crossentropy", x, y, ["accuracy"])
    assert (loss, accuracy) == approx((F.softplus(-layer(x)).mean().item(), 1.0))


@pytest.mark.parametrize("ending", [torch.relu, lambda t: t.clamp(0, 1), lambda t: t.sigmoid() * torch.tensor(2.0)])
def test_an_unclear_output_asks(ending):
    with pytest.raises(ValueError, match="from_logits=True or from_logits=False"):
        evaluate(Then(nn.Linear(3, 1), ending), "bce", torch.rand(8, 3), torch.ones(8))


def test_a_module_without_parameters_is_read_too():
    x, y = torch.randn(8, 3), torch.randint(3, (8,))
    assert evaluate(nn.Softmax(1), "ce", x, y) == approx(F.cross_entropy(x, y).item(), rel=1e-5)


def test_an_explicit_loss_decides_and_the_metrics_follow():
    module, x = Then(nn.Linear(3, 1), lambda t: t.tanh() * 3), torch.randn(64, 3)
    y = (module(x) > 0).float()
    for loss in (kt.losses.BinaryCrossentropy(from_logits=True), nn.BCEWithLogitsLoss(), "hinge"):
        assert evaluate(module, loss, x, y, ["accuracy", "recall", "auc"])[1:] == approx([1, 1, 1], abs=2e-3)


def test_a_regression_on_bits_is_thresholded_at_a_half():
    module, x = nn.Linear(3, 1), torch.randn(64, 3)
    assert evaluate(module, "mse", x, (module(x) > 0.5).float(), ["accuracy"])[1] == 1


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), kt.losses.SparseCategoricalCrossentropy(from_logits=True)])
def test_a_softmax_into_a_logits_loss_warns(loss):
    with pytest.warns(UserWarning, match="applied twice"):
        evaluate(nn.Sequential(nn.Linear(3, 4), nn.Softmax(1)), loss, torch.rand(8, 3), torch.zeros(8))


@pytest.mark.parametrize("loss", [nn.BCELoss(), kt.losses.BinaryCrossentropy(from_logits=False)])
def test_logits_into_a_probability_loss_raise(loss):
    with pytest.raises(ValueError, match="takes probabilities"):
        evaluate(nn.Linear(3, 1), loss, torch.randn(32, 3) * 9, torch.ones(32))


def test_direct_calls_read_the_graph_and_remember_it():
    logits, y = nn.Linear(3, 4)(torch.randn(8, 3)), torch.randint(4, (8,))
    loss, expected = kt.losses.SparseCategoricalCrossentropy(), F.cross_entropy(logits, y).item()
    with pytest.raises(ValueError, match="pass from_logits=True"):
        loss(y, logits.detach())
    assert loss(y.tolist(), logits.softmax(1).detach().numpy()) == approx(expected)
    assert loss(y, logits).item() == approx(expected)
    assert loss(y, logits.detach()).item() == approx(expected)


def test_our_functions_inside_a_users_loss_know_the_output_without_a_graph():
    layer, x, y = nn.Linear(3, 4), torch.randn(20, 3), torch.randint(4, (20,))
    value = evaluate(layer, lambda y_true, y_pred: 2 * kt.losses.sparse_categorical_crossentropy(y_true, y_pred), x, y)
    assert value == approx(2 * F.cross_entropy(layer(x), y).item())


def test_nan_probabilities_give_a_nan_loss():
    assert kt.losses.BinaryCrossentropy()([1.0], [np.nan]).isnan()


def test_dice_takes_logits():
    conv, x, y = nn.Conv2d(1, 1, 1), torch.randn(4, 1, 5, 5), torch.randint(2, (4, 5, 5))
    p = conv(x).sigmoid()[:, 0]
    assert evaluate(conv, "dice", x, y) == approx((1 - 2 * (p * y).sum() / (p.sum() + y.sum())).item())


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), F.mse_loss, lambda y_true, y_pred: (y_true - y_pred) ** 2])
@pytest.mark.parametrize("shapes", [((6,), (6, 1)), ((6, 1), (6,)), ((6, 3, 4), (6, 1, 3, 4))])
def test_a_missing_axis_of_size_one_is_no_mismatch(loss, shapes):
    y_true, y_pred = (torch.rand(shape) for shape in shapes)
    with warnings.catch_warnings(action="error"):
        value = kt.losses.get(loss)(y_true.double(), y_pred)
    assert value == approx((y_true.flatten() - y_pred.flatten()).square().mean().item())


@pytest.mark.parametrize("loss", ["mse", "bce", nn.L1Loss()])
@pytest.mark.parametrize("shape", [(4, 1), (4,), (1, 4)])
def test_nothing_else_broadcasts(loss, shape):
    with pytest.raises(ValueError, match="y has shape"):
        kt.losses.get(loss)(torch.rand(shape), torch.rand(4, 4))


@pytest.mark.parametrize("shape", [(4,), (4, 4), (4, 4, 4)])
def test_weights_line_up_with_the_leading_axes(shape):
    y_pred, weights = torch.rand(shape), torch.tensor([1.0, 0, 0, 0])
    expected = y_pred[0].square().mean().item() / 4
    for given in (weights, weights[:, None], weights.reshape(4, *[1] * (len(shape) - 1)).expand(shape)):
        assert kt.losses.MeanSquaredError()(torch.zeros(shape), y_pred, given) == approx(expected)
    with pytest.raises(ValueError, match="leading axes"):
        kt.losses.MeanSquaredError()(torch.zeros(shape), y_pred, torch.ones(3))


@pytest.mark.parametrize("loss", ["ce", nn.CrossEntropyLoss()])
@pytest.mark.parametrize("one_hot", [False, True])
def test_the_class_axis_comes_from_the_shapes(loss, one_hot):
    for module, x, axis in [
        (nn.Conv2d(2, 3, 1), torch.randn(6, 2, 4, 5), 1),
        (nn.Linear(2, 3), torch.randn(6, 5, 2), -1),
    ]:
        scores = module(x).movedim(axis, 1)
        y = torch.randint(3, scores[:, 0].shape)
        values = evaluate(module, loss, x, F.one_hot(y, 3).movedim(-1, axis) if one_hot else y, ["acc"], batch_size=4)
        assert values == approx([F.cross_entropy(scores, y).item(), (scores.argmax(1) == y).float().mean().item()])


def test_a_tie_asks_for_the_axis():
    layer, x, y = nn.Linear(2, 3), torch.randn(6, 3, 2), torch.randint(3, (6, 3))
    for loss in ("sparse_categorical_crossentropy", nn.CrossEntropyLoss()):
        with pytest.raises(ValueError, match="axis=1"):
            evaluate(layer, loss, x, y)
    expected = [F.cross_entropy(layer(x).mT, y).item(), (layer(x).argmax(-1) == y).float().mean().item()]
    for loss in (kt.losses.SparseCategoricalCrossentropy(axis=-1), kt.losses.TorchLoss(nn.CrossEntropyLoss(), axis=-1)):
        assert evaluate(layer, loss, x, y, ["accuracy"]) == approx(expected)
    assert evaluate(Then(layer, lambda t: t.mT), nn.CrossEntropyLoss(), x, y, ["accuracy"]) == approx(expected)


@pytest.mark.parametrize(
    ("labels", "outputs", "message"),
    [
        ([0, 3], 3, r"y has 4 classes \(labels 0 to 3\)"),
        ([0, -100], 3, "ignore_class=-100"),
        ([0, 0.5], 3, "whole class labels"),
        ([[1, 0, 0], [0, 1, 0]], 3, "use categorical_crossentropy"),
        ([0, 1], 1, "binary_crossentropy"),
    ],
)
def test_bad_labels_name_the_cause(labels, outputs, message):
    with pytest.raises(ValueError, match=message):
        evaluate(nn.Linear(2, outputs), "sparse_categorical_crossentropy", torch.rand(2, 2), np.array(labels))


def test_a_bad_label_in_a_late_batch_is_not_ignored():
    logits = nn.Linear(2, 3)(torch.rand(2, 2))
    bound = kt.losses.get("ce").settle(torch.tensor([0, 1]), logits, describe_output(logits))
    with pytest.raises(ValueError, match="label -100"):
        bound(torch.tensor([0, -100]), logits)
    with pytest.raises(ValueError, match="between 0 and 1"):
        evaluate(nn.Linear(2, 1), "bce", torch.rand(2, 2), np.array([1, 2]))
