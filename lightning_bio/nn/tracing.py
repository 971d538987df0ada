"""Tracing a copy of a model, to find its calls of activations and the layers that feed them.

`_Tracer` intercepts each torch operation. `_OriginTracker` records for each tensor which layer
produced it, and which axis holds that layer's neurons. Axes are negative: counted from the last.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_bio.errors import InputError, summarize_error
from lightning_bio.nn.dendritic import DendriticLinear
from lightning_bio.nn.dendritic_conv import DendriticConv2d
from lightning_bio.nn.dispatch import list_children_with_duplicates
from lightning_bio.nn.glia import Glia
from lightning_bio.nn.neurons import BranchedNeuron
from lightning_bio.nn.recurrent import GliaRecurrent
from lightning_bio.nn.scopes import Sites, is_activation, split_activation_arguments
from lightning_bio.nn.sparse import SparseLinear
from lightning_bio.nn.wiring import Wired

# Without a sample, inputs are derived from this many of the model's first layers.
_MAX_CANDIDATE_LAYERS = 3
_CANDIDATE_IMAGE_SIDES = (32, 28, 64, 224, 299, 128, 96, 256, 8, 16)
_MAX_CANDIDATE_PIXELS = 1 << 18

# The axis of the neurons in the output of each of torch's layer functions.
_NEURON_AXES = {
    **dict.fromkeys(("linear", "bilinear", "embedding", "embedding_bag"), -1),
    **dict.fromkeys(("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"), -1),
    **dict.fromkeys(("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"), -1),
    **{f"conv{kind}{n}d": -1 - n for kind in ("", "_transpose") for n in (1, 2, 3)},
}
_MATRIX_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm"}
_CHANNEL_NORMS = {"batch_norm", "group_norm", "instance_norm"}
_REORDERING_OPERATIONS = {"reshape", "reshape_as", "rot90", "rearrange"}
# After these operations, a tensor still counts as its layer's output.
_PASS_THROUGH_OPERATIONS = {
    *_CHANNEL_NORMS,
    *("layer_norm", "rms_norm", "dropout", "contiguous", "clone", "to"),
}

_BUILT_IN_LAYERS = (Wired, GliaRecurrent, BranchedNeuron)
_CHECKPOINT_SOURCE_FILE = inspect.getfile(torch.utils.checkpoint)


@dataclass(eq=False)
class OutputUsage:
    """How one output of a layer or of an activation is used.

    Attributes:
        reader_count: The number of operations that read it.
        feeds_layer: Whether it reaches a later layer, other than as a gate's factor.
    """

    reader_count: int = 0
    feeds_layer: bool = False


@dataclass(frozen=True)
class TensorOrigin:
    """The layer and the activations from which a tensor was computed.

    Attributes:
        layer_path: The path of the last layer with weights.
        axis: The axis of that layer's neurons, or None if it is unknown.
        output_usage: The usage of the layer's output, if the tensor still is that output.
        activation_usages: Those of the activations that it depends on, with no layer in between.
    """

    layer_path: str = ""
    axis: int | None = None
    output_usage: OutputUsage | None = None
    activation_usages: frozenset[OutputUsage] = field(default_factory=frozenset)


class ModuleMethod(NamedTuple):
    """The method `name` of the submodule at `path`."""

    path: str
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


@dataclass(eq=False)
class ActivationCall:
    """One traced call of an activation.

    Attributes:
        module_path: The path of the activation module, or None for a function.
        location: The code and the instruction offset of the call in the innermost method.
        origin: That of the input, which has `shape`.
        usage: That of the output.
        callers: The frames of the methods that led to the call, innermost first.
        callers_outside_checkpoint: Those that are absent when a checkpoint recomputes the call.
        must_overwrite: Whether it works in place, and its input is read again.
    """

    module_path: str | None
    location: tuple[CodeType, int] | None
    origin: TensorOrigin
    shape: torch.Size
    usage: OutputUsage
    is_training: bool
    callers: dict[ModuleMethod, FrameType]
    callers_outside_checkpoint: set[ModuleMethod]
    must_overwrite: bool = False

    @property
    def name(self) -> str:
        return self.module_path or f"a function in {next(iter(self.callers))}"


@dataclass(frozen=True)
class ModelTrace:
    """The result of `trace_model`.

    Attributes:
        opaque_paths: The modules whose internal calls of functions are not among `calls`.
        layer_call_counts: How often each layer with weights ran, by path.
        uncalled_paths: torch's activation modules that were never called.
    """

    calls: list[ActivationCall]
    opaque_paths: list[str]
    layer_call_counts: Counter[str]
    uncalled_paths: list[str]


def trace_model(model: nn.Module, sample: object, skip: Collection[str]) -> ModelTrace:
    """Run a copy of `model` in evaluation and in training mode, which may make different calls.

    Neither `model` nor the state of torch's generators changes.

    Args:
        sample: The model's input, or None to try inputs that suit its first layers.
        skip: The paths of submodules whose activations are ignored.
    """
    if isinstance(skip, str):
        raise InputError(f"skip takes a list of names, such as [{skip!r}]")
    unknown_paths = set(skip) - {path for path, _ in model.named_modules(remove_duplicate=False)}
    if unknown_paths:
        raise InputError(f"the model has no submodule {min(unknown_paths)} to skip")
    tracer = _Tracer(_copy_with_shared_weights(model), skip)
    gpu_indices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    first_error = ""
    with torch.random.fork_rng(gpu_indices), torch.inference_mode(False), torch.no_grad():
        for inputs in _generate_candidate_inputs(model) if sample is None else [sample]:
            try:
                calls, call_counts = tracer.run_model(inputs, is_training=False)
            except Exception as error:
                first_error = first_error or summarize_error(error)
                continue
            with suppress(Exception):  # training may need targets, or a larger batch
                training_calls, training_call_counts = tracer.run_model(inputs, is_training=True)
                calls = calls + training_calls
                call_counts = call_counts + training_call_counts
            opaque_modules = (*tracer.opaque_modules, *tracer.activation_modules)
            opaque_paths = [tracer.paths[module] for module in opaque_modules]
            return ModelTrace(calls, opaque_paths, call_counts, tracer.list_uncalled_paths())
    cause = first_error or "none of its layers indicates an input shape"
    remedy = "pass a `sample` of its input" if sample is None else "check `sample`"
    raise InputError(f"the model could not be run ({cause}); {remedy}")


def _generate_candidate_inputs(model: nn.Module) -> Iterator[object]:
    """Yield inputs that `model` may accept, judging by its first layers."""
    example = getattr(model, "example_input_array", None)
    if example is not None:
        yield example
    layers = (layer for layer in model.modules() if _list_input_shapes(layer))
    for layer in islice(layers, _MAX_CANDIDATE_LAYERS):
        parameter = next(layer.parameters())
        dtype = torch.long if isinstance(layer, nn.Embedding) else parameter.dtype
        for shape in _list_input_shapes(layer):
            yield torch.ones(shape, dtype=dtype, device=parameter.device)


def _list_input_shapes(layer: Any) -> list[tuple[int, ...]]:
    """Return shapes of small batches that `layer` may accept, the most likely first."""
    if isinstance(layer, nn.Embedding):
        return [(2, 8)]
    is_dense = isinstance(layer, nn.Linear | DendriticLinear | SparseLinear)
    if is_dense or hasattr(layer, "weight_ih_l0"):
        size = getattr(layer, "in_features", None) or layer.input_size
        if hasattr(layer, "in_features"):
            return [(2, size), (2, 5, size)]
        return [(2, 5, size), (2, size)]
    if hasattr(layer, "in_channels") and isinstance(getattr(layer, "weight", None), nn.Parameter):
        axis_count = layer.weight.ndim - 2
        return [
            (2, layer.in_channels, *[side] * axis_count)
            for side in _CANDIDATE_IMAGE_SIDES
            if side**axis_count < _MAX_CANDIDATE_PIXELS
        ]
    return []


def _copy_with_shared_weights(model: nn.Module) -> nn.Module:
    """Copy `model`. A module without parameters that is registered twice becomes two modules."""
    shared_tensors: list[Tensor] = list(model.parameters())
    for module in model.modules():  # `deepcopy` rejects tensors that are not leaves of a graph
        shared_tensors += [
            x for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf
        ]
    model_copy = copy.deepcopy(model, {id(tensor): tensor for tensor in shared_tensors})
    visited = set()
    for parent in list(model_copy.modules()):
        for name, child in list_children_with_duplicates(parent):
            if _is_parameterless_leaf(child) and child in visited:
                parent.register_module(name, copy.deepcopy(child))
            visited.add(child)
    return model_copy


def _is_parameterless_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None and next(module.parameters(), None) is None


class _Invocation(NamedTuple):
    """A torch function with its arguments."""

    func: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]

    @property
    def name(self) -> str:
        """The operation's name, which is the same for `x * y`, `torch.mul` and `x.mul_`."""
        name = getattr(self.func, "__name__", "").strip("_")
        return name[1:] if name in ("imul", "rmul", "rmatmul") else name


class _OriginTracker:
    """Maps each tensor of a forward pass to its `TensorOrigin`."""

    def __init__(self, model: nn.Module) -> None:
        self.layer_call_counts = Counter[str]()
        # By id. Each tensor is kept alive, so that no id is reused.
        self._origins: dict[int, tuple[Tensor, TensorOrigin]] = {}
        # The layer of each parameter, and of each tensor that is computed only from parameters.
        self._layer_paths = {
            id(parameter): name.rpartition(".")[0] for name, parameter in model.named_parameters()
        }

    def __getitem__(self, tensor: Tensor) -> TensorOrigin:
        entry = self._origins.get(id(tensor))
        return entry[1] if entry else TensorOrigin()

    def __setitem__(self, tensor: Tensor, origin: TensorOrigin) -> None:
        self._origins[id(tensor)] = (tensor, origin)

    def record_layer(self, inputs: object, result: object, layer_path: str, axis: int) -> None:
        """Record that the layer at `layer_path` computed `result`, with its neurons on `axis`."""
        for tensor in _iterate_tensors(inputs):
            for usage in self[tensor].activation_usages:
                usage.feeds_layer = True
        self.record_read(inputs)
        self.layer_call_counts[layer_path] += 1
        for tensor in _iterate_tensors(result):
            self[tensor] = TensorOrigin(layer_path, axis, OutputUsage())

    def record_operation(
        self, invocation: _Invocation, result: object, get_caller_path: Callable[[], str]
    ) -> None:
        """Record the origin of each tensor in the `result` of `invocation`.

        `get_caller_path` returns the path of the module that made the call.
        """
        name = invocation.name
        inputs = list(_iterate_tensors([invocation.args, invocation.kwargs]))
        outputs = list(_iterate_tensors(result))
        if not inputs or not outputs:
            return
        weight_paths = [self._layer_paths[id(x)] for x in inputs if self._is_weight(x)]
        if name in _NEURON_AXES or (name in _MATRIX_PRODUCTS and self._is_weight(inputs[-1])):
            layer_path = weight_paths[0] if weight_paths else get_caller_path()
            self.record_layer(inputs, result, layer_path, _NEURON_AXES.get(name, -1))
            return
        if all(map(self._is_weight, inputs)):  # such as transposed or normalised weights
            for output in outputs:
                self._layer_paths[id(output)] = weight_paths[0]
                self[output] = TensorOrigin()
            return
        tracked_inputs = [x for x in inputs if id(x) in self._origins and not self._is_weight(x)]
        origins = [self[x] for x in tracked_inputs]
        activation_usages: frozenset[OutputUsage] = frozenset()
        is_gating = name == "mul" and len(set(map(id, tracked_inputs))) > 1
        if not is_gating:
            activation_usages = activation_usages.union(*(o.activation_usages for o in origins))
        main_origin = max(origins, key=lambda o: bool(o.layer_path), default=TensorOrigin())
        layer_path = main_origin.layer_path or (weight_paths[0] if weight_paths else "")
        output_usage = None
        if name in _PASS_THROUGH_OPERATIONS and len(tracked_inputs) == 1:
            output_usage = main_origin.output_usage
        else:
            self.record_read(tracked_inputs)
        for index, output in enumerate(outputs):
            axis = self._infer_axis(invocation, tracked_inputs, output, index)
            if axis is None and name in _CHANNEL_NORMS:
                axis = 1 - output.ndim
            if tracked_inputs or axis is not None:
                self[output] = TensorOrigin(layer_path, axis, output_usage, activation_usages)

    def record_activation(self, z: Tensor, y: Tensor) -> OutputUsage:
        """Record that `y` is an activation of `z`, and return the usage of `y`."""
        usage = OutputUsage()
        origin = self[z]
        self.record_read(z)
        usages = origin.activation_usages | {usage}
        self[y] = replace(origin, output_usage=None, activation_usages=usages)
        return usage

    def record_read(self, inputs: object) -> None:
        """Count one more reader for each layer output among `inputs`."""
        for tensor in _iterate_tensors(inputs):
            if usage := self[tensor].output_usage:
                usage.reader_count += 1

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._layer_paths

    def _infer_axis(
        self, invocation: _Invocation, inputs: list[Tensor], output: Tensor, output_index: int
    ) -> int | None:
        """Return the axis of `output` that holds the neurons of `inputs`, or None if unknown."""
        name = invocation.name
        if name in _MATRIX_PRODUCTS or name == "scaled_dot_product_attention":
            # These mix only the rows of their last factor, and keep its columns.
            last_factor = list(_iterate_tensors(invocation.args[:3]))[-1]
            return -1 if self[last_factor].axis == -1 else None
        inputs = [x for x in inputs if self[x].axis is not None]
        if name == "einsum" or not inputs:
            return None
        first = inputs[0]
        is_view = output is not first and _get_storage_id(output) == _get_storage_id(first)
        operand_count = len(list(_iterate_tensors(invocation.args)))
        is_broadcast = output.ndim > first.ndim and operand_count > 1 and name != "stack"
        has_other_axes = output.ndim != first.ndim and not is_broadcast
        if is_view or has_other_axes or name in _REORDERING_OPERATIONS:
            return self._probe_axis(invocation, inputs, output_index)
        axes = {self[x].axis for x in inputs}
        return axes.pop() if len(axes) == 1 else None

    def _probe_axis(
        self, invocation: _Invocation, inputs: list[Tensor], output_index: int
    ) -> int | None:
        """Repeat `invocation` with neuron indices in `inputs`, and return their new axis."""

        def replace_by_indices(value: Any) -> Any:
            """Replace each input tensor in `value` by the indices along its tracked axis."""
            if type(value) in (list, tuple):
                return type(value)(map(replace_by_indices, value))
            if not any(value is x for x in inputs):
                return value
            axis = self[value].axis or 0
            indices = torch.arange(value.shape[axis], device=value.device)
            probe = torch.empty_like(value, dtype=torch.float32)
            return probe.copy_(indices.view(-1, *[1] * (-1 - axis)))

        try:
            result = invocation.func(*replace_by_indices(invocation.args), **invocation.kwargs)
            output = list(_iterate_tensors(result))[output_index]
        except (RuntimeError, IndexError):
            return None
        varying_axes = [
            axis
            for axis in range(-output.ndim, 0)
            if not (output - output.narrow(axis, 0, 1)).abs().lt(0.25).all()
        ]
        if len(varying_axes) == 1:
            return varying_axes[0]
        neuron_count = inputs[0].shape[self[inputs[0]].axis or 0]
        return -1 if neuron_count == 1 and output.shape[-1:] == (1,) else None


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in `value`, which may have nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(item)


def _get_storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


class _ModuleEntry(NamedTuple):
    """The state of the trace when a hooked module was entered.

    Attributes:
        call_count: The number of activation calls so far.
        reader_count: That of the module's input, or None if the input is not a single tensor.
    """

    module: nn.Module
    call_count: int
    reader_count: int | None


class _Tracer(TorchFunctionMode):
    """Records the activation calls of `model`, to whose submodules it adds hooks.

    Attributes:
        paths: The path of each submodule.
        opaque_modules: Those in `skip` and this package's layers, whose activations are ignored.
        activation_modules: The modules that have proved to be elementwise activations.
    """

    def __init__(self, model: nn.Module, skip: Collection[str]) -> None:
        super().__init__()
        self.model = model
        self.paths = {module: path for path, module in model.named_modules()}
        self.opaque_modules = set(map(model.get_submodule, skip))
        self.opaque_modules.update(
            module for module in self.paths if isinstance(module, (Glia, Sites, *_BUILT_IN_LAYERS))
        )
        self.activation_modules: set[nn.Module] = set()
        self._module_stack: list[_ModuleEntry] = []
        self._is_paused = False
        for module in self.paths:
            may_be_activation = _is_parameterless_leaf(module) and module is not model
            if may_be_activation or module in self.opaque_modules:
                module.register_forward_pre_hook(self._enter_module)
                module.register_forward_hook(self._exit_module)

    def run_model(
        self, inputs: object, is_training: bool
    ) -> tuple[list[ActivationCall], Counter[str]]:
        """Call the model on `inputs`, and return its activation calls and layer call counts."""
        self._calls: list[ActivationCall] = []
        self._in_place_calls: dict[int, ActivationCall] = {}  # by the id of the overwritten tensor
        self._origins = _OriginTracker(self.model)
        self._module_stack = []
        self._is_training = is_training
        inputs = copy.deepcopy(inputs)  # an activation may work in place
        for tensor in _iterate_tensors(inputs):
            self._origins[tensor] = TensorOrigin()
        self.model.train(is_training)
        with self:
            if isinstance(inputs, Mapping):
                result = self.model(**inputs)
            elif type(inputs) is tuple:
                result = self.model(*inputs)
            else:
                result = self.model(inputs)
        self._mark_overwritten_inputs(result)
        self._origins.record_read(result)
        return self._calls, self._origins.layer_call_counts

    def list_uncalled_paths(self) -> list[str]:
        """Return the paths of torch's activation modules that no run has called."""
        excluded = {child for module in self.opaque_modules for child in module.modules()}
        excluded |= self.activation_modules
        return [
            path
            for module, path in self.paths.items()
            if is_activation(getattr(nn.functional, type(module).__name__.lower(), None))
            and module not in excluded
        ]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self._is_paused or next(_iterate_tensors(result), None) is None:
            return result
        self._mark_overwritten_inputs([args, kwargs])
        is_opaque = any(entry.module in self.opaque_modules for entry in self._module_stack)
        if is_opaque or not is_activation(func):
            invocation = _Invocation(func, args, kwargs)
            self._origins.record_operation(invocation, result, self._get_caller_path)
            return result
        z = split_activation_arguments(args, kwargs)[0]
        is_in_place = result is z
        y = result.clone() if is_in_place else result  # so that reads of the two can be told apart
        origin = self._origins[z]
        call = self._create_call(None, origin, z.shape, self._origins.record_activation(z, y))
        self._calls.append(call)
        if is_in_place:
            self._in_place_calls[id(z)] = call
        return y

    def _mark_overwritten_inputs(self, tensors: object) -> None:
        """Set `must_overwrite` on each in-place call whose input is read again in `tensors`."""
        for tensor in _iterate_tensors(tensors):
            if call := self._in_place_calls.get(id(tensor)):
                call.must_overwrite = True

    def _enter_module(self, module: nn.Module, args: tuple[object, ...]) -> None:
        reader_count = None
        if len(args) == 1 and isinstance(args[0], Tensor):
            usage = self._origins[args[0]].output_usage
            reader_count = usage.reader_count if usage else 0
        self._module_stack.append(_ModuleEntry(module, len(self._calls), reader_count))

    def _exit_module(self, module: nn.Module, args: tuple[Tensor, ...], result: Tensor) -> None:
        """Record `module` as a layer, or as one activation in place of the calls within it."""
        entry = self._module_stack.pop()
        if isinstance(module, _BUILT_IN_LAYERS):
            axis = -3 if isinstance(module, DendriticConv2d) else -1
            self._origins.record_layer(args, result, self.paths[module], axis)
            return
        if entry.reader_count is None or len(self._calls) <= entry.call_count:
            return
        z = args[0]
        if not self._is_elementwise(module, z):
            return
        origin = self._origins[z]
        usage = self._origins.record_activation(z, result)
        if origin.output_usage:  # it is one reader, however often its formula reads `z`
            origin.output_usage.reader_count = entry.reader_count + 1
        call = self._create_call(self.paths[module], origin, z.shape, usage)
        self._calls[entry.call_count :] = [call]
        if id(z) in self._in_place_calls:
            self._in_place_calls[id(z)] = call

    def _is_elementwise(self, module: nn.Module, z: Tensor) -> bool:
        """Test `module` on random values like `z`, and if it passes add it to the activations."""
        if module in self.activation_modules:
            return True
        self._is_paused = True
        try:
            x = torch.randn_like(z)
            output = module.forward(x.clone())
            partial_output = module.forward(x.flatten()[:3].clone())
            if output.shape == x.shape and torch.allclose(
                output.flatten()[:3], partial_output, rtol=0.01, atol=1e-4
            ):
                self.activation_modules.add(module)
        except (RuntimeError, IndexError, ValueError, AttributeError):
            pass
        finally:
            self._is_paused = False
        return module in self.activation_modules

    def _create_call(
        self, module_path: str | None, origin: TensorOrigin, shape: torch.Size, usage: OutputUsage
    ) -> ActivationCall:
        """Return the record of an activation call, with its location and callers on the stack."""
        location = None
        callers = {}
        outer_callers = set()
        is_outside_checkpoint = False
        for frame, method in self._iterate_frames():
            if frame.f_code.co_filename == _CHECKPOINT_SOURCE_FILE:
                is_outside_checkpoint = True
            if method is None:
                continue
            if location is None:
                location = (frame.f_code, frame.f_lasti)
            callers[method] = frame  # of a method and its overrides, the outermost frame remains
            if is_outside_checkpoint:
                outer_callers.add(method)
        if not callers:
            raise TypeError("its forward is not a method of its class")
        return ActivationCall(
            module_path, location, origin, shape, usage, self._is_training, callers, outer_callers
        )

    def _get_caller_path(self) -> str:
        return next((method.path for _, method in self._iterate_frames() if method), "")

    def _iterate_frames(self) -> Iterator[tuple[FrameType, ModuleMethod | None]]:
        """Yield the stack's frames up to `run_model`, innermost first, each with its method."""
        frame = inspect.currentframe()
        while frame and frame.f_code is not _Tracer.run_model.__code__:
            yield frame, self._find_method(frame)
            frame = frame.f_back

    def _find_method(self, frame: FrameType) -> ModuleMethod | None:
        """Return the submodule's method that `frame` runs, ignoring those of `nn.Module`."""
        code = frame.f_code
        module = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if not isinstance(module, nn.Module) or module not in self.paths:
            return None
        is_forward = code is getattr(type(module).forward, "__code__", None)
        name = "forward" if is_forward else code.co_name
        if name != "forward" and hasattr(nn.Module, name):
            return None
        if not inspect.isfunction(inspect.getattr_static(type(module), name, None)):
            return None
        return ModuleMethod(self.paths[module], name)
