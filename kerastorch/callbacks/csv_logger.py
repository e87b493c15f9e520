"""Writes each epoch's logs to a CSV file."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kerastorch.callbacks.callback import Callback
from kerastorch.callbacks.reporting import plain
from kerastorch.protocols import Logs, PathLike, State
from kerastorch.saving.atomic import atomic_write


def _cell(value: Any) -> str:
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # A spreadsheet would run it as a formula.
    return str(plain(value))


class CSVLogger(Callback):
    """Writes a row for each epoch: `epoch`, then the sorted log keys, with `NA` where one was not logged.

    A key that first appears later gets a new column. `append=True` keeps the rows that the file holds.

    >>> model = kt.Model(nn.Linear(2, 1))
    >>> model.compile("sgd", "mse", metrics=["mae"])
    >>> _ = model.fit(np.ones((4, 2)), np.ones(4), verbose=0, callbacks=[kt.callbacks.CSVLogger("log.csv")])
    >>> Path("log.csv").read_text().splitlines()[0]
    'epoch,loss,mae'
    """

    def __init__(self, filename: PathLike, separator: str = ",", append: bool = False) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"separator must be one character, but it is {separator!r}.")
        self.filename, self.sep, self.append = os.fspath(filename), separator, append
        self._columns = ["epoch"]
        self._rows: list[list[str]] = []
        self._file_is_current = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # The file stays as it is until there is a row to write, or a backup says what it should hold.
        self._columns, self._rows, self._file_is_current = ["epoch"], [], False
        if not self.model.is_main_process:
            return
        Path(self.filename).parent.mkdir(parents=True, exist_ok=True)
        with open(self.filename, "a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            lines = [line for line in csv.reader(file, delimiter=self.sep) if line] if self.append else []
        if lines:
            self._columns, *self._rows = lines
            if self._columns[0] != "epoch":
                raise ValueError(
                    f"Cannot append to {self.filename}: its first column is {self._columns[0]!r}, not 'epoch'. "
                    "Check the separator, or pass another file name."
                )

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.model.is_main_process:
            return
        cells = {_cell(key): _cell(value) for key, value in (logs or {}).items()} | {"epoch": str(epoch)}
        new_columns = sorted(cells.keys() - self._columns)
        self._columns += new_columns
        self._rows.append([cells.get(column, "NA") for column in self._columns])
        if new_columns or not self._file_is_current:
            self._rewrite()
        else:
            with open(self.filename, "a", newline="", encoding="utf-8") as file:
                file.write(self._text(self._rows[-1:]))

    def state_dict(self) -> State:
        return {"text": self._text([self._columns, *self._rows]), "sep": self.sep}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.model.is_main_process:
            self._columns, *self._rows = csv.reader(io.StringIO(state["text"], newline=""), delimiter=state["sep"])
            self._rewrite()

    def _text(self, rows: Iterable[list[str]]) -> str:
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self.sep).writerows(row + ["NA"] * (len(self._columns) - len(row)) for row in rows)
        return text.getvalue()

    def _rewrite(self) -> None:
        with atomic_write(self.filename) as temporary:
            temporary.write_text(self._text([self._columns, *self._rows]), encoding="utf-8", newline="")
        self._file_is_current = True
