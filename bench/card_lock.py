"""Gives one process at a time the card."""

import fcntl
import os
from contextlib import ContextDecorator
from pathlib import Path


class CardLock(ContextDecorator):
    """Reentrant. A file lock, because the system frees that when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_CREAT | os.O_RDWR)
        self._depth = 0

    def __enter__(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            fcntl.flock(self._file, fcntl.LOCK_UN)
