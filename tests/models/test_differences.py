"""Where Keras's trainer surprises its users, and ours must not."""

import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt

X = torch.linspace(-3, 9, 80).sin().reshape(20, 4)
LABELS = torch.arange(20) % 3
WEIGHTS = torch.linspace(0, 2, 20)


class Recording(kt.Model):
    """Notes the rows that each step is given."""

    def __init__(self):
        super().__init__(nn.Linear(1, 1), device="cpu")
        self.seen = []
        self.compile()

    def train_step(self, x):
        self.seen += x[:, 0].tolist()

    def test_step(self, x):
        return {"mean": x.mean()}


def compiled(module, *args, **kwargs):
    model = kt.Model(module, device="cpu")
    model.compile("sgd", *args, **kwargs)
    return model


def test_shuffling_follows_the_seed_and_moves_on_between_fits():
    def orders(seed):
        kt.utils.set_random_seed(seed)
        model = Recording()
        for _ in range(2):
            model.fit(np.arange(20.0)[:, None], verbose=0)
        return model.seen[:20], model.seen[20:]

    first, second = orders(1)
    assert sorted(first) == list(range(20)) and first != second
    assert orders(1) == (first, second) != orders(2)


def test_a_generator_is_not_replayed_and_running_dry_is_an_error():
    def batches():
        return ((torch.full((2, 1), float(number)),) for number in range(4))

    model = Recording()
    with pytest.raises(ValueError, match="only once"):
        model.fit(batches(), epochs=2, verbose=0)
    assert model.seen[::2] == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="generator"):
        model.fit(torch.zeros(2, 1), epochs=2, validation_data=batches(), verbose=0)


@pytest.mark.parametrize("labels", [1, 3])
def test_accuracy_on_binary_logits_of_one_or_many_labels(labels):
    net = nn.Sequential(nn.Linear(4, labels), nn.Flatten(0) if labels == 1 else nn.Identity())
    y = (torch.rand(net(X).shape) < 0.5).float()
    expected = [F.binary_cross_entropy_with_logits(net(X), y).item(), ((net(X) > 0) == y).float().mean().item()]
    model = compiled(net, "binary_crossentropy", metrics=["accuracy"])
    assert model.evaluate(X, y, verbose=0) == pytest.approx(expected)


def test_logits_are_not_clipped_as_if_they_were_probabilities():
    net = nn.Linear(4, 3)
    loss = compiled(net, "sparse_categorical_crossentropy").evaluate(X, LABELS, verbose=0)
    assert loss == pytest.approx(F.cross_entropy(net(X), LABELS).item())


def test_one_target_column_is_not_spread_over_several_outputs():
    with pytest.raises(ValueError, match=r"\(20, 3\)"):
        compiled(nn.Linear(4, 3), "mse").fit(X, X[:, :1], verbose=0)


def test_weights_apply_to_rows_of_flat_outputs_and_of_square_sequences():
    flat = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))
    loss = compiled(flat, "mse").evaluate(X, X[:, 0], sample_weight=WEIGHTS, verbose=0)
    assert loss == pytest.approx(((flat(X) - X[:, 0]) ** 2 * WEIGHTS).mean().item())
    net, x = nn.Linear(4, 2), torch.randn(20, 20, 4)
    loss = compiled(net, "mse").evaluate(x, x[..., :2], sample_weight=WEIGHTS, verbose=0)
    assert loss == pytest.approx((((net(x) - x[..., :2]) ** 2).mean((1, 2)) * WEIGHTS).mean().item())


def test_compiling_again_forgets_the_earlier_loss_and_metrics():
    model = compiled(nn.Linear(4, 4), "mse", metrics=["mae"])
    model.fit(X, X, verbose=0)
    model.compile("sgd", "mse")
    assert list(model.fit(X, X, verbose=0).history) == ["loss"]
    model.compile("sgd")
    with pytest.raises(ValueError, match="no loss"):
        model.fit(X, X, verbose=0)


def test_a_second_loss_on_one_output_is_not_dropped():
    net = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="losses.Sum"):
        compiled(net, ["mse", "mae"]).fit(X, X, verbose=0)
    logs = compiled(net, kt.losses.Sum({"square": "mse", "absolute": "mae"})).evaluate(X, X, verbose=0)
    terms = [F.mse_loss(net(X), X).item(), F.l1_loss(net(X), X).item()]
    assert logs == pytest.approx([sum(terms), *terms])


def test_metrics_names_label_the_list_and_weighted_accuracy_is_its_own_number():
    net = nn.Linear(4, 3)
    model = compiled(net, nn.CrossEntropyLoss(), metrics=["accuracy"], weighted_metrics=["accuracy"])
    values = model.evaluate(X, LABELS, sample_weight=WEIGHTS, verbose=0)
    right = (net(X).argmax(1) == LABELS).float()
    assert model.metrics_names == ["loss", "accuracy", "weighted_accuracy"]
    assert values[1:] == pytest.approx([right.mean().item(), (right @ WEIGHTS / WEIGHTS.sum()).item()])


def test_a_loader_draws_no_warning_about_shuffle():
    with warnings.catch_warnings(action="error"):
        compiled(nn.Linear(4, 4), "mse").fit(DataLoader(TensorDataset(X, X), 8), verbose=0)


def test_on_train_end_runs_after_an_exception():
    ended = []
    callback = kt.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / 0, on_train_end=ended.append)
    with pytest.raises(ZeroDivisionError):
        compiled(nn.Linear(4, 4), "mse").fit(X, X, callbacks=[callback], verbose=0)
    assert len(ended) == 1


def test_single_batch_calls_set_the_mode():
    model = compiled(nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0)).eval(), "mse")
    assert model.train_on_batch(X, X) == pytest.approx(X.square().mean().item())
    model.module.train()
    assert model.predict_on_batch(X).all()


Pair = namedtuple("Pair", ["zebra", "ant"])


class TwoHeads(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.first, self.second, self.pack = nn.Linear(4, 1), nn.Linear(4, 1), pack

    def forward(self, left, right):
        return self.pack(zebra=self.first(left), ant=self.second(right))


@pytest.mark.parametrize("pack", [dict, Pair])
def test_outputs_pair_by_key_whatever_their_order(pack):
    net, y = TwoHeads(pack), {"ant": X[:, 0], "zebra": X[:, 1] + 5}
    model = compiled(net, {"ant": "mae", "zebra": "mse"}, {"zebra": 0.5})
    zebra, ant = F.mse_loss(net.first(X)[:, 0], y["zebra"]).item(), F.l1_loss(net.second(-X)[:, 0], y["ant"]).item()
    logs = model.evaluate({"right": -X, "left": X}, y, verbose=0, return_dict=True)
    assert logs == pytest.approx({"loss": 0.5 * zebra + ant, "zebra_loss": zebra, "ant_loss": ant})
    assert type(model.predict((X, -X), 8, verbose=0)) is pack
    with pytest.raises(ValueError, match="Did you mean 'zebra'"):
        model.evaluate((X, -X), {"ant": X[:, 0], "zebar": X[:, 1]}, verbose=0)


def test_unnamed_outputs_pair_by_position():
    net = TwoHeads(lambda zebra, ant: (zebra, ant))
    model = compiled(net, ["mse", "mae"], metrics=[["mae"], ["mae"]])
    first, second = net.first(X)[:, 0] - 1, net.second(-X)[:, 0] - 2
    expected = [value.mean().item() for value in (first**2, second.abs(), first.abs(), second.abs())]
    values = model.evaluate((X, -X), (torch.ones(20), torch.full((20,), 2.0)), verbose=0)
    assert values == pytest.approx([sum(expected[:2]), *expected])
    assert len(set(model.metrics_names)) == 5


def test_layers_and_weights_are_the_modules_own():
    net = nn.Sequential(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), nn.BatchNorm1d(2))
    model = compiled(net, "mse")
    assert model.layers == list(net)
    assert [weight.shape for weight in model.get_weights()] == [(2, 4), *[(2,)] * 5, ()]


def test_a_list_does_not_pair_with_dict_outputs():
    with pytest.raises(ValueError, match="Pass a dict"):
        compiled(TwoHeads(dict), ["mse", "mae"]).evaluate((X, X), {"ant": X[:, 0], "zebra": X[:, 1]}, verbose=0)


def test_metric_names_count_up_within_one_compile_and_keep_the_lists_order():
    for _ in range(2):
        model = compiled(nn.Linear(4, 1), "bce", metrics=[kt.metrics.Recall(), kt.metrics.AUC(), kt.metrics.AUC(9)])
        logs = model.evaluate(X, LABELS > 0, verbose=0, return_dict=True)
        assert list(logs) == ["loss", "recall", "auc", "auc_1"]


def test_training_and_validation_log_their_own_counts():
    model = compiled(nn.Linear(4, 1), "bce", metrics=[kt.metrics.TruePositives(), kt.metrics.FalseNegatives()])
    logs = model.fit(X, torch.ones(20), validation_split=0.25, verbose=0).history
    assert logs["true_positives"][0] + logs["false_negatives"][0] == 15
    assert logs["val_true_positives"][0] + logs["val_false_negatives"][0] == 5


def test_the_logged_rate_is_the_one_that_the_epoch_trained_with():
    plateau = kt.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=99)
    callbacks = [plateau, kt.callbacks.LearningRateScheduler(lambda epoch, rate: rate)]
    history = compiled(nn.Linear(4, 4), "mse").fit(X, X, epochs=3, callbacks=callbacks, verbose=0)
    assert history.history["learning_rate"] == pytest.approx([0.01, 0.01, 0.005])
