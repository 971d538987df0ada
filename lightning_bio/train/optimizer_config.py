"""A model's optimizer and scheduler as comparable data, and checks of options that they ignore."""

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lightning_bio.errors import InputError

ADAM_OPTIONS = ("lr", "lr_decay", "weight_decay")
"""The model options that only the default optimizer reads."""


@dataclass(frozen=True)
class OptimizerConfig:
    """The classes and keyword arguments of an optimizer and its learning rate scheduler.

    Args:
        options: The keyword arguments of `optimizer`.
        lr_decay: The learning rate decays exponentially, per step, to this fraction of its start.
        schedule: A scheduler class that steps per epoch, as with LightningCLI's `--lr_scheduler`.
        schedule_options: The keyword arguments of `schedule`.
    """

    optimizer: type[Optimizer]
    options: Mapping[str, Any]
    lr_decay: float = 1.0
    schedule: type | None = None
    schedule_options: Mapping[str, object] = field(default_factory=dict)

    @property
    def lr(self) -> float | None:
        return self.options.get("lr")

    @property
    def group_key(self) -> str:
        """A string that is equal for all members of a population.

        It omits `lr`, unless there is a `schedule`, which may depend on the absolute rate.
        """
        options = dict(self.options)
        if not self.schedule:
            options.pop("lr", None)
        return repr((self.optimizer, options, self.lr_decay, self.schedule, self.schedule_options))

    def read_trainer(self, trainer: Trainer | None) -> tuple[float, bool]:
        """Return the arguments `step_count` and `allows_fused` that `trainer` implies."""
        if trainer is None:
            return math.inf, True
        # Estimating starts the training loader, so it is avoided unless the rate decays.
        step_count = trainer.estimated_stepping_batches if self.lr_decay != 1 else math.inf
        # A fused step unscales gradients itself, too late for clipping under mixed precision.
        return step_count, not (trainer.gradient_clip_val and trainer.precision == "16-mixed")

    def build_optimizer(
        self,
        parameters: Iterable[Tensor],
        step_count: float = math.inf,
        allows_fused: bool = True,
        **overrides: object,
    ) -> Any:
        """Return an optimizer of `parameters` and its scheduler, as `configure_optimizers` does.

        Args:
            step_count: The number of steps over which `lr_decay` is spread.
            allows_fused: If False, the option `fused` is turned off.
            overrides: Replacements for entries of `options`.
        """
        options = {**self.options, **overrides}
        if options.get("fused") and not allows_fused:
            options["fused"] = False
        optimizer = self.optimizer(parameters, **options)
        if self.schedule:
            scheduler = self.schedule(optimizer, **self.schedule_options)
            monitor = {"monitor": scheduler.monitor} if hasattr(scheduler, "monitor") else {}
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **monitor}}
        if self.lr_decay == 1:
            return {"optimizer": optimizer}
        decay = self.lr_decay
        scheduler = LambdaLR(optimizer, lambda step: decay ** (step / max(step_count, 1)))
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def reject_changed_options(
    model_type: type, values: Mapping[str, object], names: Iterable[str], condition: str
) -> None:
    """Raise `InputError` if one of the options `names` of `model_type` is not at its default.

    Configs and checkpoints list every option, so only a changed value shows that a user set it.

    Args:
        values: The model's options.
        condition: When these options are ignored, such as "with --optimizer SGD".
    """
    defaults = _collect_defaults(model_type)
    for name in names:
        if name in values and values[name] != defaults[name]:
            raise InputError(f"model.{name} has no effect {condition}; remove it")


@cache
def _collect_defaults(model_type: type) -> dict[str, object]:
    """Return the constructor defaults of `model_type`, including the inherited ones."""
    defaults = {}
    for ancestor in reversed(model_type.__mro__):
        constructor = vars(ancestor).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        for name, parameter in inspect.signature(constructor).parameters.items():
            if parameter.default is not parameter.empty:
                defaults[name] = parameter.default
    return defaults
