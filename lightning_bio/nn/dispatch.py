"""Deciding whether a layer may take a fast path, and keeping autograd correct where it does.

Two features of autograd need support:

- Double backward. No kernel has second derivatives, so a kernel's backward pass either
  differentiates the equivalent torch code or raises an error.
- Recomputation. Gradient checkpointing and `torch.compile` run parts of a forward pass again during
  the backward pass. A stateful layer must then use the state that it had in the original call.
"""

import math
import os
import platform
from collections import deque
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_bio.internals import (
    find_hook,
    get_autograd_function,
    get_current_autograd_node,
    get_sequence_number,
    has_saved_tensor_hooks,
    is_functorch_active,
    multiply_with_onednn,
)

FAST_GPU_VARIABLE = "LIGHTNING_BIO_FAST_GPU"
"""Enables the GPU fast paths, which are off by default until they have been verified on a GPU."""

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# Below this number of multiplications, oneDNN's setup costs more time than it saves.
_MIN_ONEDNN_MULTIPLICATIONS = 1_000_000

# A layer may be called many times before the backward pass, as in a loop over time steps. Its
# record of calls holds this number of values in total, but never fewer calls than the minimum.
_MAX_RECORDED_VALUES = 1 << 19
_MIN_RECORDED_CALLS = 64
# A call is identified by this number of values of its input, up to a relative rounding error.
_FINGERPRINT_SIZE = 127
_FINGERPRINT_TOLERANCE = 1e-6


def is_fast_gpu_enabled() -> bool:
    return os.environ.get(FAST_GPU_VARIABLE) == "1"


def list_children_with_duplicates(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the named children of `module`. Unlike `named_children`, repeat a shared child."""
    descendants = module.named_modules(remove_duplicate=False)
    return [(name, child) for name, child in descendants if name and "." not in name]


def describe_attached_code(module: nn.Module) -> str | None:
    """Describe a hook or a replaced `forward` on `module`, which a kernel or stack would skip."""
    if "forward" in vars(module):
        return "a replaced forward"
    return find_hook(module)


def multiply_by_transpose(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` for `a` (m, k) and `b` (n, k), by the fastest library for their device.

    The result may have no graph, so this is only for use within an autograd function.
    """
    if (
        _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and a.numel() * len(b) >= _MIN_ONEDNN_MULTIPLICATIONS
    ):
        return multiply_with_onednn(a, b)
    return a @ b.t()


def is_creating_graph() -> bool:
    """Return whether the current backward pass was started with `create_graph=True`."""
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def compute_differentiable_gradients(
    outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Backpropagate `grads` from `outputs` to `inputs`, with a graph for second derivatives.

    Returns:
        A gradient for each of `inputs`, or None if it requires none or is unused.
    """
    pairs = [(y, grad) for y, grad in zip(outputs, grads, strict=False) if y.requires_grad]
    differentiable_outputs, output_grads = zip(*pairs, strict=True)
    input_grads = torch.autograd.grad(
        differentiable_outputs,
        [x for x in inputs if x.requires_grad],
        output_grads,
        create_graph=True,
        allow_unused=True,
    )
    remaining_grads = iter(input_grads)
    return [next(remaining_grads) if x.requires_grad else None for x in inputs]


def create_aliases(*tensors: Tensor) -> list[Tensor]:
    """Return views of `tensors` at which gradients stop, even if one depends on another."""
    return [tensor.view_as(tensor) for tensor in tensors]


def forbid_double_backward[**Parameters, Result](
    backward: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make `backward` raise under `create_graph=True`.

    torch's `once_differentiable` can silently give 0 for a second derivative.
    """

    @wraps(backward)
    def run_backward(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_creating_graph():
            raise RuntimeError("this layer has second derivatives only in float64")
        return backward(*args, **kwargs)

    return run_backward


class _RecordedCall(NamedTuple):
    """A forward call of a stateful layer.

    Attributes:
        sequence_number: That of the next autograd node at the time of the call.
        fingerprint: A few values of the input.
        state: The layer's state before the call.
    """

    sequence_number: int
    was_grad_enabled: bool
    fingerprint: Tensor
    state: Tensor


# Each layer's recent calls, by the storage of its key tensor.
_recorded_calls = WeakIdKeyDictionary()


def may_recompute(layer: nn.Module) -> bool:
    """Return whether the current call of `layer` may be a recomputation, or be recomputed later."""
    if not layer.training or torch.compiler.is_exporting():
        return False
    if torch.compiler.is_compiling():
        return True
    may_be_checkpointed = (
        not torch.is_grad_enabled()
        or has_saved_tensor_hooks()
        or get_current_autograd_node() is not None
    )
    return may_be_checkpointed and not is_functorch_active()


def get_original_state(key: Tensor, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the state that a layer had in its original call on `x`, and record this call.

    Args:
        key: A tensor that belongs to only this layer, and is never replaced.
        state: The layer's current state.

    Returns:
        A copy of the original state, and a boolean scalar that is false in a recomputation.
    """
    fingerprint = x.detach().flatten()[:: x.numel() // _FINGERPRINT_SIZE + 1].float()
    look_up_state = _look_up_state_op if torch.compiler.is_compiling() else _look_up_state
    return look_up_state(key, fingerprint, state, torch.is_grad_enabled())


def _look_up_state(
    key: Tensor, fingerprint: Tensor, state: Tensor, is_grad_enabled: bool
) -> tuple[Tensor, Tensor]:
    """Return `state`, or in a recomputation its recorded value, and if the call is original."""
    capacity = max(_MAX_RECORDED_VALUES // (len(state) + _FINGERPRINT_SIZE), _MIN_RECORDED_CALLS)
    calls = _recorded_calls.setdefault(key.untyped_storage(), deque(maxlen=capacity))
    node = get_current_autograd_node()
    is_original_call = node is None
    if not is_original_call:
        state = _find_recorded_state(calls, node, fingerprint, state)
    # A recomputation within nested checkpoints is itself recomputed.
    if is_original_call or has_saved_tensor_hooks():
        sequence_number = get_sequence_number(None)
        calls.append(
            _RecordedCall(sequence_number, is_grad_enabled, fingerprint.clone(), state.clone())
        )
    return state.clone(), state.new_full((), is_original_call, dtype=torch.bool)


def _find_recorded_state(
    calls: deque[_RecordedCall], node: object, fingerprint: Tensor, default: Tensor
) -> Tensor:
    """Return the state of the call that the autograd `node` recomputes, or else `default`.

    Among the `calls` that `node` could belong to, that is the one nearest to `fingerprint`.
    """
    node_number = get_sequence_number(node)
    # Reentrant checkpointing first creates its node, and then runs the layer without gradients.
    reentrant_calls = (
        call
        for call in calls
        if get_autograd_function(node)
        and not call.was_grad_enabled
        and call.sequence_number > node_number
    )
    preceding_calls = (
        call
        for call in reversed(calls)
        if call.was_grad_enabled and call.sequence_number <= node_number + 1
    )
    state = default
    min_distance = math.inf
    for call in chain(reentrant_calls, preceding_calls):
        if call.fingerprint.shape == fingerprint.shape:
            distance = float(call.fingerprint.dist(fingerprint))
            if distance < min_distance:
                state = call.state
                min_distance = distance
        if min_distance <= _FINGERPRINT_TOLERANCE * float(fingerprint.norm()):
            break
    return state


def _allocate_look_up_result(
    key: Tensor, fingerprint: Tensor, state: Tensor, is_grad_enabled: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(state), state.new_empty((), dtype=torch.bool)


# As an operator, the lookup runs in each call of compiled code, and not only during tracing.
_look_up_state_op = torch.library.custom_op(
    "lightning_bio::look_up_state", _look_up_state, mutates_args=()
)
_look_up_state_op.register_fake(_allocate_look_up_result)
