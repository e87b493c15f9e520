"""PyTorch's losses, functions, modules and subclasses as losses."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.losses.torch_loss import FUNCTIONS

approx = pytest.approx
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def compiled(module, loss, **options):
    model = kt.Model(module, device="cpu")
    model.compile(torch.optim.SGD(module.parameters(), 0.1), loss, **options)
    return model


def targets(kind):
    labels = torch.randint(3, (10,))
    return {
        "labels": labels,
        "ignored": torch.cat([torch.full((4,), -100), labels[4:]]),
        "bits": torch.randint(2, (10, 3)).float(),
        "signs": torch.randint(2, (10, 3)) * 2.0 - 1,
        "soft": torch.rand(10, 3).softmax(1),
        "lists": F.pad(labels[:, None], (0, 2), value=-1),
    }[kind]


TORCH_LOSSES = [
    (nn.CrossEntropyLoss(), "ignored", None),
    (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), "ignored", None),
    (nn.CrossEntropyLoss(CLASS_WEIGHTS), "soft", None),
    (partial(F.cross_entropy, weight=CLASS_WEIGHTS, ignore_index=1), "labels", None),
    (nn.NLLLoss(CLASS_WEIGHTS), "labels", nn.LogSoftmax(1)),
    (nn.MultiMarginLoss(weight=CLASS_WEIGHTS), "labels", None),
    (nn.BCELoss(), "bits", nn.Sigmoid()),
    (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), "bits", None),
    (nn.MultiLabelSoftMarginLoss(), "bits", None),
    (nn.SoftMarginLoss(), "signs", None),
    (nn.MultiLabelMarginLoss(), "lists", None),
    (nn.MSELoss(), "soft", None),
    (nn.L1Loss(), "soft", None),
    (F.l1_loss, "soft", None),
    (nn.SmoothL1Loss(beta=0.3), "soft", None),
    (nn.HuberLoss(delta=0.3), "soft", None),
    (nn.PoissonNLLLoss(), "bits", None),
    (nn.KLDivLoss(reduction="batchmean"), "soft", nn.LogSoftmax(1)),
    (nn.HingeEmbeddingLoss(0.5), "signs", None),
]


def test_every_opened_torch_loss_has_a_case():
    assert set(FUNCTIONS) <= {type(loss) for loss, _, _ in TORCH_LOSSES}


@pytest.mark.parametrize(("loss", "kind", "ending"), TORCH_LOSSES)
def test_torch_losses_give_the_whole_sets_value_at_any_batch_size(loss, kind, ending):
    module, x, y = nn.Sequential(nn.Linear(2, 3), ending or nn.Identity()), torch.randn(10, 2), targets(kind)
    model, expected = compiled(module, loss), loss(module(x), y)
    for size in (1, 4, 10):
        assert model.evaluate(x, y, size, verbose=0) == approx(expected.item(), rel=1e-5)
    assert model.evaluate(x, y, 3, 0, torch.full((10,), 2.0)) == approx(2 * expected.item(), rel=1e-5)
    weight = module[0].weight
    stepped = weight.detach() - 0.1 * torch.autograd.grad(expected, weight)[0]
    model.train_on_batch(x, y)
    torch.testing.assert_close(weight.detach(), stepped)


def test_a_sum_is_differentiated_and_its_share_for_one_row_is_logged():
    module, x, y = nn.Linear(2, 3), torch.randn(10, 2), torch.randn(10, 3)
    loss, twin = nn.MSELoss(reduction="sum"), copy.deepcopy(module)
    model, total = compiled(module, loss), loss(twin(x), y)
    assert [model.evaluate(x, y, size, verbose=0) for size in (3, 10)] == approx([total.item() / 10] * 2)
    model.train_on_batch(x, y)
    torch.testing.assert_close(module.bias, twin.bias - 0.1 * torch.autograd.grad(total, twin.bias)[0])


def test_a_batch_of_ignored_labels_changes_nothing():
    module = nn.Linear(2, 3)
    before = module.weight.detach().clone()
    assert (
        compiled(module, nn.CrossEntropyLoss(CLASS_WEIGHTS)).train_on_batch(torch.rand(4, 2), torch.full((4,), -100))
        == 0
    )
    assert torch.equal(module.weight, before)


def test_torch_losses_survive_a_file(tmp_path):
    x, y = torch.randn(10, 2), targets("labels")
    model = compiled(nn.Linear(2, 3), nn.CrossEntropyLoss(CLASS_WEIGHTS, ignore_index=1))
    model.save(tmp_path / "model.h5")
    assert kt.load_model(tmp_path / "model.h5").evaluate(x, y, verbose=0) == model.evaluate(x, y, verbose=0)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def keywords_only(*, target, output):
    return output - target


@pytest.mark.parametrize(
    "loss",
    [
        lambda y_true, y_pred: y_pred - y_true,
        lambda y_pred, y_true: y_pred - y_true,
        lambda logits, labels: logits - labels,
        lambda input, target: input - target,
        lambda y, y_hat: y_hat - y,
        lambda y, target: y - target,
        lambda pred_labels, true_scores: pred_labels - true_scores,
        partial(lambda targets, outputs, scale: scale * (outputs - targets), scale=1),
        keywords_only,
        Difference(),
    ],
)
def test_functions_are_called_by_their_parameters_names(loss):
    assert kt.losses.get(loss)([1.0], [4.0]) == 3


@pytest.mark.parametrize("loss", [lambda a, b: a, lambda x, y: x, lambda *args: 0, lambda output, logits: 0])
def test_names_that_do_not_tell_raise(loss):
    with pytest.raises(ValueError, match="Name them y_true and y_pred"):
        kt.losses.get(loss)


def test_other_mistakes_name_their_cause():
    class Swapped(nn.Module):
        def forward(self, y_true, y_pred): ...

    class Doubtful(nn.Module):
        def forward(self, student, teacher_logits): ...

    with pytest.raises(ValueError, match="prediction, target"):
        kt.losses.get(Swapped())
    with pytest.warns(UserWarning, match="prediction, target"):
        kt.losses.get(Doubtful())
    with pytest.raises(TypeError, match="anchor, positive, negative"):
        kt.losses.get(nn.TripletMarginLoss())
    with pytest.raises(ValueError, match="Did you mean 'binary_crossentropy'"):
        kt.losses.get("binary_cross_entropy")
    with pytest.raises(TypeError, match="must return a tensor"):
        kt.losses.get(lambda y_true, y_pred: 1.0)([1.0], [1.0])


def test_weights_reach_a_function_or_are_refused():
    def reducing(output, target, reduction="mean"):
        return F.l1_loss(output, target, reduction=reduction)

    def weighing(y_true, y_pred, sample_weight=None):
        return ((y_pred - y_true).abs() * (1 if sample_weight is None else sample_weight)).mean()

    batch = [0.0, 0.0], [1.0, 3.0], [4.0, 0.0]
    for loss in (reducing, weighing):
        assert kt.losses.get(loss)(*batch) == kt.losses.get(loss)(*batch[:2]) == 2
    with pytest.raises(ValueError, match="one number for the whole batch"):
        kt.losses.get(lambda y_true, y_pred: (y_pred - y_true).mean())(*batch)
    with pytest.warns(UserWarning, match="only scale it"):
        kt.losses.Dice()([1, 0], [0.5, 0.5], [1.0, 2.0])


def test_subclasses_are_honoured():
    class Doubled(kt.losses.SparseCategoricalCrossentropy):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    class Tripled(kt.losses.SparseCategoricalCrossentropy):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return 3 * super().__call__(y_true, y_pred, sample_weight)

    class Halved(nn.CrossEntropyLoss):
        def forward(self, input, target):
            return super().forward(input, target) / 2

    module, x, y = nn.Linear(2, 3), torch.randn(10, 2), targets("labels")
    for loss, factor in ((Doubled(), 2), (Tripled(), 3), (Halved(), 0.5)):
        value = compiled(module, loss).evaluate(x, y, 4, verbose=0)
        assert value == approx(factor * F.cross_entropy(module(x), y).item())


def test_sum_logs_each_term():
    module, x, y = nn.Linear(2, 3), torch.randn(10, 2), torch.randn(10, 3)
    loss = kt.losses.Sum({"l2": "mse", "l1": nn.L1Loss()}, weights={"l1": 0.5})
    l2, l1 = F.mse_loss(module(x), y).item(), F.l1_loss(module(x), y).item()
    logs = compiled(module, loss).evaluate(x, y, 4, verbose=0, return_dict=True)
    assert logs == approx({"loss": l2 + l1 / 2, "l2_loss": l2, "l1_loss": l1})
    assert loss(y, module(x)).item() == approx(logs["loss"])
    with pytest.raises(ValueError, match="Unknown term 'l3'"):
        kt.losses.Sum({"l2": "mse"}, weights={"l3": 1})
