"""The stacking form of each layer type, and the description of a network as a chain of layers."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torch import nn

from lightning_bio.kernels import training, unitwise
from lightning_bio.nn import DendriticLinear, Glia, SparseLinear
from lightning_bio.nn.activations import Gain
from lightning_bio.nn.convolution import ConvolutionalChain
from lightning_bio.nn.dispatch import list_children_with_duplicates
from lightning_bio.nn.neurons import ClassicalNeuron, Neurons
from lightning_bio.train.stacking.layer import (
    KernelOperationSpec,
    Layer,
    LayerSignature,
    RandomStream,
    StackingForm,
    UnstackableError,
    collect_mutable_state_ids,
    compute_structure_key,
    format_layer_label,
    probe_layer,
)
from lightning_bio.train.stacking.mapped import Mapped
from lightning_bio.train.stacking.stacked import (
    BlockLinear,
    Channels,
    Dropouts,
    Separate,
    SharedLinear,
    Stacked,
)

type _Operations = list[KernelOperationSpec] | None
"""The kernel operations of a module, or None if the kernel does not support its settings."""

_WEIGHT_AND_BIAS = ("weight", "bias")
_KERNEL_ACTIVATIONS = {
    nn.Identity: training.IDENTITY,
    nn.Sigmoid: training.SIGMOID,
    nn.Tanh: training.TANH,
    nn.ReLU: training.RELU,
    nn.GELU: training.GELU,
    nn.SiLU: training.SILU,
}
_ELEMENTWISE_TYPES = (
    *_KERNEL_ACTIVATIONS,
    *(nn.ELU, nn.Hardtanh, nn.LeakyReLU, nn.Mish, nn.ReLU6, nn.SELU, nn.Softplus),
)


def register(layer_type: type[nn.Module], stacked: Callable[[Sequence[Layer]], Stacked]) -> None:
    """Stack layers of exactly `layer_type` with `stacked`, such as `Unitwise`, instead of `vmap`.

    The stacked form is verified against the layer itself before each group trains.
    """
    FORMS[layer_type] = StackingForm(stacked)


def _get_linear_signature(module: nn.Linear | DendriticLinear | SparseLinear) -> LayerSignature:
    kind = (module.bias is None, module.weight.dtype)
    return LayerSignature(kind, module.in_features, module.out_features)


def _list_linear_operations(module: nn.Linear | DendriticLinear) -> _Operations:
    if module.bias is None:
        return None
    return [KernelOperationSpec(training.DENSE, _WEIGHT_AND_BIAS)]


def _list_dendritic_operations(module: DendriticLinear) -> _Operations:
    if module.branches == 1:
        return _list_linear_operations(module)
    if module.bias is None or module.branch_blocks.dtype != torch.uint8:
        return None
    buffers = ("order", "starts", "branch_blocks")
    branch_count = len(module.starts) - 1
    return [KernelOperationSpec(training.DENDRITES, _WEIGHT_AND_BIAS, buffers, branch_count)]


def _list_sparse_operations(module: SparseLinear) -> _Operations:
    synapse_count = module.weight.shape[1]
    return [KernelOperationSpec(training.SPARSE, _WEIGHT_AND_BIAS, ("sources",), synapse_count)]


def _get_elementwise_signature(module: nn.Module) -> LayerSignature:
    return LayerSignature(repr(module))


def _list_activation_operations(module: object) -> _Operations:
    """Return the kernel operation for the activation `module`, or None if unsupported."""
    if type(module) is nn.LeakyReLU and module.negative_slope >= 0:
        operation = KernelOperationSpec(
            training.ACTIVATION, option=training.LEAKY_RELU, constant=module.negative_slope
        )
        return [operation]
    if getattr(module, "approximate", "none") != "none":
        return None
    for activation_type, code in _KERNEL_ACTIVATIONS.items():
        if type(module) is activation_type:
            return [KernelOperationSpec(training.ACTIVATION, option=code)]
    return None


def _list_gain_operations(module: Gain) -> _Operations:
    return [KernelOperationSpec(training.GAIN, constant=module.factor)]


def _get_glia_signature(module: Glia) -> LayerSignature | None:
    if type(module.activation) not in _ELEMENTWISE_TYPES or module.dim not in (1, -1):
        return None
    kind = (module.coupling, module.is_basic, module.learns, repr(module.activation))
    return LayerSignature(kind, len(module.level), len(module.level))


def _list_glia_operations(module: Glia) -> _Operations:
    """Return the kernel operations for `module` and its activation, or None if unsupported."""
    activation_operations = _list_activation_operations(module.activation)
    if not (activation_operations and module.is_basic):
        return None
    (activation,) = activation_operations
    buffers = ("strength", "gamma", "theta", "level")
    glia = KernelOperationSpec(training.GLIA, buffers=buffers, constant=1)
    if module.coupling != "input":
        return [activation, glia]
    # The glia operation evaluates the activation too, but has no field for that one's constant.
    if activation.constant:
        return None
    return [glia._replace(option=activation.option), activation]


def _get_batch_norm_signature(module: nn.BatchNorm1d) -> LayerSignature:
    settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
    kind = (*settings, module.bias is None)
    return LayerSignature(kind, module.num_features, module.num_features)


def _list_batch_norm_operations(module: nn.BatchNorm1d) -> _Operations:
    """Return the kernel operation for the batch norm `module`, or None if unsupported."""
    if module.bias is None or module.momentum is None or not module.track_running_stats:
        return None
    operation = KernelOperationSpec(
        training.BATCH_NORM,
        _WEIGHT_AND_BIAS,
        buffers=("running_mean", "running_var"),
        constant=module.eps,
        momentum=module.momentum,
    )
    return [operation]


def _get_layer_norm_signature(module: nn.LayerNorm) -> LayerSignature | None:
    shape = module.normalized_shape
    return LayerSignature(None, shape[0], shape[0]) if len(shape) == 1 else None


def _list_layer_norm_operations(module: nn.LayerNorm) -> _Operations:
    if module.bias is None:
        return None
    return [KernelOperationSpec(training.LAYER_NORM, _WEIGHT_AND_BIAS, constant=module.eps)]


def _get_dropout_signature(module: nn.Dropout) -> LayerSignature:
    return LayerSignature(None)  # members may differ in `p`


def _list_dropout_operations(module: nn.Dropout) -> _Operations:
    if module.p in (0, 1):  # torch draws no random numbers for these rates
        return [KernelOperationSpec(training.GAIN, constant=1 - module.p)]
    if not unitwise.matches_torch_rng():
        return None
    return [KernelOperationSpec(training.DROPOUT, constant=1 / (1 - module.p))]


def _get_neurons_signature(module: Neurons) -> LayerSignature | None:
    if type(module.neuron) is not ClassicalNeuron:
        return None
    neuron_count, _, input_count, _ = module.neuron.weight.shape
    output_count = neuron_count if module.positive is None else max(neuron_count, 2)
    return LayerSignature(None, input_count, output_count)


def _list_neurons_operations(module: Neurons) -> _Operations:
    """Return the kernel operation for `module`, or None if it has exactly two neurons."""
    neuron_count, branch_count, *_ = module.neuron.weight.shape
    if neuron_count == 2:  # the kernel takes two outputs to be the two classes of one neuron
        return None
    operation = KernelOperationSpec(
        training.NEURONS,
        trained=("neuron.weight", "neuron.threshold"),
        buffers=("low", "span"),
        option=branch_count,
        constant=module.neuron.steepness,
        momentum=module.positive == 0,  # this operation uses the field as a flag
    )
    return [operation]


class _GliaChannels(Channels):
    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        vars(self.wide)["dim"] = 1  # a member's `dim=-1` would be the batch axis here


MAPPED = StackingForm(Mapped)
"""The form of any module that has no other."""
FORMS: dict[type[nn.Module], StackingForm] = {
    nn.Linear: StackingForm(
        BlockLinear, _get_linear_signature, _list_linear_operations, SharedLinear
    ),
    DendriticLinear: StackingForm(Separate, _get_linear_signature, _list_dendritic_operations),
    SparseLinear: StackingForm(Separate, _get_linear_signature, _list_sparse_operations),
    Neurons: StackingForm(Separate, _get_neurons_signature, _list_neurons_operations),
    Glia: StackingForm(_GliaChannels, _get_glia_signature, _list_glia_operations),
    Gain: StackingForm(Channels, _get_elementwise_signature, _list_gain_operations),
    nn.BatchNorm1d: StackingForm(Channels, _get_batch_norm_signature, _list_batch_norm_operations),
    nn.LayerNorm: StackingForm(Separate, _get_layer_norm_signature, _list_layer_norm_operations),
    nn.Dropout: StackingForm(Dropouts, _get_dropout_signature, _list_dropout_operations),
    **dict.fromkeys(
        _ELEMENTWISE_TYPES,
        StackingForm(Channels, _get_elementwise_signature, _list_activation_operations),
    ),
}
"""The form of each layer type. It applies to that exact type: a subclass may compute anything."""


@dataclass(frozen=True)
class Chain:
    """A network as a sequence of layers, each of which outputs a (batch, units) tensor.

    A network that is not sequential is a chain of one layer.

    Attributes:
        is_input_flattened: Whether each sample is flattened before the first layer.
        shape: The shape of a sample as the first layer receives it.
    """

    is_input_flattened: bool
    shape: tuple[int, ...]
    layers: tuple[Layer, ...]

    def can_stack_with(self, other: "Chain") -> bool:
        """Return whether `other` has the same inputs, outputs and kinds of layer.

        A shallower chain need only match the start of a deeper one, if all layers are declared. An
        undeclared layer may pass back no gradient, which the stack would turn into a zero gradient.
        """
        is_all_declared = all(layer.is_declared for layer in (*self.layers, *other.layers))
        layer_pairs = zip(self.layers, other.layers, strict=False)
        return (
            (is_all_declared or len(self.layers) == len(other.layers))
            and (self.is_input_flattened, self.shape) == (other.is_input_flattened, other.shape)
            and self.layers[-1].outputs == other.layers[-1].outputs
            and all(layer.kind == other_layer.kind for layer, other_layer in layer_pairs)
        )

    def bind_stream(self, stream: RandomStream) -> "Chain":
        """Return a copy of this chain whose layers draw from `stream`."""
        return replace(self, layers=tuple(replace(layer, stream=stream) for layer in self.layers))


def build_chain(network: nn.Module, input_shape: Sequence[int] | None = None) -> Chain:
    """Describe `network` as a chain, probing copies of its undeclared layers. Hooks are ignored.

    Args:
        input_shape: The shape of a sample. By default it is read from the first layer.

    Raises:
        UnstackableError: If no chain can represent `network`.
    """
    leaves = list(iterate_leaves(network)) or [("", network)]
    has_leading_flatten = len(leaves) > 1 and _is_flatten(leaves[0][1])
    chain_leaves = leaves[1:] if has_leading_flatten else leaves
    first_module = chain_leaves[0][1]
    if input_shape is None:
        signature = _get_declared_signature(first_module)
        if not (signature and signature.inputs):
            raise UnstackableError("the shape of its samples is not known; give `input_shape`")
        input_shape = [signature.inputs]
    sample_shape = tuple(input_shape)
    is_input_flattened = has_leading_flatten or type(first_module) is Neurons
    first_shape = (math.prod(sample_shape),) if is_input_flattened else sample_shape
    if not _has_shared_state(leaves) and (layers := _build_layers(chain_leaves, first_shape)):
        return Chain(is_input_flattened, first_shape, layers)
    network_layer = _build_layer("", network, sample_shape)
    if not network_layer:
        raise UnstackableError("the network gives no tensor of (batch, outputs)")
    return Chain(False, sample_shape, (network_layer,))


def build_convolutional_chain(
    network: nn.Module, input_shape: Sequence[int] | None
) -> Chain | None:
    """Describe `network` as one layer up to its first `Flatten`, followed by declared layers.

    Returns:
        None if `network` does not have that structure, or if it begins with the `Flatten`.
    """
    is_fused = type(network) is ConvolutionalChain
    if not (is_fused or _is_plain_sequential(network)) or input_shape is None:
        return None
    children = list(list_children_with_duplicates(network))
    flatten_index = next((i for i, (_, child) in enumerate(children) if _is_flatten(child)), None)
    if flatten_index is None or flatten_index == 0 or _has_shared_state(children):
        return None
    container_type = ConvolutionalChain if is_fused else nn.Sequential
    feature_extractor = container_type(OrderedDict(children[: flatten_index + 1]))
    first_layer = _build_layer(f"0 to {flatten_index}", feature_extractor, tuple(input_shape))
    if not first_layer:
        return None
    layers = [first_layer]
    for path, child in children[flatten_index + 1 :]:
        if not _get_declared_signature(child):
            return None
        layer = _build_layer(path, child, (layers[-1].outputs,))
        if not layer:
            return None
        layers.append(layer)
    return Chain(False, tuple(input_shape), tuple(layers))


def iterate_leaves(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the (path, module) pairs that `module` calls in order, expanding each `Sequential`."""
    if _is_plain_sequential(module):
        for name, child in list_children_with_duplicates(module):
            yield from iterate_leaves(child, f"{path}.{name}" if path else name)
    else:
        yield path, module


def count_stacked_weights(chains: Sequence[Chain]) -> int:
    """Return the number of weights in a stack of `chains`, including the padding."""
    weight_count = 0
    for depth, padded_layers in enumerate(zip_longest(*(chain.layers for chain in chains))):
        layers = [layer for layer in padded_layers if layer]
        if not layers[0].is_declared or layers[0].form.build_stacked is Separate:
            for layer in layers:
                weight_count += sum(parameter.numel() for parameter in layer.module.parameters())
        elif depth == 0:
            weight_count += sum(layer.inputs * layer.outputs for layer in layers)
        elif hasattr(layers[0].module, "in_features"):
            max_inputs = max(layer.inputs for layer in layers)
            max_outputs = max(layer.outputs for layer in layers)
            weight_count += len(layers) * max_inputs * max_outputs
    return weight_count


def _is_plain_sequential(module: nn.Module) -> bool:
    """Return whether `module` calls its children exactly as `nn.Sequential` does."""
    return all(
        getattr(type(module), name, None) is getattr(nn.Sequential, name)
        for name in ("forward", "__call__", "__iter__", "train")
    )


def _is_flatten(module: nn.Module) -> bool:
    return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)


def _has_shared_state(leaves: Sequence[tuple[str, nn.Module]]) -> bool:
    """Return whether two of `leaves` share a tensor, a container or an undeclared module."""
    state_ids: list[int] = []
    module_ids: list[int] = []
    for _, leaf in leaves:
        state_ids += collect_mutable_state_ids(leaf)
        if not _get_declared_signature(leaf):
            module_ids += map(id, leaf.modules())
    return len(set(state_ids)) < len(state_ids) or len(set(module_ids)) < len(module_ids)


def _get_declared_signature(module: nn.Module) -> LayerSignature | None:
    """Return the signature of `module` if a built-in form applies to it.

    None applies to a module that is frozen or in evaluation mode; `Mapped` preserves those states.
    """
    form = FORMS.get(type(module))
    if not (form and form.get_signature):
        return None
    is_trainable = all(parameter.requires_grad for parameter in module.parameters())
    is_training = all(submodule.training for submodule in module.modules())
    return form.get_signature(module) if is_trainable and is_training else None


def _build_layers(
    leaves: Sequence[tuple[str, nn.Module]], sample_shape: tuple[int, ...]
) -> tuple[Layer, ...] | None:
    """Return a layer for each of `leaves`, or None if one does not output (batch, units)."""
    layers = []
    for path, leaf in leaves:
        layer = _build_layer(path, leaf, sample_shape)
        if not layer:
            return None
        layers.append(layer)
        sample_shape = (layer.outputs,)
    return tuple(layers)


def _build_layer(path: str, module: nn.Module, sample_shape: tuple[int, ...]) -> Layer | None:
    """Describe `module` for inputs of `sample_shape`, or return None if its probe run fails."""
    width = math.prod(sample_shape)
    signature = _get_declared_signature(module)
    if signature and len(sample_shape) == 1 and signature.inputs in (None, width):
        declared_kind = (type(module), signature.kind)
        output_count = signature.outputs or width
        return Layer(path, module, FORMS[type(module)], declared_kind, width, output_count)
    form = FORMS.get(type(module), MAPPED)
    if form.get_signature or len(sample_shape) > 1:  # the form does not apply to this module
        form = MAPPED
    try:
        structure = compute_structure_key(module, includes_first_axis=form is MAPPED)
        probe = probe_layer(module, sample_shape)
    except UnstackableError as error:
        raise UnstackableError(f"{format_layer_label(path, module)} {error}") from None
    if not probe:
        return None
    # `vmap` needs equal widths, whereas a registered form may stack different ones.
    widths = (width, probe.outputs) if form is MAPPED else None
    kind = (structure, probe._replace(outputs=0), widths)
    return Layer(path, module, form, kind, width, probe.outputs, probe)
