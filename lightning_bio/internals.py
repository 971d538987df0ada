"""Every use of a private API of torch or Optuna, each with the reason for it.

`tests/test_internals.py` tests each one, so that a release that changes it fails there.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import Node

if TYPE_CHECKING:
    from optuna import Study

# torch


def find_hook(target: nn.Module | Tensor) -> str | None:
    """Describe a hook that applies to `target`, if any. torch has no public way to list hooks."""
    if isinstance(target, Tensor):
        if target._backward_hooks or target._post_accumulate_grad_hooks:
            return "a gradient hook"
        return None
    if target._forward_pre_hooks or target._forward_hooks:
        return "a forward hook"
    if target._backward_pre_hooks or target._backward_hooks:
        return "a backward hook"
    registry = torch.nn.modules.module
    if (
        registry._global_forward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_backward_pre_hooks
        or registry._global_backward_hooks
    ):
        return "a global hook"
    return None


def has_global_optimizer_hook() -> bool:
    """Return whether a hook is registered for the steps of all optimizers."""
    module = sys.modules["torch.optim.optimizer"]
    return bool(module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


def get_autograd_function(node: object) -> type[Function] | None:
    """Return the `Function` that created `node`, if any. The public API gives only its name."""
    return getattr(node, "_forward_cls", None)


def call_with_vmap(
    function: Callable[..., Sequence[object]],
    member_count: int,
    args: Sequence[object],
    axes: Sequence[int | None],
) -> list[Any]:
    """Return `torch.func.vmap(function, axes)(*args)`, where the mapped axis has `member_count`.

    Arguments and results are flat sequences, and may include values that are not tensors. The
    public function flattens pytrees, which takes longer than a small layer's forward pass.
    """
    functorch = torch._C._functorch
    level = functorch._vmap_increment_nesting(member_count, "error")
    try:
        batched_args: list[Any] = list(args)
        for index, axis in zip(range(len(args)), axes, strict=True):
            if axis is not None:
                batched_args[index] = functorch._add_batch_dim(batched_args[index], axis, level)
        return [
            functorch._remove_batch_dim(x, level, member_count, 0) if isinstance(x, Tensor) else x
            for x in function(*batched_args)
        ]
    finally:
        functorch._vmap_decrement_nesting()


def mark_as_parameter(tensor: Tensor) -> None:
    """Let `tensor` be assigned to a parameter, so that `self.weight += x` works under `vmap`."""
    tensor._is_param = True


def is_functorch_active() -> bool:
    """Return whether `vmap` or `grad` is running. Their tensors have no storage for a kernel."""
    return torch._C._are_functorch_transforms_active()


def has_saved_tensor_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as they are under gradient checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def get_current_autograd_node() -> Node | None:
    """Return the node that this thread's backward pass is executing, or None outside of one."""
    return torch._C._current_autograd_node()


def get_sequence_number(node: Any) -> int:
    """Return the creation index of `node`, or of the next node to be created if it is None.

    A forward pass that is recomputed during a backward pass uses it to find its original call.
    """
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def disable_subclass_dispatch() -> AbstractContextManager[None]:
    """Return the context in which, as torch's manual shows, a tensor subclass calls an operator."""
    return torch._C.DisableTorchFunctionSubclass()


def get_tensor_version(tensor: Tensor) -> int:
    """Return a counter of the writes to `tensor`. Comparing values would synchronize a GPU."""
    return 0 if tensor.is_inference() else tensor._version


def multiply_with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` by oneDNN. The public operator uses MKL, which is half as fast on AMD."""
    return torch.ops.mkldnn._linear_pointwise.default(a, b, None, "none", [], "")


def apply_fused_adamw(
    parameters: list[Tensor], grads: list[Tensor], state: Sequence[list[Tensor]], **options: Any
) -> None:
    """Update `parameters` in place by one AdamW step.

    For a small network, the public wrappers of this operator take longer than the update.

    Args:
        state: The lists `exp_avg`, `exp_avg_sq` and `step`, with one tensor per parameter.
        options: `lr`, `beta1`, `beta2`, `weight_decay` and `eps`.
    """
    means, squares, steps = state
    torch._foreach_add_(steps, 1)
    torch._fused_adamw_(
        parameters, grads, means, squares, [], steps, amsgrad=False, maximize=False, **options
    )


def scan(step: Callable[..., Any], state: object, inputs: object) -> Any:
    """Apply `step(state, x) -> (state, y)` along `inputs`, and return the last state and all y.

    No public loop can be exported with a dynamic number of steps.
    """
    from torch._higher_order_ops.scan import scan

    return scan(step, state, inputs)


def get_mersenne_twister_views(
    state: Tensor,
) -> tuple[NDArray[np.int32], NDArray[np.uint64], NDArray[np.uint64]]:
    """Return views of a CPU generator's `state`: the words left, the next index, the 624 words.

    With them a kernel continues torch's random stream, and draws dropout masks ten times as fast.
    """
    raw_bytes = state.numpy()
    return (
        raw_bytes[..., 8:12].view(np.int32),
        raw_bytes[..., 16:24].view(np.uint64),
        raw_bytes[..., 24:5016].view(np.uint64),
    )


# Optuna


def get_trial_id(trial: Any) -> int:
    """Return the storage id of `trial`, with which `Trial` resumes one that was left running."""
    return trial._trial_id


def get_rdb_storage(study: "Study") -> Any:
    """Return the `RDBStorage` behind the cache of `study`, or None, for a custom transaction."""
    return getattr(study._storage, "_backend", None)


@contextmanager
def skip_enqueued_trial_lookup(study: "Study") -> Iterator[None]:
    """Keep `study.ask` from rereading all running trials to look for an enqueued one."""
    vars(study)["_pop_waiting_trial_id"] = lambda: None
    try:
        yield
    finally:
        del vars(study)["_pop_waiting_trial_id"]
