"""The one error that a bad file raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class FileError(ValueError):
    """A file is damaged, foreign, past a limit, or does not fit the model. The message names it."""

    def __init__(self, file: object, problem: object) -> None:
        super().__init__(str(file), str(problem))

    def __str__(self) -> str:
        return "Cannot load {}: {}".format(*self.args)


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Turn whatever a file's contents make the block raise into a FileError."""
    try:
        yield
    except (FileError, FileNotFoundError, IsADirectoryError, PermissionError, ImportError):
        raise
    except Exception as error:
        problem = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise FileError(file, problem) from error
