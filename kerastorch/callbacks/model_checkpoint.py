"""Saves the model as it trains."""

import math
import os
import re
import string
from pathlib import Path

from kerastorch.callbacks.arguments import frequency
from kerastorch.callbacks.callback import only_if
from kerastorch.callbacks.monitor import MonitorCallback
from kerastorch.callbacks.reporting import say
from kerastorch.protocols import Logs, PathLike
from kerastorch.utils.checks import optional_number, whole_number
from kerastorch.utils.errors import unknown


class ModelCheckpoint(MonitorCallback):
    """Saves the model, or its weights, after each epoch or every `save_freq` batches.

    `filepath` may hold `{epoch}`, `{batch}` (both counted from 1) and log keys. `every_n_epochs` saves less often, and
    `max_to_keep` deletes the older files that this callback wrote. The best value lasts from one `fit` of a model to
    the next.

    >>> model = kt.Model(nn.Linear(2, 1))
    >>> model.compile("sgd", "mse")
    >>> checkpoint = kt.callbacks.ModelCheckpoint("run/{epoch:02d}.h5", every_n_epochs=2, max_to_keep=2)
    >>> _ = model.fit(np.ones((4, 2)), np.ones(4), epochs=7, verbose=0, callbacks=[checkpoint])
    >>> sorted(os.listdir("run"))
    ['04.h5', '06.h5']
    """

    _saved = ("best", "_kept", "_last_step")

    def __init__(
        self,
        filepath: PathLike,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
        *,
        every_n_epochs: int = 1,
        max_to_keep: int | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.filepath = os.fspath(filepath)
        self.verbose, self.save_best_only, self.save_weights_only = verbose, save_best_only, save_weights_only
        self.save_freq = frequency("save_freq", save_freq)
        self.initial_value_threshold = initial_value_threshold
        self.every_n_epochs = whole_number("every_n_epochs", every_n_epochs)
        self.max_to_keep = optional_number("max_to_keep", max_to_keep)
        self._fields = {field for _, field, _, _ in string.Formatter().parse(self.filepath) if field is not None}
        self._epoch = self._last_step = 0
        self._forget_model()
        if self.save_freq == "epoch":
            if "batch" in self._fields:
                raise ValueError("filepath holds {batch}, which needs a number of batches as save_freq.")
        elif every_n_epochs != 1:
            raise ValueError("Pass every_n_epochs or a number of batches as save_freq, not both.")
        elif any(key.startswith("val_") for key in self._fields | ({monitor} if save_best_only else set())):
            raise ValueError(
                f"save_freq={save_freq!r} saves between batches, where there are no validation results. "
                'Use training values such as "loss" in monitor and filepath, or save_freq="epoch".'
            )

    def _forget_model(self) -> None:
        self.best = self.initial_value_threshold
        self._kept: list[str] = []

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin(logs)
        self._last_step = 0

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    @only_if(lambda self: self.save_freq != "epoch")
    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if isinstance(self.save_freq, int) and self.model.run.total_steps - self._last_step >= self.save_freq:
            self._last_step = self.model.run.total_steps
            # Batch logs differ between processes, but saving is something that all or none must do.
            shared = self.model.strategy.gather(dict(logs or {}))[0]
            self._consider(self._epoch, shared | {"batch": batch + 1})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.save_freq == "epoch" and (epoch + 1) % self.every_n_epochs == 0:
            self._consider(epoch, logs or {})

    def _consider(self, epoch: int, logs: Logs) -> None:
        path = self._path(epoch, logs)
        value, reason = self.best, ""
        if self.save_best_only:
            if (value := self.get_monitor_value(logs)) is None:
                return
            if not self.improves(value, self.best):
                self._report(epoch, f"{self.monitor} did not improve" + self._from_best())
                return
            reason = f"{self.monitor} improved{self._from_best()} to {value:.5f}, "
        self._report(epoch, f"{reason}saving to {path}")
        (self.model.save_weights if self.save_weights_only else self.model.save)(path)
        self.best = value
        if self.max_to_keep:
            self._drop_old_files(path, self.max_to_keep)

    def _path(self, epoch: int, logs: Logs) -> str:
        values = logs | {"epoch": epoch + 1}
        run = self.model.run
        if run is not None and run.validates and not any(key.startswith("val_") for key in logs):
            values |= {field: math.nan for field in self._fields if field.startswith("val_")}
        for field in self._fields - values.keys():
            raise unknown(f"field in filepath {self.filepath!r}:", field, values)
        return self.filepath.format_map(values)

    def _drop_old_files(self, newest: str, keep: int) -> None:
        paths = [*(path for path in self._kept if path != newest), newest]
        self._kept = paths[-keep:]
        if self.model.is_main_process:
            # The list may have come from a backup, which must not be able to name files elsewhere.
            for path in filter(self._could_have_written, paths[:-keep]):
                Path(path).unlink(missing_ok=True)

    def _could_have_written(self, path: str) -> bool:
        parts = string.Formatter().parse(self.filepath)
        pattern = "".join(re.escape(text) + ("" if field is None else r"[^/\\]+") for text, field, _, _ in parts)
        return re.fullmatch(pattern, path) is not None

    def _from_best(self) -> str:
        return "" if self.best is None else f" from {self.best:.5f}"

    def _report(self, epoch: int, message: str) -> None:
        if self.verbose:
            say(self.model, f"Epoch {epoch + 1}: {message}")
