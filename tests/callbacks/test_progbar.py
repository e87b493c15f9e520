import io
import re
import sys

import pytest

import kerastorch as kt
from kerastorch.callbacks import progbar_logger
from tests.callbacks.helpers import X, Y, fit, regressor


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def screen(text):
    """The lines that stay in view once carriage returns have done their work."""
    lines = []
    for written in text.split("\n"):
        line = ""
        for part in written.split("\r"):
            line = part + line[len(part) :]
        lines.append(line.rstrip())
    return [line for line in lines if line]


def test_a_file_gets_one_line_an_epoch_with_historys_numbers(capsys):
    history = fit(regressor(), epochs=3, verbose="auto", validation_data=(X, Y)).history
    out, err = capsys.readouterr()
    assert not err and "\r" not in out
    assert len(out.splitlines()) == 3
    for epoch, line in enumerate(out.splitlines()):
        assert line.startswith(f"Epoch {epoch + 1}/3 - 5/5 - ")
        assert line.endswith(f"loss: {history['loss'][epoch]:.4f} - val_loss: {history['val_loss'][epoch]:.4f}")


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_the_bar_moves_and_leaves_clean_lines(kind, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := kind())
    monkeypatch.setattr(progbar_logger, "REDRAW_SECONDS", 0)
    chatty = kt.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: print("mine"))
    model = regressor()
    fit(model, chatty, epochs=2, verbose=1, validation_data=(X, Y))
    model.evaluate(X, Y)
    model.predict(X)
    assert re.search(r"Epoch 2/2 3/5 \|.*loss: ", out.getvalue())
    titles = [line.split(" - ")[0] for line in screen(out.getvalue())]
    assert titles == ["mine", "Epoch 1/2", "mine", "Epoch 2/2", "Evaluate", "Predict"]


def test_a_narrow_terminal_gets_whole_numbers(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := Terminal())
    monkeypatch.setattr(progbar_logger, "REDRAW_SECONDS", 0)
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda file: (62, 20))
    fit(regressor(metrics=["mae"]), verbose=1)
    bars = [part.rstrip() for part in out.getvalue().split("\r") if "|" in part and "loss" in part]
    assert len(bars) == 5 and all(re.search(r"loss: \d+\.\d{4}$", bar) for bar in bars)


def test_logs_are_read_only_for_a_redraw(monkeypatch):
    monkeypatch.setattr(sys, "stdout", Terminal())
    monkeypatch.setattr(progbar_logger, "REDRAW_SECONDS", 1e9)
    monkeypatch.setattr("kerastorch.engine.logs.LazyLogs.fill", lambda self: pytest.fail("read"))
    fit(regressor(), verbose=1)


@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (2, 2)])
def test_quieter_levels_draw_no_bar(verbose, lines, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := Terminal())
    fit(regressor(), epochs=2, verbose=verbose)
    assert "\r" not in out.getvalue() and out.getvalue().count("\n") == lines


def test_unknown_length_and_an_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := Terminal())
    monkeypatch.setattr(progbar_logger, "REDRAW_SECONDS", 0)

    def batches():
        yield from [(X, Y)] * 3
        raise OSError("gone")

    with pytest.raises(OSError, match="gone"):
        regressor().fit(batches(), epochs=None)
    assert "Epoch 1 1/? " in out.getvalue() and screen(out.getvalue()) == []
