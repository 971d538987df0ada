"""`vmap` rules for `autograd.Function`s that have none, as most surrogate gradients do not.

The rule maps the function's original `forward` and `backward` over the members.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.autograd import Function

from lightning_bio.internals import call_with_vmap, get_autograd_function


class VmapInfo(Protocol):
    """The first argument of a `Function.vmap` rule. Its `batch_size` is the number of members."""

    batch_size: int


def find_unmappable_functions(output: Tensor) -> frozenset[type[Function]]:
    """Return the `Function`s in the graph of `output` whose `forward` takes the context.

    `vmap` supports only those that define `setup_context` instead.
    """
    visited = set()
    pending = [output.grad_fn]
    while pending:
        node = pending.pop()
        if node and node not in visited:
            visited.add(node)
            pending += [input_node for input_node, _ in node.next_functions]
    functions = filter(None, map(get_autograd_function, visited))
    return frozenset(
        function for function in functions if function.setup_context is Function.setup_context
    )


@contextmanager
def patch_vmap_rules(functions: Collection[type[Function]]) -> Iterator[None]:
    """Give each class in `functions` a `vmap` rule, within this context.

    The classes themselves are patched, since a layer may hold a reference to their `apply`.
    """
    namespaces = {function: dict(vars(function)) for function in functions}
    # All rules are created before any patch, since one function may inherit from another.
    rules = {
        function: partial(_apply_vmap_rule, function.forward, function.backward)
        for function in functions
    }
    for function, rule in rules.items():
        for name, method in _list_patches(rule):
            setattr(function, name, staticmethod(method))
    try:
        yield
    finally:
        for function, namespace in namespaces.items():
            for name, _ in _list_patches(rules[function]):
                if name in namespace:
                    setattr(function, name, namespace[name])
                else:
                    delattr(function, name)


def _list_patches(rule: Callable[..., object]) -> list[tuple[str, Callable[..., object]]]:
    return [("forward", _do_nothing), ("setup_context", _do_nothing), ("vmap", rule)]


def _do_nothing(*_: object) -> None: ...


class _MappedCall(NamedTuple):
    """A function's original methods, and the axis of the members in each of its arguments."""

    forward: Callable[..., object]
    backward: Callable[..., Tensor | tuple[Tensor | None, ...] | None]
    member_count: int
    axes: Sequence[int | None]


def _apply_vmap_rule(
    forward: Callable[..., object],
    backward: Callable[..., Tensor | tuple[Tensor | None, ...] | None],
    info: VmapInfo,
    axes: Sequence[int | None],
    *args: object,
) -> tuple[object, int]:
    """Return the outputs of `forward` for all members, and the axis of the members in them."""
    return _MappedFunction.apply(_MappedCall(forward, backward, info.batch_size, axes), *args), 0


class _MemberContext:
    """The `ctx` that the original methods receive.

    A function that uses any other part of torch's context fails verification, and is not stacked.
    """

    saved_tensors: tuple[Tensor, ...] = ()

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


class _MappedFunction(Function):
    """Runs the `forward` and the `backward` of a `_MappedCall`, each under `vmap`."""

    @staticmethod
    def forward(ctx: Any, call: _MappedCall, *args: object) -> object:
        """Run `call.forward` on `args` under `vmap`, and save the tensors that it stores."""
        member_context = _MemberContext(ctx.needs_input_grad[1:])
        ctx.call = call
        ctx.member_context = member_context

        # A batched tensor is valid only within its `vmap`, so all tensors that the function stores
        # in its context are returned after its outputs.
        def run_forward(*member_args: object) -> list[object]:
            ctx.input_shapes = [getattr(arg, "shape", None) for arg in member_args]
            result = call.forward(member_context, *member_args)
            attributes = vars(member_context).items()
            tensors = {name: value for name, value in attributes if isinstance(value, Tensor)}
            ctx.tensor_attributes = list(tensors)
            ctx.tuple_length = len(result) if isinstance(result, tuple) else None
            outputs = result if isinstance(result, tuple) else [result]
            return [*outputs, *tensors.values(), *member_context.saved_tensors]

        results = call_with_vmap(run_forward, call.member_count, args, call.axes)
        ctx.save_for_backward(*results[ctx.tuple_length or 1 :])
        return tuple(results[: ctx.tuple_length]) if ctx.tuple_length else results[0]

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        """Run the function's backward under `vmap`, summing the gradients of shared inputs."""
        call: _MappedCall = ctx.call
        member_context: _MemberContext = ctx.member_context

        def run_backward(*tensors: Tensor) -> list[Tensor | None]:
            stored_tensors = tensors[len(output_grads) :]
            vars(member_context).update(zip(ctx.tensor_attributes, stored_tensors, strict=False))
            member_context.saved_tensors = stored_tensors[len(ctx.tensor_attributes) :]
            result = call.backward(member_context, *tensors[: len(output_grads)])
            grads = result if isinstance(result, tuple) else (result,)
            return [
                None if grad is None else grad.sum_to_size(shape)
                for grad, shape in zip(grads, ctx.input_shapes, strict=False)
            ]

        args = (*output_grads, *ctx.saved_tensors)
        axes = [None if arg is None else 0 for arg in args]
        member_grads = call_with_vmap(run_backward, call.member_count, args, axes)
        input_grads: list[Tensor | None] = []
        for grad, axis in zip(member_grads, call.axes, strict=True):
            if grad is None:
                input_grads.append(None)
            elif axis is None:  # all members share this input
                input_grads.append(grad.sum(0))
            else:
                input_grads.append(grad.movedim(0, axis))
        return None, *input_grads
