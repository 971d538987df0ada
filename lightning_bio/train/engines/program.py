"""Translating chains of layers into the records that the training kernel executes.

`kernels.training` defines those records, and the terms bundle, workspace and pause. A *stage* is
the part of a forward pass between two pauses.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from typing import Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from lightning_bio.batches import BagOfWordsInputs, IndexableInputs, Samples
from lightning_bio.kernels import dendritic_steps, dense, synapses, training, unitwise
from lightning_bio.kernels.dendrite_gradients import SPARSE_GRADIENT_MIN_BRANCHES
from lightning_bio.kernels.dense import INPUT_GROUP_SIZE
from lightning_bio.kernels.simd import TILE_SIZE
from lightning_bio.kernels.training import OperationFunction, RecordArray, compile_operation
from lightning_bio.train.engines.cost_model import Bundle, is_skipping_zeros_faster
from lightning_bio.train.stacking.chain import Chain
from lightning_bio.train.stacking.layer import KernelOperationSpec, Layer
from lightning_bio.train.stacking.stacked import TensorSlice

_FLOAT_BYTES = 4
_LOSS_SCRATCH_ROWS = 2

_InputMode = Literal["dense", "sparse", "words"]
_BundleFields = dict[str, int]
"""Values for fields of `training.BUNDLE_DTYPE`."""


def has_update_rule(optimizer: Optimizer, may_take_first_step: bool) -> bool:
    """Return whether the kernel implements `optimizer` with its options.

    Args:
        may_take_first_step: Whether the kernel may have to take a parameter's first step, in which
            torch's SGD ignores `dampening`.
    """
    group = optimizer.param_groups[0]
    if group.get("amsgrad") or group["maximize"]:
        return False
    if may_take_first_step and group.get("dampening"):
        return False
    return type(optimizer) in (Adam, AdamW, SGD)


def build_updates(optimizer: Optimizer, rates: Sequence[float], step_count: int) -> RecordArray:
    """Return an update record of `optimizer` for each of the learning rates `rates`.

    Args:
        step_count: The number of steps already taken, for Adam's bias corrections.
    """
    (group,) = optimizer.param_groups
    updates = np.zeros(len(rates), training.UPDATE_DTYPE)
    if isinstance(optimizer, SGD):
        momentum = group["momentum"]
        updates["rule"] = training.MOMENTUM if momentum else training.SGD
        updates["step_size"] = rates
        updates["l2"] = group["weight_decay"]
        updates["momentum"] = momentum
        updates["one_minus_dampening"] = 1 - group["dampening"]
        updates["grad_factor"] = 1 if group["nesterov"] else 0
        updates["velocity_factor"] = momentum if group["nesterov"] else 1
        return updates
    steps = step_count + 1.0 + np.arange(len(rates))
    beta1, beta2 = group["betas"]
    updates["rule"] = training.ADAM
    updates["step_size"] = rates / (1 - beta1**steps)
    updates["rms_correction"] = (1 - beta2**steps) ** -0.5
    if group["decoupled_weight_decay"]:
        updates["decay"] = np.multiply(rates, group["weight_decay"])
    else:
        updates["l2"] = group["weight_decay"]
    updates["eps"] = group["eps"]
    updates["one_minus_beta1"] = 1 - beta1
    updates["one_minus_beta2"] = 1 - beta2
    return updates


def _ensure_moments(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    """Return the moments of `parameter` in `optimizer`, creating them if it has had no gradient."""
    if isinstance(optimizer, SGD):
        names = ["momentum_buffer"] if optimizer.param_groups[0]["momentum"] else []
    else:
        names = ["exp_avg", "exp_avg_sq"]
        if not optimizer.state[parameter]:
            optimizer.state[parameter]["step"] = torch.zeros(())
    for name in names:
        if name not in optimizer.state[parameter]:
            optimizer.state[parameter][name] = torch.zeros_like(parameter)
    return [optimizer.state[parameter][name] for name in names]


@dataclass
class _LayerFields:
    """The fields of `training.LAYER_DTYPE`, and the `population_rows` that the layer computes."""

    kind: int = 0
    input_count: int = 0
    unit_count: int = 0
    input_row: int = 0
    output_row: int = 0
    weight: Sequence[int] = ()
    bias: Sequence[int] = ()
    weight_stride: int = 0
    buffers: Sequence[int] = ()
    option: int = 0
    constant: float = 0
    momentum: float = 0
    population_rows: set[int] = field(default_factory=set)

    @property
    def is_first(self) -> bool:
        return self.input_row == 0

    @property
    def workspace_row_count(self) -> int:
        """The rows for its outputs, and for the values that its backward pass needs."""
        if self.kind in (training.BATCH_NORM, training.LAYER_NORM):
            return 3 * self.unit_count + 1
        if self.kind == training.NEURONS:
            return self.unit_count * (1 + self.option) + self.input_count
        if self.kind == training.DENDRITES:
            return 2 * self.unit_count
        if self.kind == training.SEND:
            return 0
        return self.unit_count


class _KernelCall(NamedTuple):
    """One entry in the schedule of a step. With no `operation`, it is a pause."""

    operation: OperationFunction | None = None
    layer: _LayerFields | None = None
    is_shared: bool = False
    """Whether the cores can divide its work."""
    serves_bundle: bool = False
    """Whether it gathers inputs for all members of its bundle, and not only for its layer's."""


class _LayerOperations(NamedTuple):
    forward: Sequence[OperationFunction]
    backward: OperationFunction | None = None
    update: OperationFunction | None = None
    """Only matrix products have a separate update. The cores can share their operations, and a
    first layer skips `backward`."""


_NORM_OPERATIONS = _LayerOperations([unitwise.run_norm_forward], unitwise.run_norm_backward)
_SPARSE_INPUT_OPERATIONS = _LayerOperations(
    [dense.run_forward_on_entries], None, dense.update_parameters_on_entries
)
_MANY_BRANCH_OPERATIONS = _LayerOperations(
    [dendritic_steps.forward],
    dendritic_steps.compute_input_gradient_by_terms,
    dendritic_steps.update_parameters_by_terms,
)
_OPERATIONS_BY_KIND = {
    training.DENSE: _LayerOperations(
        [dense.forward], dense.compute_input_gradient, dense.update_parameters
    ),
    training.DENDRITES: _LayerOperations(
        [dendritic_steps.forward],
        dendritic_steps.compute_input_gradient,
        dendritic_steps.update_parameters,
    ),
    training.BATCH_NORM: _NORM_OPERATIONS,
    training.LAYER_NORM: _NORM_OPERATIONS,
    training.ACTIVATION: _LayerOperations(
        [unitwise.apply_activation], unitwise.compute_activation_gradient
    ),
    training.GLIA: _LayerOperations(
        [unitwise.apply_activation, unitwise.add_glial_response], unitwise.compute_gain_gradient
    ),
    training.GAIN: _LayerOperations([unitwise.apply_gain], unitwise.compute_gain_gradient),
    training.NEURONS: _LayerOperations(
        [synapses.run_neurons_forward], synapses.run_neurons_backward
    ),
    training.DROPOUT: _LayerOperations([unitwise.apply_dropout], unitwise.compute_dropout_gradient),
    training.SPARSE: _LayerOperations(
        [dendritic_steps.run_sparse_linear_forward], dendritic_steps.run_sparse_linear_backward
    ),
    training.SEND: _LayerOperations([unitwise.send_input], unitwise.receive_input_gradient),
    training.RECEIVE: _LayerOperations([unitwise.receive_output], unitwise.send_output_gradient),
    training.CROSS_ENTROPY: _LayerOperations([unitwise.compute_cross_entropy]),
    training.SQUARED_ERROR: _LayerOperations([unitwise.compute_squared_error]),
}
_GATHER_OPERATIONS: dict[_InputMode, Sequence[OperationFunction]] = {
    "dense": [dense.gather_batch],
    "sparse": [dense.gather_batch, dense.compress_batch],
    "words": [dense.compress_bags_of_words],
}
_UPDATES_FROM_BATCH_SCRATCH = (dense.update_parameters, dendritic_steps.update_parameters)


def load_dense_operations() -> None:
    """Load from Numba's cache the operations that nearly every chain of layers needs."""
    for kind in (training.DENSE, training.ACTIVATION):
        forward, backward, update = _OPERATIONS_BY_KIND[kind]
        for operation in (*forward, backward, update):
            if operation:
                compile_operation(operation)
    for operation in (dense.gather_batch, dense.gather_batch_to_scratch):
        compile_operation(operation)


def _select_operations(layer: _LayerFields, input_mode: _InputMode | None) -> _LayerOperations:
    if layer.kind == training.DENDRITES and layer.option >= SPARSE_GRADIENT_MIN_BRANCHES:
        return _MANY_BRANCH_OPERATIONS
    if layer.kind == training.DENSE and layer.is_first and input_mode != "dense":
        return _SPARSE_INPUT_OPERATIONS
    return _OPERATIONS_BY_KIND[layer.kind]


def _schedule_forward(
    layers: Sequence[_LayerFields | None], input_mode: _InputMode | None
) -> Iterator[_KernelCall]:
    """Yield the calls of the forward pass through `layers`, in which None is a pause.

    If `input_mode` is None, torch gathers the batch.
    """
    if input_mode:
        for operation in _GATHER_OPERATIONS[input_mode]:
            yield _KernelCall(operation, layers[0], serves_bundle=True)
    for layer in layers:
        if layer is None:
            yield _KernelCall()
            continue
        forward, _, update = _select_operations(layer, input_mode)
        for operation in forward:
            yield _KernelCall(operation, layer, is_shared=bool(update))


def _schedule_backward(
    layers: Sequence[_LayerFields | None], input_mode: _InputMode | None
) -> Iterator[_KernelCall]:
    """Yield the calls of the backward pass through `layers`, and of their updates."""
    is_batch_in_scratch = False
    for layer in reversed(layers):
        if layer is None:
            yield _KernelCall()
            continue
        _, backward, update = _select_operations(layer, input_mode)
        if backward and not (layer.is_first and update):
            yield _KernelCall(backward, layer, is_shared=bool(update))
        elif update in _UPDATES_FROM_BATCH_SCRATCH and not is_batch_in_scratch:
            # For a later layer, `backward` copies the inputs there.
            yield _KernelCall(dense.gather_batch_to_scratch, layer, serves_bundle=True)
            is_batch_in_scratch = True
        if update:
            yield _KernelCall(update, layer, is_shared=True)


@dataclass(frozen=True)
class KernelMember:
    """What the kernel needs to know of one member.

    Args:
        tensor_slices: The location of each of its parameters and buffers, by name.
        lr_factor: Its factor on the optimizer's learning rate.
        population_row: Its row in the population's outputs and totals.
        feed: The index of its samples in `Batches.feeds`.
        loss_constants: Its class weights, or its targets' mean and standard deviation.
    """

    chain: Chain
    tensor_slices: Mapping[str, TensorSlice]
    lr_factor: float
    population_row: int
    feed: int
    loss_constants: Sequence[Tensor]


class ExchangeBuffers:
    """The tensors that the kernel shares with torch, for a layer that torch runs.

    `input`, `output` and their gradients are (all members' units, batch). For each member,
    `member_inputs` and `member_outputs` hold a view of its values and gradients, (2, units, batch).

    Args:
        layers: Each member's layer.
        is_first: Whether they are first layers, whose inputs torch gathers itself.
    """

    def __init__(self, layers: Sequence[Layer], batch_size: int, is_first: bool) -> None:
        input_counts = [0 if is_first else layer.inputs for layer in layers]
        output_counts = [layer.outputs for layer in layers]
        inputs = torch.zeros(2, sum(input_counts), batch_size)
        outputs = torch.zeros(2, sum(output_counts), batch_size)
        self.member_inputs = inputs.split(input_counts, 1)
        self.member_outputs = outputs.split(output_counts, 1)
        self.input, self.input_grad = inputs.unbind()
        self.output, self.output_grad = outputs.unbind()


class KernelProgram:
    """The records with which the kernel trains or evaluates `members`.

    Args:
        members: Ordered from deepest to shallowest.
        core_bundles: Each core's bundles of `members`.
        feeds: The samples that the members read.
        exchanges: The buffers of each layer that torch runs, by its depth.
        optimizer: None for a program that only computes the loss, as in evaluation mode.
        loss_kind: `training.CROSS_ENTROPY` or `training.SQUARED_ERROR`.
        max_step_count: The most steps in one `run`, for which dropout masks are allocated.
        shared_core_count: The number of cores that share each product, or 0 if each core trains
            its own bundles.

    Attributes:
        batch_counters: The `num_batches_tracked` of each BatchNorm, for the caller to advance.
        step_counters: For each stage, the optimizer's step counters, for the caller to advance.
        dropout_masks: For each member, its dropout layers and the addresses of their masks.
        glia_levels: The buffers that the forward pass updates, even with no optimizer.
    """

    def __init__(
        self,
        members: Sequence[KernelMember],
        core_bundles: Sequence[Sequence[Bundle]],
        feeds: Sequence[Samples],
        exchanges: Mapping[int, ExchangeBuffers],
        optimizer: Optimizer | None,
        loss_kind: int,
        batch_size: int,
        max_step_count: int,
        shared_core_count: int,
    ) -> None:
        self._members = members
        self._feeds = feeds
        self._exchanges = exchanges
        self._optimizer = optimizer
        self._loss_kind = loss_kind
        self._batch_size = batch_size
        self._max_step_count = max_step_count
        self._shared_core_count = shared_core_count
        self._referenced_tensors: list[Tensor] = []
        self.batch_counters: set[Tensor] = set()
        self.step_counters: list[set[Tensor]] = [set() for _ in range(len(exchanges) + 1)]
        self.dropout_masks: list[list[tuple[Layer, int]]] = [[] for _ in members]
        self.glia_levels: set[Tensor] = set()

        calls: list[_KernelCall] = []
        self._call_rows: list[set[int]] = []  # the population rows that each call serves
        fields_by_core = []
        for bundles in core_bundles:
            core_fields = [self._schedule_bundle(bundle, calls) for bundle in bundles]
            self._allocate_workspaces(core_fields)
            fields_by_core.append(core_fields)
        self._calls = _pack_records([_compile_call(call) for call in calls], training.CALL_DTYPE)
        layer_fields = [vars(call.layer) if call.layer else {} for call in calls]
        self._layers = _pack_records(layer_fields, training.LAYER_DTYPE)
        bundle_fields = []
        for core_fields in fields_by_core:
            scratch_fields = self._allocate_scratch()
            bundle_fields += [fields | scratch_fields for fields in core_fields]
        self._bundles = _pack_records(bundle_fields, training.BUNDLE_DTYPE)
        self._core_starts = np.cumsum([0, *map(len, core_bundles)])

    def mask_rows(self, rows: Set[int]) -> None:
        """Remove the calls that serve only members whose `population_row` is in `rows`."""
        is_needed = np.array([not call_rows <= rows for call_rows in self._call_rows])
        self._call_rows = list(compress(self._call_rows, is_needed))
        self._calls = self._calls[is_needed]
        self._layers = self._layers[is_needed]
        new_indices = np.append(0, is_needed.cumsum())
        for name in ("first_call", "end_call"):
            self._bundles[name] = new_indices[self._bundles[name]]

    def run(self, updates: RecordArray) -> None:
        """Run the kernel to its next pause, or through one step for each of `updates`."""
        schedule = self._calls, self._layers, updates
        if not self._shared_core_count:
            training.train_bundles(self._bundles, self._core_starts, *schedule)
            return
        for index in range(len(self._bundles)):
            training.train_bundle_on_all_cores(self._bundles, index, *schedule)

    def skip_to_step(self, step: int) -> None:
        """Make the next `run` start at the beginning of `step`."""
        calls_per_step = self._bundles["end_call"] - self._bundles["first_call"]
        self._bundles["completed_call_count"] = step * calls_per_step

    def set_batches(self, sample_indices: Tensor, labels: Tensor, totals: Tensor) -> None:
        """Set the data of the next steps.

        Args:
            sample_indices: (feeds, steps, batch).
            labels: (feeds, steps, batch), or with a last dimension for several targets.
            totals: (members, the task's totals), in float64. The kernel adds to it.
        """
        indices = np.ascontiguousarray(sample_indices.numpy())
        feed_count, step_count, batch_size = indices.shape
        by_target = labels.numpy().reshape(feed_count, step_count, batch_size, -1).swapaxes(2, 3)
        # The kernel reads a row of whole vectors for each target.
        padded_size = _round_up(batch_size, unitwise.LANES)
        padded_labels = np.zeros((*by_target.shape[:3], padded_size), np.float32)
        padded_labels[..., :batch_size] = by_target
        self._referenced_batches = indices, padded_labels, totals  # keeps their addresses valid
        bundles = self._bundles
        bundles["sample_indices"] = indices.ctypes.data + bundles["feed"] * indices[0].nbytes
        bundles["labels"] = padded_labels.ctypes.data + bundles["feed"] * padded_labels[0].nbytes
        bundles["labels_per_step"] = padded_labels[0, 0].size
        bundles["totals"] = totals.data_ptr()
        bundles["totals_per_member"] = totals.shape[1]

    def _schedule_bundle(self, bundle: Bundle, calls: list[_KernelCall]) -> _BundleFields:
        """Append one step of `bundle` to `calls`, and return the fields of its record."""
        layers, lr_factors = self._arrange_layers(bundle)
        feed = self._members[bundle[0]].feed
        input_mode, input_fields = self._describe_inputs(self._feeds[feed].x, layers)
        first_call = len(calls)
        calls.extend(_schedule_forward(layers, input_mode))
        if self._optimizer is not None:
            calls.extend(_schedule_backward(layers, input_mode))
        bundle_rows = {self._members[index].population_row for index in bundle}
        for call in calls[first_call:]:
            if call.layer and not call.serves_bundle:
                self._call_rows.append(call.layer.population_rows)
            else:
                self._call_rows.append(bundle_rows)
        return {
            "first_call": first_call,
            "end_call": len(calls),
            "feed": feed,
            "batch_size": self._batch_size,
            "row_count": len(lr_factors),
            "lr_factors": self._get_address(torch.tensor(lr_factors)),
            **input_fields,
        }

    def _allocate_workspaces(self, core_fields: Sequence[_BundleFields]) -> None:
        """Add a workspace to each of `core_fields`, which describe the bundles of one core."""
        # Bundles that never pause run one after another, and so can share a workspace.
        groups = [[fields] for fields in core_fields] if self._exchanges else [list(core_fields)]
        row_stride = _compute_row_stride(self._batch_size)
        for group in groups:
            row_count = max(fields["row_count"] for fields in group)
            address = self._get_address(torch.empty(2, row_count, row_stride))
            for fields in group:
                fields["workspace"] = address
                fields["row_stride"] = row_stride

    def _allocate_scratch(self) -> _BundleFields:
        """Allocate the scratch buffers for one bundle at a time, and return their fields."""
        core_count = self._shared_core_count or 1
        width = _compute_row_stride(int(self._layers["input_count"].max()))
        scratch = torch.zeros(self._batch_size + core_count * training.SCRATCH_ROWS, width)
        max_index = max(width, self._batch_size, int(self._layers["unit_count"].max()))
        return {
            "scratch": self._get_address(scratch),
            "scratch_width": width,
            "arange": self._get_address(torch.arange(max_index)),
            "core_count": core_count,
        }

    def _describe_inputs(
        self, x: IndexableInputs | Tensor, layers: Sequence[_LayerFields | None]
    ) -> tuple[_InputMode | None, _BundleFields]:
        """Return how the first of `layers` read the inputs `x`, and the fields that locate `x`."""
        if 0 in self._exchanges:  # torch gathers the batch
            return None, {}
        if isinstance(x, Tensor):
            input_count = x.shape[1:].numel()
            fields = {"x": self._get_address(x), "sample_count": len(x), "input_count": input_count}
            widths = [
                layer.unit_count
                for layer in layers
                if layer and layer.kind == training.DENSE and layer.is_first
            ]
            if is_skipping_zeros_faster(x, widths, self._batch_size):
                return "sparse", fields | self._allocate_entries(input_count, input_count)
            return "dense", fields
        tokens, offsets, input_count = cast(BagOfWordsInputs, x).get_token_table()
        fields = {
            "x": self._get_address(tokens),
            "offsets": self._get_address(offsets),
            "sample_count": len(offsets) - 1,
            "input_count": input_count,
            "token_count": len(tokens),
        }
        return "words", fields | self._allocate_entries(input_count, int(offsets.diff().max()))

    def _allocate_entries(self, input_count: int, max_nonzero_count: int) -> _BundleFields:
        """Allocate a compressed batch, for samples with up to `max_nonzero_count` inputs set."""
        group_count = math.ceil(input_count / INPUT_GROUP_SIZE)
        max_entry_count = self._batch_size * min(max_nonzero_count, group_count)
        buffer = torch.empty(group_count + 1 + (1 + INPUT_GROUP_SIZE) * max_entry_count)
        return {"entries": self._get_address(buffer), "max_entry_count": max_entry_count}

    def _arrange_layers(self, bundle: Bundle) -> tuple[list[_LayerFields | None], list[float]]:
        """Assign workspace rows to the layers of `bundle`.

        Returns:
            The layers in forward order, with None for a pause, and the learning rate factor of each
            workspace row. All first layers come first.
        """
        members = [self._members[index] for index in bundle]
        is_first_in_torch = 0 in self._exchanges
        input_row_count = 1  # so that row 0 marks only the input of a first layer
        if not is_first_in_torch and isinstance(self._feeds[0].x, Tensor):
            input_row_count = _round_up(members[0].chain.layers[0].inputs, INPUT_GROUP_SIZE)
        lr_factors = [0.0] * input_row_count

        def assign_rows(layer: _LayerFields, input_row: int, member: KernelMember) -> None:
            layer.input_row = input_row
            layer.output_row = len(lr_factors)
            layer.population_rows = {member.population_row}
            lr_factors.extend([member.lr_factor] * layer.workspace_row_count)

        member_layers = [list(self._describe_layers(index)) for index in bundle]
        for member, layers in zip(members, member_layers, strict=True):
            assign_rows(layers[0], 0, member)
        stages: list[list[_LayerFields]] = [[] for _ in range(len(self._exchanges) + 1)]
        first_stage = 1 if is_first_in_torch else 0
        stages[first_stage] += _merge_adjacent_layers([layers[0] for layers in member_layers])
        for member, layers in zip(members, member_layers, strict=True):
            output_count = member.chain.layers[-1].outputs
            if len(layers) == 1:  # a copy of the logits gets the scratch rows of the loss after it
                layers.append(_LayerFields(training.GAIN, unit_count=output_count, constant=1))
            stage = first_stage
            for previous_layer, layer in pairwise(layers):
                if layer.kind == training.RECEIVE:
                    stage += 1
                assign_rows(layer, previous_layer.output_row, member)
                stages[stage].append(layer)
            lr_factors.extend([0.0] * _LOSS_SCRATCH_ROWS)
            loss = _LayerFields(
                self._loss_kind,
                unit_count=output_count,
                input_row=layers[-1].output_row,
                option=member.population_row,
                buffers=[self._get_address(tensor) for tensor in member.loss_constants],
                population_rows={member.population_row},
            )
            stages[stage].append(loss)
        lr_factors.extend([0.0] * TILE_SIZE)  # a transpose reads whole tiles
        schedule: list[_LayerFields | None] = [*stages[0]]
        for stage_layers in stages[1:]:
            schedule += [None, *stage_layers]
        return schedule, lr_factors

    def _describe_layers(self, member_index: int) -> Iterator[_LayerFields]:
        """Yield the kernel's layers for the member at `member_index`, without workspace rows."""
        member = self._members[member_index]
        for depth, layer in enumerate(member.chain.layers):
            if exchange := self._exchanges.get(depth):
                yield from self._describe_exchange(exchange, member_index)
            elif self._optimizer is None and type(layer.module) is nn.Dropout:
                yield _LayerFields(training.GAIN, unit_count=layer.outputs, constant=1)
            else:
                if counter := member.tensor_slices.get(f"{layer.prefix}num_batches_tracked"):
                    self.batch_counters.add(counter.stacked_tensor)
                for spec in layer.form.list_kernel_operations(layer.module) or ():
                    yield self._describe_operation(spec, member_index, depth)

    def _describe_exchange(
        self, exchange: ExchangeBuffers, member_index: int
    ) -> Iterator[_LayerFields]:
        """Yield the fields of the layers that send to and receive from `exchange`."""
        for kind, buffers in (
            (training.SEND, exchange.member_inputs[member_index]),
            (training.RECEIVE, exchange.member_outputs[member_index]),
        ):
            if unit_count := buffers.shape[1]:
                addresses = [self._get_address(buffer) for buffer in buffers]
                yield _LayerFields(kind, unit_count=unit_count, buffers=addresses)

    def _describe_operation(
        self, spec: KernelOperationSpec, member_index: int, depth: int
    ) -> _LayerFields:
        """Resolve the tensor names in `spec`, for the layer at `depth` of a member."""
        member = self._members[member_index]
        layer = member.chain.layers[depth]
        slices = member.tensor_slices
        buffers = [slices[layer.prefix + name].member_tensor for name in spec.buffers]
        if spec.kind == training.GLIA:
            self.glia_levels.add(slices[f"{layer.prefix}level"].stacked_tensor)
        if spec.kind == training.DROPOUT:
            shape = self._max_step_count, layer.outputs, self._batch_size
            masks = torch.empty(shape, dtype=torch.uint8)
            buffers = [masks]
            self.dropout_masks[member_index].append((layer, masks.data_ptr()))
        fields = _LayerFields(
            spec.kind,
            input_count=layer.inputs,
            unit_count=layer.outputs,
            buffers=[self._get_address(buffer) for buffer in buffers],
            option=spec.option,
            constant=spec.constant,
            momentum=spec.momentum,
        )
        if spec.trained:
            weight, bias = (slices[layer.prefix + name] for name in spec.trained)
            fields.weight = self._register_parameter(weight, depth)
            fields.bias = self._register_parameter(bias, depth)
            fields.weight_stride = weight.member_tensor.stride(0)
        return fields

    def _register_parameter(self, parameter: TensorSlice, depth: int) -> list[int]:
        """Return the addresses of `parameter` and its moments, and add to `step_counters`."""
        tensors = [parameter.member_tensor]
        if self._optimizer is not None:
            moments = _ensure_moments(self._optimizer, parameter.stacked_tensor)
            tensors += [moment[parameter.index] for moment in moments]
            state = self._optimizer.state.get(parameter.stacked_tensor, {})
            if "step" in state:
                stage = sum(pause_depth < depth for pause_depth in self._exchanges)
                self.step_counters[stage].add(state["step"])
        return [self._get_address(tensor) for tensor in tensors]

    def _get_address(self, tensor: Tensor) -> int:
        """Return the address of `tensor`, and keep a reference so that it stays valid."""
        self._referenced_tensors.append(tensor)
        return tensor.data_ptr()


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _compute_row_stride(column_count: int) -> int:
    """Return a row length with whole vectors for `column_count` floats, and not a power of two.

    Rows that are a power of two apart would evict each other from the cache.
    """
    return _round_up(column_count, 64) + 16


def _compile_call(call: _KernelCall) -> dict[str, int]:
    """Compile the operation of `call`, and return the fields of `training.CALL_DTYPE`."""
    address = compile_operation(call.operation).address if call.operation else 0
    return {"address": address, "is_shared": call.is_shared}


def _pack_records(
    records: Sequence[Mapping[str, float | Sequence[int]]], dtype: np.dtype[np.void]
) -> RecordArray:
    """Return `records` as an array of `dtype`. Missing fields and trailing elements are 0."""
    array = np.zeros(len(records), dtype)
    for name in dtype.names or ():
        if shape := dtype[name].shape:
            rows = [cast(Sequence[int], record.get(name, ())) for record in records]
            array[name] = [[*row, *[0] * (shape[0] - len(row))] for row in rows]
        else:
            array[name] = [record.get(name, 0) for record in records]
    return array


def _merge_adjacent_layers(first_layers: Sequence[_LayerFields]) -> list[_LayerFields]:
    """Merge dense `first_layers` that are adjacent in memory, as in a stack, into wider layers."""
    merged_layers: list[_LayerFields] = []
    for layer in first_layers:
        if merged_layers and _is_adjacent(merged_layers[-1], layer):
            merged_layers[-1].unit_count += layer.unit_count
            merged_layers[-1].population_rows |= layer.population_rows
        else:
            merged_layers.append(replace(layer, population_rows=set(layer.population_rows)))
    return merged_layers


def _is_adjacent(first: _LayerFields, second: _LayerFields) -> bool:
    """Return whether both are dense, and each tensor of `second` follows that of `first`."""
    if not first.kind == second.kind == training.DENSE:
        return False
    bias_bytes = _FLOAT_BYTES * first.unit_count
    weight_bytes = bias_bytes * first.weight_stride
    weight_ends = [address + weight_bytes for address in first.weight]
    bias_ends = [address + bias_bytes for address in first.bias]
    return weight_ends == list(second.weight) and bias_ends == list(second.bias)
