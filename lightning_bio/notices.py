"""Notices and warnings that a command prints beside its results."""

import logging
import sys
import threading
from collections.abc import Collection
from functools import cache
from typing import TextIO

from tqdm import tqdm

from lightning_bio.redaction import redact_secrets

printed_notices: set[str] = set()
"""The notices of the current command, which prints each only once."""
command_is_running = threading.Event()

_logger = logging.getLogger(__name__)


def print_notice(text: str, file: TextIO | None = None) -> None:
    """Print `text` with its secrets masked, once per command. `file` defaults to stdout."""
    if text not in printed_notices:
        printed_notices.add(text)
        # In a Python call the stream is the user's, and its encoding may lack some characters.
        encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
        printable = redact_secrets(text).encode(encoding, "backslashreplace").decode(encoding)
        tqdm.write(printable, file)  # above any progress bar


def print_library_notice(text: str) -> None:
    """Print `text` to stderr, for a library function that a user's code has called.

    It is printed at every call, except within a command, which builds a network many times.
    """
    if not command_is_running.is_set():
        printed_notices.discard(text)
    print_notice(text, sys.stderr)


def format_names(names: Collection[str], max_count: int = 6) -> str:
    """Join the first `max_count` of `names` and count the rest, as in "a, b and 3 more"."""
    text = ", ".join(list(names)[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text


@cache
def warn_once(message: str) -> None:
    """Log the warning `message` once per process, although each run of a sweep reads the data."""
    _logger.warning(message)
