"""Brain-inspired networks on Lightning, trained a population at a time."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_bio.api.calls import activity, compare, fit, load, report, runs, search, sweep

__version__ = "0.1.0"
__all__ = ["activity", "compare", "fit", "load", "report", "runs", "search", "sweep"]


def __getattr__(name: str) -> object:
    """Import the function `name` on first use, since importing any submodule runs this module.

    `search` is also a subpackage, so that name returns the subpackage, which is callable.
    """
    if name not in __all__:
        raise AttributeError(f"module 'lightning_bio' has no attribute {name!r}")
    calls = import_module("lightning_bio.api.calls")
    if name != "search":
        return getattr(calls, name)
    with calls.preserve_global_state(is_seeded=False):
        return import_module("lightning_bio.search")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
