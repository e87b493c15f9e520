"""The recipes in docs/callbacks.md, run against stand-ins for the libraries that they call."""

import re
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from sklearn.datasets import load_digits
from torch import nn

import kerastorch as kt

PAGE = (Path(__file__).parents[2] / "docs/callbacks.md").read_text()


def run_recipe(library, stand_in):
    (code,) = [block for block in re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL) if f"{library}." in block]
    x, y = load_digits(return_X_y=True)
    model = kt.Model(nn.Linear(64, 10))
    model.compile("adam", "sparse_categorical_crossentropy")
    exec(code, names := {"kt": kt, "nn": nn, "x": x[:64], "y": y[:64], "model": model, library: stand_in})
    return names


def test_optuna_pruning_ends_the_fit():
    objective = run_recipe("optuna", MagicMock(TrialPruned=TimeoutError))["objective"]
    trial = MagicMock(suggest_float=lambda *args, **kwargs: 0.01, should_prune=MagicMock(side_effect=[False, True]))
    with pytest.raises(TimeoutError):
        objective(trial)
    assert [call.args[1] for call in trial.report.call_args_list] == [0, 1]


def test_mlflow_gets_each_epoch():
    losses = run_recipe("mlflow", mlflow := MagicMock())["model"].history.history["loss"]
    mlflow.log_metrics.assert_called_with({"loss": losses[1]}, step=1)


def test_wandb_gets_each_epoch():
    names = run_recipe("wandb", MagicMock())
    names["run"].log.assert_called_with({"loss": names["model"].history.history["loss"][1], "epoch": 1})
