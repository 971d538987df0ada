"""The samplers, pruners and studies of a search.

This package is callable: `lightning_bio.search(…)` calls `lightning_bio.api.calls.search`.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_bio.search.pruning import LeadersPruner
from lightning_bio.search.sampler import GeneticSampler, suggest_counts

__all__ = ["GeneticSampler", "LeadersPruner", "suggest_counts"]


class _CallableModule(ModuleType):
    def __call__(self, *args: object, **kwargs: object) -> Any:
        return import_module("lightning_bio.api.calls").search(*args, **kwargs)


sys.modules[__name__].__class__ = _CallableModule
