"""Each optimizer inside a step that Inductor compiles."""

import pytest
import torch
from torch import nn

import kerastorch as kt

NAMES = [name for name in kt.optimizers.__all__ if name[0].isupper() and not name.endswith("Optimizer")]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:jit_compile=True")
@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_fit_gives_the_eager_weights(name):
    results, x = [], torch.randn(32, 4)
    for path in ({"run_eagerly": True}, {"jit_compile": True}):
        torch.manual_seed(0)
        model = kt.Model(nn.Linear(4, 3), device="cpu")
        rate = kt.optimizers.schedules.CosineDecay(0.05, 20)
        optimizer = getattr(kt.optimizers, name)(rate, weight_decay=0.1, global_clipnorm=0.5, use_ema=True)
        model.compile(optimizer, "mse", **path)
        for _ in range(2):
            model.fit(x, x[:, :3], batch_size=8, epochs=2, shuffle=False, verbose=0)
        results.append(model.get_weights())
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
