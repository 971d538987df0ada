"""Distinguishing, at run time, the calls of an activation function or of a shared module.

A *site* is a set of neurons to which an activation is applied. The method that calls the activation
is wrapped, and matches its calls in order against those that were traced. Each call of the method,
in each thread, counts separately.

Pickled models refer by name to `Sites`, `Turn` and the wrappers `counting`, `unseen` and
`within_another`.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_OUT_OF_PLACE_NAMES = (
    *("relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu", "selu", "celu"),
    *("gelu", "silu", "mish", "hardswish", "softplus", "sigmoid", "tanh"),
)
_ACTIVATION_NAMES = frozenset(name + suffix for name in _OUT_OF_PLACE_NAMES for suffix in ("", "_"))


class Sites(nn.Module):
    """Replaces an activation module, and has a module for each site at which it is called.

    If `activation` is None, the sites are those of the activation functions that the parent module
    calls, and this module's `forward` returns its input.

    Attributes:
        sites: Modules that are called with the input and the activation.
        overwriting: The indices of the sites that must write their output to their input.
    """

    def __init__(self, activation: nn.Module | None) -> None:
        super().__init__()
        self.activation = activation
        self.sites = nn.ModuleList()
        self.overwriting: list[int] = []

    def forward(self, z: Tensor) -> Tensor:
        """Apply the activation to `z` through the site that matches the current call."""
        if self.activation is None:
            return z
        if len(self.sites) == 1:
            return self.call_site(0, z, self.activation)
        if _thread_state.counter is None:
            raise RuntimeError(
                "this activation is shared by several layers; call the module that owns it"
            )
        return self.call_site(_thread_state.counter.match_call(self).site_index, z, self.activation)

    def call_site(self, index: int, z: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the output of the site at `index` for `z` and `activation`."""
        if index in self.overwriting:
            return z.copy_(unseen(self.sites[index], z.clone(), activation))
        return unseen(self.sites[index], z, activation)


class Turn(NamedTuple):
    """One expected call of an activation, in the sequence of calls that a method makes.

    Attributes:
        sites: The container of the call's site, or None for a function that is left unchanged.
    """

    sites: Sites | None
    site_index: int
    is_function: bool


class _CallCounter:
    """The position in `expected_calls` of one running call of the method `method_name`."""

    def __init__(self, expected_calls: Sequence[Turn], method_name: str) -> None:
        self.expected_calls = expected_calls
        self.method_name = method_name
        self.call_count = 0

    def match_call(self, module: Sites | None) -> Turn:
        """Return the next expected call, which must be of `module`, or of a function if it is None.

        The expected calls repeat, as in a loop over time steps.
        """
        if self.expected_calls:
            expected = self.expected_calls[self.call_count % len(self.expected_calls)]
            self.call_count += 1
            is_match = expected.is_function if module is None else expected.sites is module
            if is_match:
                return expected
        raise self.create_mismatch_error()

    def create_mismatch_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self.method_name} calls other activations than it did on the sample;"
            " name its module in `skip`"
        )


class _ThreadState(threading.local):
    counter: _CallCounter | None = None


_thread_state = _ThreadState()


def is_activation(func: object) -> bool:
    """Return whether `func` has the name of one of torch's activation functions."""
    return getattr(func, "__name__", "") in _ACTIVATION_NAMES


def split_activation_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Tensor, Sequence[object], dict[str, object]]:
    """Return the input of an activation function, and the remaining `args` and `kwargs`."""
    z = args[0] if args else kwargs["input"]
    return z, args[1:], {name: value for name, value in kwargs.items() if name != "input"}


def wrap_method(
    module: nn.Module, name: str, wrapper: Callable[..., object], *wrapper_args: object
) -> None:
    """Replace the method `name` of `module` by `wrapper(*wrapper_args, method, ...)`.

    The replacement is a `partial`, so that it is copied and pickled with `module`.
    """
    method = vars(module).get(name) or partial(getattr(type(module), name), module)
    wrapped_method = partial(wrapper, *wrapper_args, method)
    wrapped_method.__wrapped__ = method  # type: ignore[attr-defined]  # for `inspect.signature`
    vars(module)[name] = wrapped_method


def is_wrapped(module: nn.Module, name: str) -> bool:
    """Return whether the method `name` of `module` has one of this module's wrappers."""
    return getattr(vars(module).get(name), "func", None) in (counting, unseen, within_another)


def counting[Result](
    module: nn.Module,
    method_name: str,
    calls_by_mode: Sequence[Sequence[Turn]],
    method: Callable[..., Result],
    /,
    *args: object,
    **kwargs: object,
) -> Result:
    """Call `method`, and route each of its calls of an activation to the right site.

    Args:
        calls_by_mode: The expected calls when `module` is in evaluation mode and in training mode.

    Raises:
        RuntimeError: If the calls differ from the expected ones.
    """
    expected_calls = calls_by_mode[1] if module.training else calls_by_mode[0]
    counter = _CallCounter(expected_calls, method_name)
    has_functions = any(call.is_function for call in expected_calls)
    outer_counter = _thread_state.counter
    _thread_state.counter = counter
    try:
        with _FunctionInterceptor(counter) if has_functions else nullcontext():
            result = method(*args, **kwargs)
    finally:
        _thread_state.counter = outer_counter
    if expected_calls and counter.call_count % len(expected_calls):
        raise counter.create_mismatch_error()
    return result


def unseen[Result](method: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call `method` without counting its activations as those of the calling method."""
    outer_counter = _thread_state.counter
    _thread_state.counter = None
    try:
        return method(*args, **kwargs)
    finally:
        _thread_state.counter = outer_counter


def within_another[Result](
    method_name: str, method: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Call `method`, which several layers share, so that only a `counting` caller knows its site.

    Raises:
        RuntimeError: If there is no such caller.
    """
    if _thread_state.counter is None:
        raise RuntimeError(f"{method_name} is shared by several layers; call it through the model")
    return method(*args, **kwargs)


class _FunctionInterceptor(TorchFunctionMode):
    """Routes calls of activation functions to their sites, while `counter` is the current one."""

    def __init__(self, counter: _CallCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if _thread_state.counter is not self.counter or not is_activation(func):
            return func(*args, **kwargs)
        sites, site_index, _ = self.counter.match_call(None)
        if sites is None:
            return func(*args, **kwargs)
        z, other_args, other_kwargs = split_activation_arguments(args, kwargs)
        return sites.call_site(site_index, z, lambda x: func(x, *other_args, **other_kwargs))
