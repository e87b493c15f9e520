"""The estimators, as scikit-learn checks and uses them."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn import config_context
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator
from torch import nn

import kerastorch as kt
from kerastorch.wrappers import SKLearnClassifier, SKLearnRegressor, SKLearnTransformer

X, NUMBERS = load_iris(return_X_y=True)
LABELS = np.array(["setosa", "versicolor", "virginica"])[NUMBERS]
QUIET = {"epochs": 20, "verbose": 0}


def build(X, y, loss="categorical_crossentropy", outputs=None, ending=nn.Identity, rate=0.1):
    model = kt.Model(nn.Sequential(nn.Linear(X.shape[1], outputs or y.shape[1]), ending()), device="cpu")
    model.compile(kt.optimizers.Adam(rate), loss)
    return model


def checks():
    """scikit-learn's own ids for these hold an address, which differs between pytest's workers."""
    for kind, loss in ((SKLearnClassifier, "ce"), (SKLearnRegressor, "mse"), (SKLearnTransformer, "mse")):
        wrapper = kind(build, model_kwargs={"loss": loss}, fit_kwargs={"epochs": 2, "verbose": 0}, random_state=0)
        for estimator, check in estimator_checks_generator(wrapper):
            yield pytest.param(estimator, check, id=f"{kind.__name__}-{getattr(check, 'func', check).__name__}")


@pytest.mark.parametrize(("estimator", "check"), list(checks()))
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ending": lambda: nn.Softmax(1)},
        {"loss": "sparse_categorical_crossentropy"},
        {"loss": nn.NLLLoss(), "ending": lambda: nn.LogSoftmax(1)},
        {"loss": "bce", "outputs": 1},
        {"loss": nn.BCELoss(), "outputs": 1, "ending": nn.Sigmoid},
    ],
)
def test_probabilities_are_those_that_the_loss_trained(options):
    rows = slice(50 if options.get("outputs") else 0, None)
    x, labels = StandardScaler().fit_transform(X[rows]), LABELS[rows]
    classifier = SKLearnClassifier(build, model_kwargs=options, fit_kwargs=QUIET).fit(
        x, labels, validation_data=(x, labels)
    )
    own = classifier.predict_proba(x)[labels[:, None] == classifier.classes_]
    assert -np.log(own).mean() == pytest.approx(classifier.history_.history["val_loss"][-1], rel=1e-4)
    assert classifier.score(x, labels) > 0.9 and classifier.epoch_ == 20
    if options.get("outputs"):
        assert ((classifier.decision_function(x) > 0) == (classifier.predict(x) == "virginica")).all()


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), SKLearnClassifier(build, fit_kwargs=QUIET))
    grid = {"sklearnclassifier__model_kwargs__rate": [1e-6, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(X, LABELS)
    assert list(search.best_params_.values()) == [0.1]
    assert (pickle.loads(pickle.dumps(search)).predict(X) == LABELS).mean() > 0.9


def test_weights_are_given_by_label_or_routed():
    classifier = SKLearnClassifier(build, fit_kwargs=QUIET)
    assert "virginica" not in classifier.fit(X, LABELS, class_weight={"virginica": 0}).predict(X)
    with pytest.raises(ValueError, match="Did you mean 'virginica'"):
        classifier.fit(X, LABELS, class_weight={"virginia": 0})
    with config_context(enable_metadata_routing=True):
        classifier.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        assert cross_val_score(classifier, X, LABELS, cv=2, params={"sample_weight": (NUMBERS == 0) * 1.0}).max() < 0.7


def test_a_model_is_copied_unless_the_start_is_warm():
    model = build(X, X[:, :1], "mse")
    before = model.module[0].weight.detach().clone()
    regressor = SKLearnRegressor(model, fit_kwargs=QUIET).fit(X, X[:, 0])
    assert torch.equal(model.module[0].weight, before) and regressor.predict(X).shape == (150,)
    assert regressor.set_params(warm_start=True).fit(X, X[:, 0]).model_.optimizer.iterations == 200
    with pytest.raises(ValueError, match="compiled kt.Model"):
        SKLearnRegressor(model.module).fit(X, X[:, 0])


def test_a_trained_encoder_as_a_step():
    encoder = kt.Model(nn.Linear(4, 6), device="cpu")
    pipeline = make_pipeline(SKLearnTransformer(encoder, fit_kwargs={"epochs": 0}), LogisticRegression(max_iter=500))
    assert pipeline.fit(X, LABELS).score(X, LABELS) > 0.9
    np.testing.assert_array_equal(pipeline[0].transform(X), encoder.predict(X, verbose=0))


def test_without_scikit_learn_the_error_says_what_to_install():
    script = "import sys; sys.modules['sklearn'] = None; import kerastorch as kt; print('imported'); kt.wrappers"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "imported\n" and 'pip install ".[sklearn]"' in done.stderr
