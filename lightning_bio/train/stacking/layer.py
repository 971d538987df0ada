"""One layer of one member: its description, its attributes, its random stream and its probe run.

The text of an `UnstackableError` becomes part of a run's tag `plan`.
"""

import copy
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode

from lightning_bio.train.stacking.vmap_rules import find_unmappable_functions

if TYPE_CHECKING:
    from lightning_bio.train.stacking.stacked import Stacked

PROBE_BATCH_SIZE = 7

_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_IMMUTABLE_TYPES = (
    *(type(None), int, float, complex, str, bytes, range, np.generic, Enum, PurePath, type),
    *(torch.dtype, torch.device, BuiltinFunctionType, MethodDescriptorType, ModuleType),
)


class UnstackableError(Exception):
    """A network cannot train in a population. The message gives the reason."""


class RandomStream:
    """The states that torch's global generators would have if a member trained alone.

    Args:
        seed: The seed of a device's generator, which applies when that device is first used.
        states: The generator states by device type. There is always one for "cpu".
    """

    def __init__(self, seed: int, states: dict[str, Tensor] | None = None) -> None:
        self.seed = seed
        self.states = states or {"cpu": torch.Generator().manual_seed(seed).get_state()}

    @classmethod
    def from_global_state(cls) -> Self:
        """Create a stream from the current state of torch's global CPU generator."""
        return cls(torch.initial_seed(), {"cpu": torch.get_rng_state()})


def call_with_streams(
    streams: Sequence[RandomStream], device: torch.device, function: Callable[[int], Tensor]
) -> list[Tensor]:
    """Return `function(member)` for each member, with torch drawing from `streams[member]`.

    The streams advance. The global generators of the CPU and of `device` are restored afterwards.
    """
    generators = {"cpu": torch.default_generator}
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.default_generators[device.index]
        for stream in streams:
            if "cuda" not in stream.states:
                stream.states["cuda"] = torch.Generator(device).manual_seed(stream.seed).get_state()
    global_states = {name: generator.get_state() for name, generator in generators.items()}
    results = []
    try:
        for member, stream in enumerate(streams):
            for device_type, generator in generators.items():
                generator.set_state(stream.states[device_type])
            results.append(function(member))
            for device_type, generator in generators.items():
                stream.states[device_type] = generator.get_state()
    finally:
        for device_type, generator in generators.items():
            generator.set_state(global_states[device_type])
    return results


class LayerProbe(NamedTuple):
    """The result of running a copy of an undeclared layer.

    Attributes:
        outputs: The number of output units.
        random_functions: The torch functions with which it draws random numbers.
        autograd_functions: Its `autograd.Function`s that `vmap` cannot run unpatched.
        accepts_column_major: Whether its (batch, units) input may be column-major, as in a stack.
    """

    outputs: int = 0
    random_functions: frozenset[Callable[..., object]] = frozenset()
    autograd_functions: frozenset[type[Function]] = frozenset()
    accepts_column_major: bool = False


class LayerSignature(NamedTuple):
    """The sizes of a declared layer, and a `kind` that is equal for layers that can be stacked.

    `inputs` and `outputs` are None for a layer that accepts any width and preserves it.
    """

    kind: object
    inputs: int | None = None
    outputs: int | None = None


class KernelOperationSpec(NamedTuple):
    """One operation of the training kernel, which `KernelProgram` converts to a kernel record.

    Attributes:
        kind: An operation code of `kernels.training`.
        trained: The paths, within the layer, of the operation's weight and bias.
        buffers: The paths of its other tensors.
        option: An integer setting, whose meaning depends on `kind`, as do those of the next two.
    """

    kind: int
    trained: tuple[str, str] | None = None
    buffers: tuple[str, ...] = ()
    option: int = 0
    constant: float = 0
    momentum: float = 0


@dataclass(frozen=True)
class StackingForm:
    """How one type of layer is stacked, and which kernel operations implement it.

    Args:
        build_stacked: Creates one module from the layers of all members.
        get_signature: Returns a module's signature, or None if this form does not apply to it.
            Without this function, layers are probed, and the form is verified before it is used.
        list_kernel_operations: Returns a module's operations, or None if it must run in torch.
        build_first_stacked: Replaces `build_stacked` for a network's first layer.
    """

    build_stacked: Callable[[Sequence["Layer"]], "Stacked"]
    get_signature: Callable[[Any], LayerSignature | None] | None = None
    list_kernel_operations: Callable[[Any], Sequence[KernelOperationSpec] | None] = lambda _: None
    build_first_stacked: Callable[[Sequence["Layer"]], "Stacked"] | None = None


@dataclass(frozen=True)
class Layer:
    """One layer of one member's network.

    Attributes:
        path: The name of `module` within the network, or "" if it is the whole network.
        kind: Layers can be stacked if this is equal.
        inputs: The number of input units.
        outputs: The number of output units.
        stream: The member's random stream.
    """

    path: str
    module: nn.Module
    form: StackingForm
    kind: object
    inputs: int
    outputs: int
    probe: LayerProbe = field(default_factory=LayerProbe)
    stream: RandomStream = field(default=RandomStream(0), compare=False)

    @property
    def is_declared(self) -> bool:
        """Whether its form is built in, and so needs no verification at run time."""
        return self.form.get_signature is not None

    @property
    def prefix(self) -> str:
        """The prefix of its tensors' paths within the network."""
        return f"{self.path}." if self.path else ""

    def __str__(self) -> str:
        return format_layer_label(self.path, self.module)


def format_layer_label(path: str, module: nn.Module) -> str:
    """Return a label such as "layer 2 (Glia)" for the `module` at `path`."""
    name = type(module).__name__
    return f"layer {path} ({name})" if path else f"the network ({name})"


def collect_attributes(module: nn.Module) -> dict[str, object]:
    """Return the parameters, buffers and other attributes of `module` and its submodules, by path.

    Submodules themselves, and the attributes that every `nn.Module` has, are omitted.
    """
    attributes: dict[str, object] = {}
    for path, submodule in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, value in vars(submodule).items():
            if name not in _BASE_MODULE_ATTRIBUTES:
                attributes[prefix + name] = value
        attributes.update(submodule.named_parameters(path, recurse=False, remove_duplicate=False))
        attributes.update(submodule.named_buffers(path, recurse=False, remove_duplicate=False))
    return attributes


def collect_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, buffers and plain tensor attributes within `module`, by path."""
    attributes = collect_attributes(module)
    return {path: value for path, value in attributes.items() if isinstance(value, Tensor)}


def collect_floats(module: nn.Module) -> dict[str, float]:
    """Return the float attributes within `module`, by path."""
    attributes = collect_attributes(module)
    return {path: value for path, value in attributes.items() if isinstance(value, float)}


def resolve_attribute_path(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """Return the submodule of `module` that has the attribute at `path`, and the attribute name."""
    parent_path, _, name = path.rpartition(".")
    return module.get_submodule(parent_path), name


def compute_structure_key(module: nn.Module, includes_first_axis: bool = True) -> Hashable:
    """Return a key that is equal for modules that differ only in floats and tensor values.

    Args:
        includes_first_axis: If False, tensors may also differ in the size of their first axis.

    Raises:
        UnstackableError: If `module` has aliased tensors, or an attribute of an unknown type.
    """
    key: list[object] = [
        (path, type_before_parametrizations(submodule), submodule.training)
        for path, submodule in module.named_modules()
    ]
    paths_by_tensor: dict[int, str] = {}
    paths_by_storage: dict[int, str] = {}
    for path, value in collect_attributes(module).items():
        if isinstance(value, Tensor):
            shape = value.shape if includes_first_axis else (value.ndim, value.shape[1:])
            tied_path = paths_by_tensor.setdefault(id(value), path)
            storage_path = paths_by_storage.setdefault(_get_storage_id(value), tied_path)
            if storage_path != tied_path:
                raise UnstackableError(f"has `{path}` and `{storage_path}` in the same memory")
            key.append((path, tied_path, shape, value.dtype, value.requires_grad, value.layout))
        elif isinstance(value, float):
            key.append((path, float))
        else:
            key.append((path, _make_hashable(value, path)))
    return tuple(key)


def collect_mutable_state_ids(module: nn.Module) -> set[int]:
    """Return ids of the tensor storages and mutable containers in `module`, to detect sharing."""

    def iterate_ids(value: object) -> Iterator[int]:
        if isinstance(value, Tensor):
            yield _get_storage_id(value)
        elif isinstance(value, list | set | dict | np.ndarray):
            yield id(value)
        if isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iterate_ids(item)

    return set(iterate_ids(tuple(collect_attributes(module).values())))


def _get_storage_id(tensor: Tensor) -> int:
    """Return the address of the storage of `tensor`, or its `id` if it is sparse or empty."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)


def _make_hashable(value: object, path: str) -> Hashable:
    """Return a key that is equal for equal values of the attribute at `path`.

    Raises:
        UnstackableError: If `value` has an unknown type, and so may hold state or another layer.
    """
    if isinstance(value, _IMMUTABLE_TYPES):
        return type(value), value
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(_make_hashable(item, path) for item in items)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, partial):
        return _make_hashable((value.func, value.args, value.keywords), path)
    if isinstance(value, FunctionType):
        # All layers share a module-level function. Each has its own lambda or local function.
        if "<" not in value.__qualname__:
            return value
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = (value.__defaults__, value.__kwdefaults__)
        return value.__code__, _make_hashable((closure_values, defaults), path)
    if isinstance(getattr(value, "__self__", None), type):  # a classmethod, such as `apply`
        return value
    raise UnstackableError(f"holds a {type(value).__name__} in `{path}`")


def probe_layer(module: nn.Module, sample_shape: tuple[int, ...]) -> LayerProbe | None:
    """Run copies of `module` on samples of `sample_shape`, and restore all random generators.

    Returns:
        None if the module fails, or if its output is not a (batch, outputs) tensor.

    Raises:
        UnstackableError: If it has extra state, or draws from NumPy or `random`.
    """
    for submodule in module.modules():
        if type(submodule).get_extra_state is not nn.Module.get_extra_state:
            raise UnstackableError("has extra state")
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    initial_states = _get_non_torch_rng_states()
    try:
        with torch.random.fork_rng([]), torch.enable_grad():
            with _RandomFunctionRecorder() as recorder:
                output = _run_copy(module, sample_shape, is_column_major=False)
            # torch draws in memory order, so another layout would permute the random numbers.
            accepts_column_major = (
                not recorder.functions
                and _run_copy(module, sample_shape, is_column_major=True) is not None
            )
        if _get_non_torch_rng_states() != initial_states:
            raise UnstackableError("draws random numbers outside torch")
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
    if not isinstance(output, Tensor) or output.shape[:-1] != (PROBE_BATCH_SIZE,):
        return None
    return LayerProbe(
        outputs=output.shape[1],
        random_functions=frozenset(recorder.functions),
        autograd_functions=find_unmappable_functions(output),
        accepts_column_major=accepts_column_major,
    )


def _run_copy(module: nn.Module, sample_shape: tuple[int, ...], is_column_major: bool) -> object:
    """Return the training output of a copy of `module`, or None if training or evaluation raises.

    An exception is not an error here: the module may need other inputs, or its neighbouring layers.
    """
    tensors = collect_tensors(module).values()
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    x = torch.linspace(0.1, 1, PROBE_BATCH_SIZE * np.prod(sample_shape).item(), dtype=dtype)
    x = x.view(*sample_shape, -1).movedim(-1, 0) if is_column_major else x.view(-1, *sample_shape)
    try:
        module_copy = copy.deepcopy(module).cpu()
        output = module_copy(x.requires_grad_().clone())
        module_copy.eval()(x.clone())
    except Exception:
        return None
    return output


def _get_non_torch_rng_states() -> object:
    """Return the states of the global generators of `random` and NumPy, in a comparable form."""
    _, words, *other_fields = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), other_fields


class _RandomFunctionRecorder(TorchFunctionMode):
    """Records in `functions` each torch function that advances the global CPU generator."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: set[Callable[..., object]] = set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        initial_state = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if not torch.equal(initial_state, torch.get_rng_state()):
            self.functions.add(func)
        return result
