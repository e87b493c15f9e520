"""Every fast path against `run_eagerly=True`."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import kerastorch as kt
from kerastorch.engine.fast import kernels, linear, path, pooling, program, traced
from kerastorch.engine.fast.purity import Impure, Watch
from kerastorch.engine.fast.recording import record
from kerastorch.engine.fast.threads import on_threads

SPARSE = "sparse_categorical_crossentropy"
SETTINGS = {"scale": 1.0}
HISTORY = []


@pytest.fixture(autouse=True)
def record_short_jobs(monkeypatch):
    monkeypatch.setattr(traced, "STEPS_THAT_REPAY_RECORDING", dict.fromkeys(traced.Purpose, 2))


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.beta = function, 1.0
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def train(module, x, callbacks=lambda model: [], optimizer=None, device="cpu", epochs=3, **options):
    kt.utils.set_random_seed(0)
    SETTINGS["scale"] = 1.0
    model = kt.Model(copy.deepcopy(module), device=device)
    optimizer = optimizer(model.module) if optimizer else kt.optimizers.SGD(0.02, momentum=0.5)
    model.compile(optimizer, SPARSE, metrics=["accuracy"], **options)
    y = np.arange(len(x)) % 3
    history = model.fit(x, y, 16, epochs, 0, callbacks(model)).history
    return model, {"history": history, "state": model.module.state_dict()}


def assert_matches_eager(module, x, expected_path, jit_compile="auto", **options):
    fast, found = train(module, x, jit_compile=jit_compile, **options)
    plain, expected = train(module, x, run_eagerly=True, **options)
    assert expected_path in fast.execution_path
    assert "run_eagerly=True" in plain.execution_path
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)
    return fast, plain


def viewing_convnet():
    def forward(self, x):
        x = F.max_pool2d(self.norm(self.conv(x)).tanh(), 2)
        return self.head(self.depthwise(x).view(len(x), -1))

    layers = {"conv": nn.Conv2d(1, 8, 3), "norm": nn.BatchNorm2d(8), "depthwise": nn.Conv2d(8, 8, 3, groups=8)}
    return Net(forward, **layers, head=nn.Linear(8 * 36, 3))


def text_convnet(pool):
    layers = {"table": nn.Embedding(50, 32), "conv": nn.Conv1d(32, 128, 3, padding=1), "head": nn.Linear(128, 3)}
    return Net(lambda self, x: self.head(pool(self.conv(self.table(x).transpose(1, 2)).tanh(), 2)), **layers)


def small(function=lambda self, x: self.b(self.a(x).tanh() * self.beta * SETTINGS["scale"])):
    return Net(function, a=nn.Linear(4, 8), b=nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("build", "x", "expected_path"),
    [
        (viewing_convnet, lambda: torch.randn(40, 1, 18, 18), "channels-last"),
        (lambda: text_convnet(torch.amax), lambda: torch.randint(50, (40, 64)), "sequence convolution"),
        (lambda: text_convnet(torch.mean), lambda: torch.randint(50, (40, 64)), "sequence convolution"),
        (
            lambda: Net(
                lambda self, x: self.head(self.gru(x)[0].mean(1) + self.gru(x)[1].sum(0).repeat(1, 2)),
                gru=nn.GRU(2, 5, 2, batch_first=True, bidirectional=True),
                head=nn.Linear(10, 3),
            ),
            lambda: torch.randn(40, 9, 2),
            "GRU",
        ),
    ],
)
def test_tuned_kernels_train_to_the_same_weights(build, x, expected_path):
    fast, _ = assert_matches_eager(build(), x(), expected_path)
    assert all(parameter.is_contiguous() for parameter in fast.module.parameters())


def test_onednn_products_train_to_the_same_weights(monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(kernels, "MIN_LINEAR_PRODUCTS", 1)
    module = small(lambda self, x: self.b(self.a(x).relu_().sum(1)))
    assert_matches_eager(module, torch.randn(40, 5, 4), "oneDNN")
    assert_matches_eager(module, torch.randn(40, 5, 4), "compiled; tuned kernels: oneDNN", jit_compile=True)


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.a(x)


def under_autocast(self, x):
    with torch.autocast("cpu"):
        return self.a(x).float()


@pytest.mark.parametrize(
    "first",
    [
        counting,
        under_autocast,
        lambda self, x: checkpoint(lambda x: self.a(x).sin(), x, use_reentrant=False),
        lambda self, x: torch.func.vmap(self.a)(x),
        lambda self, x: sum(torch.func.jvp(self.a, (x,), (x.cos(),))),
    ],
)
def test_code_that_cannot_be_read_gets_onednn_products_where_each_is_safe(first, monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(kernels, "MIN_LINEAR_PRODUCTS", 1)
    module = small(lambda self, x: self.b(first(self, x).tanh().sum(1)))
    fast, _ = assert_matches_eager(module, torch.randn(40, 5, 4), "tuned kernels: oneDNN")
    assert fast.execution_path.startswith("eager")


@given(st.tuples(*[st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))] * 2))
def test_convolutions_on_tiny_maps_match_pytorchs(axes):
    size, kernel, stride, padding = zip(*axes, strict=True)
    size = [
        max(length, width) for length, width in zip(size, np.subtract(kernel, np.multiply(2, padding)), strict=True)
    ]
    layer, x = nn.Conv2d(128, 128, kernel, stride, padding), torch.randn(3, 128, *size, requires_grad=True)
    results = []
    for y in (layer(x), kernels.Kernels(True, True).call(layer, [x], {})):
        results.append((y, torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@given(st.tuples(st.integers(1, 3), st.integers(1, 3)), st.integers(3, 7), st.sampled_from([None, 2]), st.booleans())
def test_pools_spelt_out_for_inductor_match_pytorchs_on_ties_and_nans(window, size, stride, ceil_mode):
    x = torch.tensor([0.0, 1.0, 1.0, -torch.inf, torch.nan])[torch.randint(5, (2, size, 6, 3))].permute(0, 3, 1, 2)

    def step(x):
        y = F.max_pool2d(x := x.detach().requires_grad_(), window, stride, ceil_mode=ceil_mode)
        return [y, *torch.autograd.grad(y, x, torch.arange(y.numel()).view_as(y).float())]

    graph = record(step, [x]).graph
    pooling.spell_out_pools(graph)
    module = torch.fx.GraphModule(nn.Module(), graph)
    assert ("max_pool" not in str([node.target for node in graph.nodes])) == (
        not ceil_mode and (stride is None or window == (2, 2))
    )
    torch.testing.assert_close(module(x), step(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_quick_dropout_drops_at_its_rate_and_follows_the_seed(rate):
    x, mode = torch.ones(400, 500, requires_grad=True), kernels.Kernels(True, True)
    torch.manual_seed(0)
    first, second = (mode.call(nn.Dropout(rate), [x], {}) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(first, mode.call(nn.Dropout(rate), [x], {}))
    assert mode.used == {"dropout"}
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(rate**2, abs=0.004)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.parametrize("kind", ["none", "causal", "boolean", "added", "module"])
def test_attention_with_quick_dropout_matches_pytorchs_when_none_is_dropped(kind, monkeypatch):
    rates = []
    monkeypatch.setattr(kernels.dropout, "dropout", lambda x, rate: rates.append(rate) or x)
    x, seen = torch.randn(16, 2, 32, 8, requires_grad=True), torch.rand(32, 32) < 0.5
    seen[3] = False
    options = {"causal": {"is_causal": True}, "boolean": {"attn_mask": seen, "scale": 0.2}}
    options["added"] = {"attn_mask": torch.randn(32, 32).where(seen, -torch.inf)}
    layer = nn.MultiheadAttention(8, 2, batch_first=True)

    def attend(rate):
        if kind != "module":
            return F.scaled_dot_product_attention(x, x.flip(2), x.cos(), dropout_p=rate, **options.get(kind, {}))
        layer.dropout = rate
        return layer(*[x[:, 0]] * 3, key_padding_mask=seen[:16], need_weights=False)[0]

    outputs = attend(0.0), kernels.Kernels(True, True).call(attend, [0.25], {})
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sin().sum(), x)) for y in outputs], rtol=1e-4, atol=1e-5)
    assert rates == [0.25]


def test_a_small_replay_on_one_thread_gives_the_bits_of_two():
    module, x = nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 10)), torch.randn(64, 30)

    def weights(**options):
        model = kt.Model(copy.deepcopy(module), device="cpu")
        model.compile("adam", SPARSE, **options)
        model.fit(x, np.arange(64) % 10, epochs=5, shuffle=False, verbose=0)
        assert torch.get_num_threads() == 2 and model.execution_path.startswith("eager" if options else "replayed")
        return model.module.state_dict()

    torch.testing.assert_close(on_threads(2, weights), on_threads(2, weights, run_eagerly=True), rtol=0, atol=0)


def test_a_hook_that_keeps_activations_sees_pytorchs_layout():
    kept = []

    def callbacks(model):
        def attach(epoch, _):
            if epoch == 1:
                model.module.conv.register_forward_hook(lambda _, __, output: kept.append(output))

        return [kt.callbacks.LambdaCallback(on_epoch_begin=attach)]

    assert_matches_eager(viewing_convnet(), torch.randn(40, 1, 18, 18), "hooks", callbacks=callbacks)
    assert len(kept) == 12
    assert all(output.is_contiguous() for output in kept)


def test_a_write_through_a_view_reaches_its_base():
    def forward(self, x):
        maps = self.conv(x)
        maps.view(len(x), -1).mul_(0.5)
        return self.head(maps.mean((2, 3)))

    module = Net(forward, conv=nn.Conv2d(2, 8, 3), head=nn.Linear(8, 3))
    assert_matches_eager(module, torch.randn(40, 2, 18, 18), "stock kernels")


def counts_calls(self, x):
    self.beta += 0.1
    return self.b(self.a(x) * self.beta)


def appends_to_a_global(self, x):
    HISTORY.append(1)
    return self.b(self.a(x))


IMPURE = [
    counts_calls,
    appends_to_a_global,
    lambda self, x: self.b(self.a(x) * random.random()),
    lambda self, x: self.b(self.a(x) * np.random.rand()),
    lambda self, x, draw=random.gauss: self.b(self.a(x) * draw(0, 1)),
    lambda self, x: self.b(checkpoint(self.a, x, use_reentrant=False)),
]
UNTRACEABLE = [
    lambda self, x: self.b(self.a(x) if x.sum() > 0 else -self.a(x)),
    lambda self, x: self.b(self.a(x) * x.tolist()[0][0]),
    lambda self, x: self.b(self.a(x) * len(x[x > 0]) / 30),
]


@pytest.mark.parametrize("function", IMPURE)
def test_python_state_is_recognised(function):
    with pytest.raises(Impure):
        Watch([small(function)])


@pytest.mark.parametrize("function", IMPURE + UNTRACEABLE)
def test_what_cannot_be_compiled_falls_back_and_says_so_once(function):
    with pytest.warns(UserWarning, match="runs uncompiled") as caught:
        assert_matches_eager(small(function), torch.randn(40, 4), "not compiled", jit_compile=True)
    assert len([warning for warning in caught if "uncompiled" in str(warning.message)]) == 1


def test_a_missing_compiler_falls_back():
    from torch._inductor import config

    module = small(lambda self, x: self.b(self.a(x).sin() * 1.2345))
    with config.patch({"cpp.cxx": (None, "/no/such/compiler")}), pytest.warns(UserWarning, match="runs uncompiled"):
        assert_matches_eager(module, torch.randn(40, 4), "not compiled", jit_compile=True)


def change_rate(model):
    model.optimizer.learning_rate *= 0.5


CHANGES = [
    change_rate,
    lambda model: model.module.a.requires_grad_(False),
    lambda model: setattr(model.module, "beta", 3.0),
    lambda model: SETTINGS.update(scale=3.0),
    lambda model: model.set_weights([np.ones_like(weight) for weight in model.get_weights()]),
    lambda model: setattr(model.module.a.weight, "data", model.module.a.weight.data * 2),
    lambda model: model.module.a.register_forward_hook(lambda _, __, output: output * 2),
]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_recorded_step_follows_what_callbacks_change(change, hook, jit_compile):
    def callbacks(model):
        return [kt.callbacks.LambdaCallback(**{hook: lambda index, _: index == 1 and change(model)})]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jit_compile")
        taken = "hooks" if change is CHANGES[-1] else "compiled; " if jit_compile else "replayed ("
        assert_matches_eager(small(), torch.randn(40, 4), taken, jit_compile, callbacks=callbacks)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda _: kt.optimizers.AdamW(kt.optimizers.schedules.CosineDecay(0.01, 9), global_clipnorm=0.5, use_ema=True),
        lambda _: kt.optimizers.RMSprop(gradient_accumulation_steps=2),
        lambda module: torch.optim.Adam(module.parameters()),
    ],
)
def test_a_compiled_step_works_with_each_kind_of_update(optimizer):
    module = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    assert_matches_eager(module, torch.randn(40, 4), "compiled; ", jit_compile=True, optimizer=optimizer)


def relu_pool(self, x):
    return self.head(F.max_pool2d(F.relu(self.conv(x), inplace=True), 3, 2).flatten(1))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3)), (4,)),
        (lambda: Net(relu_pool, conv=nn.Conv2d(1, 4, 3), head=nn.Linear(16, 3)), (1, 7, 7)),
        (lambda: Net(lambda self, x: self.b(self.a(x)[0][:, -1]), a=nn.LSTM(4, 8), b=nn.Linear(8, 3)), (5, 4)),
        (lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8), nn.Flatten(), nn.Linear(20, 3)), (5, 4)),
        (lambda: small(lambda self, x: self.b(self.a(x.mul_(2)) * torch.tensor([1.0]).add_(1))), (4,)),
        (lambda: small(lambda self, x: self.b(self.a(x.data) + self.a.bias.data)), (4,)),
    ],
)
def test_a_replay_gives_the_very_bits_of_the_eager_step(build, shape):
    module, x = build(), torch.randn(40, *shape)
    (fast, found), (plain, expected) = train(module, x), train(module, x, run_eagerly=True)
    assert fast.execution_path.startswith("replayed")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    y = np.arange(40) % 3
    results = [
        (model.evaluate(x, y, 8, 0), model.predict(x, 8, 0), kt.utils.set_random_seed(0))[:2]
        + tuple(model.train_on_batch(x[i : i + 8], y[i : i + 8]) for i in range(5))
        for model in (fast, plain)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_generator_that_changes_the_module_is_noticed():
    def fit(**options):
        kt.utils.set_random_seed(0)
        model = kt.Model(small(), device="cpu")
        model.compile("sgd", SPARSE, **options)

        def batches():
            for step in range(30):
                model.module.beta = 1 + step // 10
                yield torch.randn(8, 4), torch.arange(8) % 3

        model.fit(batches(), verbose=0)
        return model.get_weights()

    torch.testing.assert_close(fit(), fit(run_eagerly=True), rtol=0, atol=0)


def test_a_late_label_out_of_range_is_named_on_every_path():
    batches = [(torch.randn(16, 4), torch.arange(16) % classes) for classes in (3, 3, 3, 3, 4)]
    for jit_compile in (False, True):
        model = kt.Model(small(), device="cpu")
        model.compile(kt.optimizers.SGD(0.02, momentum=0.5), SPARSE, metrics=["accuracy"], jit_compile=jit_compile)
        with pytest.raises(ValueError, match="labels 0 to 3"):
            model.fit(iter(batches), verbose=0)


def test_tuned_kernels_compile():
    assert_matches_eager(text_convnet(torch.amax), torch.randint(50, (40, 64)), "compiled; tuned", jit_compile=True)
    assert_matches_eager(viewing_convnet(), torch.randn(40, 1, 19, 18), "compiled; tuned", jit_compile=True)


def test_rates_ragged_batches_validation_and_later_calls_trace_once_for_each_phase(monkeypatch):
    traces, build = [], program.record
    monkeypatch.setattr(program, "record", lambda *args: traces.append(1) or build(*args))
    x, y = torch.randn(40, 4), np.arange(40) % 3
    model = kt.Model(small(), device="cpu")
    model.compile(kt.optimizers.SGD(0.02, momentum=0.5), SPARSE, metrics=["accuracy"], jit_compile=True)
    for _ in range(2):
        schedule = kt.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
        model.fit(x, y, 16, 3, 0, [schedule], validation_data=(x, y))
        found = model.evaluate(x, y, 16, 0), model.predict(x, 16, 0)
    assert len(traces) == 3
    logits = model.module(x).detach()
    assert found[0][0] == pytest.approx(F.cross_entropy(logits, torch.tensor(y)).item(), rel=1e-5)
    np.testing.assert_allclose(found[1], logits, atol=1e-6)


def test_auto_compiles_only_a_job_that_is_sure_to_be_long(monkeypatch):
    monkeypatch.setattr(path, "STEPS_THAT_REPAY_COMPILING", 12)
    x = torch.randn(40, 4)
    assert_matches_eager(small(), x, "too short", epochs=3)
    assert_matches_eager(small(), x, "compiled; ", epochs=4)
    stop = lambda _: [kt.callbacks.EarlyStopping("loss", min_delta=9)]  # noqa: E731
    assert_matches_eager(small(), x, "too short", epochs=1000, callbacks=stop)


@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_a_fast_run_resumes_to_the_same_bits(tmp_path, jit_compile):
    module = nn.Sequential(nn.Linear(4, 1024), nn.Dropout(0.3), nn.Linear(1024, 3))
    x = torch.randn(40, 4)

    def attempt(crash_at=None):
        def callbacks(model):
            crash = kt.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (epoch != crash_at))
            return [crash, kt.callbacks.BackupAndRestore(tmp_path, save_freq=2)]

        return train(module, x, callbacks, lambda _: "adam", jit_compile=jit_compile)

    model, expected = attempt()
    assert "dropout" in model.execution_path
    with pytest.raises(ZeroDivisionError):
        attempt(crash_at=2)
    torch.testing.assert_close(attempt()[1], expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph_trains_to_the_same_weights():
    def callbacks(model):
        return [kt.callbacks.LambdaCallback(on_epoch_end=lambda *_: change_rate(model))]

    options = {"device": "cuda", "callbacks": callbacks, "optimizer": lambda _: "adam"}
    assert_matches_eager(small(), torch.randn(40, 4), "compiled; ", jit_compile=True, **options)
