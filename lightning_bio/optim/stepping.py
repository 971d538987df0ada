"""An optimizer step with little Python overhead, and with a learning rate for each member."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from lightning_bio.internals import apply_fused_adamw

ELEMENTWISE_OPTIMIZERS = (
    *(torch.optim.Adadelta, torch.optim.Adagrad, torch.optim.Adam, AdamW, torch.optim.Adamax),
    *(torch.optim.NAdam, torch.optim.RAdam, torch.optim.RMSprop, torch.optim.SGD),
)
"""Their update of a weight depends only on its gradients, and is linear in the learning rate."""


class MemberRates:
    """Gives each member of a population its own learning rate.

    The optimizer steps with a learning rate of 1, and each weight's update is then scaled. That
    costs two passes over the weights, whereas a parameter group per member would cost a call each.

    Args:
        rates: For each parameter, the learning rate of each weight. By default nothing is scaled.
    """

    def __init__(self, rates: Mapping[Tensor, Tensor] | None = None) -> None:
        # Each rate is paired with a buffer for the parameter's values before the step.
        self._rates = {
            parameter: (torch.empty_like(parameter), rate)
            for parameter, rate in (rates or {}).items()
        }

    @contextmanager
    def scale_updates(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Multiply the changes that the block makes to `parameters` by their learning rates."""
        entries = []
        if self._rates:
            entries = [(parameter.data, *self._rates[parameter]) for parameter in parameters]
        for weights, previous_weights, _ in entries:
            previous_weights.copy_(weights)
        yield
        for weights, previous_weights, rate in entries:
            torch.lerp(previous_weights, weights, rate, out=weights)


class OptimizerStep:
    """Steps an `optimizer` that has one parameter group, and scales its updates by `rates`."""

    def __init__(self, optimizer: Optimizer, rates: MemberRates) -> None:
        self.optimizer = optimizer
        self._rates = rates
        (self._group,) = optimizer.param_groups
        self.is_fused = is_fused_adamw(optimizer)

    def zero_grad(self) -> None:
        for parameter in self._group["params"]:
            parameter.grad = None

    def __call__(self, lr: float | Tensor) -> None:
        """Update the parameters that have gradients, with the learning rate `lr`.

        A CUDA graph passes `lr` as a tensor, since it would record a number as a constant.
        """
        parameters = [p for p in self._group["params"] if p.grad is not None]
        if not parameters:
            return
        with torch.no_grad(), self._rates.scale_updates(parameters):
            # The optimizer's own first step creates its state.
            if self.is_fused and all(map(self.optimizer.state.get, parameters)):
                self._run_fused_step(parameters, lr)
            else:
                scheduled_lr = self._group["lr"]
                self._group["lr"] = lr
                self.optimizer.step()
                self._group["lr"] = scheduled_lr

    def _run_fused_step(self, parameters: list[Tensor], lr: float | Tensor) -> None:
        """Update `parameters` by one fused AdamW step at the learning rate `lr`."""
        states = [self.optimizer.state[parameter] for parameter in parameters]
        beta1, beta2 = self._group["betas"]
        grads: list[Tensor] = [p.grad for p in parameters if p.grad is not None]
        apply_fused_adamw(
            parameters,
            grads,
            [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")],
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=self._group["weight_decay"],
            eps=self._group["eps"],
        )


def is_fused_adamw(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is a fused `AdamW`, with neither `amsgrad` nor `maximize`."""
    group = optimizer.param_groups[0]
    return (
        type(optimizer) is AdamW
        and bool(group["fused"])
        and not (group["amsgrad"] or group["maximize"])
    )
