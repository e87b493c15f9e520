"""Settings shared by the tests and the docstring examples."""

import os

os.environ["KERAS_BACKEND"] = "torch"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import hypothesis
import numpy as np
import pytest
import torch

import kerastorch as kt

hypothesis.settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded(request, doctest_namespace):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    kt.utils.set_random_seed(0)
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(kt=kt, np=np, torch=torch, nn=torch.nn)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
