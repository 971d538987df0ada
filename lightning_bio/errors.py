"""The exceptions that a user can remedy, and helpers to raise and describe them."""

import math
import re
import textwrap


class InputError(ValueError):
    """An invalid option or file. The command line prints its message without a traceback."""


class StorageError(RuntimeError):
    """A disk, device, database or server failed. Repeating the command can finish the work."""

    def __init__(self, store: str, cause: BaseException | str) -> None:
        super().__init__(store, str(cause).strip().partition("\n")[0][:400])

    def __str__(self) -> str:
        return f"{self.args[0]} failed: {self.args[1]}"


def check_range(name: str, value: float, low: float, high: float = math.inf) -> None:
    """Raise `InputError` for the option `name` unless `value` is finite and in [`low`, `high`]."""
    if not (low <= value <= high and math.isfinite(value)):
        allowed = f"at least {low:,}" if high == math.inf else f"between {low:,} and {high:,}"
        raise InputError(f"{name} must be {allowed}, not {value}")


def summarize_error(error: BaseException) -> str:
    """Return the first sentence of the message of `error`, in at most 160 characters."""
    first_sentence = re.split(r"(?<=\w)\. |\n", str(error))[0]
    return textwrap.shorten(first_sentence, 160, placeholder="…")
