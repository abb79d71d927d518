"""The package's logger and progress bars. Both write to standard error."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("kgc_ray")

_MIN_LOGGED_SECONDS = 1  # shorter durations are not logged
_TERMINAL_DELAY_SECONDS = 1  # before a progress bar first appears on a terminal
_LOG_DELAY_SECONDS = 5  # before the first progress line in a log
_MIN_LOG_INTERVAL_SECONDS = 15  # between progress lines in a log
_MAX_LOG_INTERVAL_SECONDS = 600  # after which tqdm's monitor thread forces a progress line
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def replace_control_characters(text: str) -> str:
    """Return `text` with a space for each terminal or text-direction control character except the newline."""
    return _CONTROL_CHARACTERS.sub(" ", text)


class _SafeFormatter(logging.Formatter):
    """Keeps the graph text in a message from injecting terminal escape sequences."""

    def format(self, record: logging.LogRecord) -> str:
        return replace_control_characters(super().format(record))


def show_logs() -> None:
    """Print this package's messages, unless the application has given them a handler."""
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_SafeFormatter())
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


@contextmanager
def log_duration(label: str) -> Iterator[None]:
    """Log the duration of the block under `label`, if it is at least `_MIN_LOGGED_SECONDS`."""
    start_time = time.monotonic()
    yield
    if (seconds := time.monotonic() - start_time) >= _MIN_LOGGED_SECONDS:
        log.info(f"{label}: {seconds:.0f} s.")


class _LogWriter:
    """A file object that logs each update of a progress bar as a line, for output that is not a terminal."""

    def write(self, text: str) -> None:
        if text.strip():
            log.info(text.strip())

    def flush(self) -> None:
        pass


def create_progress_bar(label: str, total: int, unit: str, *, initial: int = 0, enabled: bool = True) -> Any:
    """Return a tqdm bar from `initial` to `total`. It writes log lines if standard error is not a terminal."""
    from tqdm import tqdm

    options = {"desc": label, "total": total, "unit": unit, "initial": initial, "disable": not enabled}
    if sys.stderr.isatty():
        return tqdm(**options, delay=_TERMINAL_DELAY_SECONDS)
    bar_format = "{desc}: {n_fmt}/{total_fmt} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]"
    return tqdm(
        **options,
        file=_LogWriter(),
        bar_format=bar_format,
        mininterval=_MIN_LOG_INTERVAL_SECONDS,
        maxinterval=_MAX_LOG_INTERVAL_SECONDS,
        delay=_LOG_DELAY_SECONDS,
    )
