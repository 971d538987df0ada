"""Recurrent layers whose neurons drive glial cells with a refractory period.

Each layer and direction is a `Recurrence`, which runs over padded sequences by a CPU kernel or step
by step in torch. The returned h is a `Hidden` tensor, which carries the state of the glia to the
next call.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lightning_bio.errors import InputError, check_range
from lightning_bio.internals import disable_subclass_dispatch, is_functorch_active, scan
from lightning_bio.kernels import recurrence as kernels
from lightning_bio.kernels.launch import can_use_kernels
from lightning_bio.kernels.recurrence import LANES
from lightning_bio.kernels.simd import FloatArray
from lightning_bio.nn import dispatch
from lightning_bio.nn.glia import ALPHA, GAMMA, THETA, create_glia_buffers

CellKind = Literal["tanh", "relu", "lstm"]
Lengths = Tensor | Sequence[int] | None
RecurrentState = tuple[Tensor, Tensor, Tensor, Tensor]
"""The hidden state h, the cell state c (unused by an RNN), the glia's output g, and the steps since
they fired: each (batch, units)."""

TAU = 2

_KERNEL_CELL_KINDS = {"tanh": kernels.TANH, "relu": kernels.RELU, "lstm": kernels.LSTM}
_REVERSE_SUFFIX = "_reverse"

# Operations that programs apply to h between two calls. They are applied to `h.carried` too.
_PROPAGATED_OPERATIONS = {
    *("detach", "detach_", "data", "clone", "contiguous", "to", "cpu", "cuda", "float", "double"),
    *("__getitem__", "index_select", "repeat", "repeat_interleave", "squeeze", "unsqueeze"),
    "transpose",
}
# These may reset some sequences, as at the end of an episode. The others keep their glia's state.
_MASKING_OPERATIONS = {"mul", "__mul__", "__rmul__", "masked_fill", "where"}
_IN_PLACE_PATTERN = re.compile(
    r"__(setitem|i(add|sub|mul|truediv))__|(?!detach|requires)[a-z_]*[a-z]_"
)
# The initial value of each element of `h.carried`.
_INITIAL_CARRIED_VALUES = (0, math.inf, 0)


class Hidden(Tensor):
    """A recurrent layer's hidden state h. Most operations on it return plain tensors.

    Attributes:
        carried: The glia's output, the steps since they fired and, with a projection, the
            unprojected h.
    """

    carried: tuple[Tensor, ...] = ()

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = func.__name__
        if name == "__get__":  # a property, such as `data`
            name = func.__self__.__name__
        is_in_place = _IN_PLACE_PATTERN.fullmatch(name) is not None
        operands = args[:1] if is_in_place else args
        with disable_subclass_dispatch():
            h = next((x for x in operands if isinstance(x, Hidden) and x.carried), None)
            if h is None:
                return func(*args, **kwargs)
            previous_h = h.detach().clone() if is_in_place else h
            result = func(*args, **kwargs)
            if name in _PROPAGATED_OPERATIONS and h is args[0]:
                carried = [func(tensor, *args[1:], **kwargs) for tensor in h.carried]
                return _attach_glia_state(result, carried)
            resets = zip(h.carried, _INITIAL_CARRIED_VALUES, strict=False)
            if is_in_place:
                has_changed = (h != previous_h).any(-1, keepdim=True)
                for tensor, initial_value in resets:
                    tensor.masked_fill_(has_changed, initial_value)
            elif (
                name in _MASKING_OPERATIONS
                and isinstance(result, Tensor)
                and result.shape == h.shape
            ):
                has_changed = (result != h).any(-1, keepdim=True)
                carried = [tensor.masked_fill(has_changed, value) for tensor, value in resets]
                return _attach_glia_state(result, carried)
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def _attach_glia_state(h: Tensor, carried: Sequence[Tensor]) -> Tensor:
    """Turn `h` into a `Hidden` with `carried`, in place. No other code may hold `h`.

    A traced `h` keeps its class, so no operation on it propagates `carried`.
    """
    if type(h) is Tensor and not (torch.compiler.is_compiling() or is_functorch_active()):
        h.__class__ = Hidden
    h.carried = tuple(carried)  # type: ignore[attr-defined]
    return h


@dataclass(frozen=True)
class Recurrence:
    """One layer and direction: its tensors as in `nn.RNN` and `nn.LSTM`, and its glia's settings.

    `strength`, `gamma` and `theta` have a value for each unit.
    """

    cell_kind: CellKind
    input_weight: Tensor
    hidden_weight: Tensor
    bias: Tensor
    strength: Tensor
    gamma: Tensor
    theta: Tensor
    tau: int

    def compute_next_state(self, projected_input: Tensor, state: RecurrentState) -> RecurrentState:
        """Advance `state` by one step (the glia paper's equations 10 and 11).

            g = 1 if h > theta and steps since firing > tau else gamma * g
            h = f(U x + W h + b + alpha * count * g)        in an LSTM, this is the candidate

        `projected_input` is U x + b.
        """
        h, c, g, steps_since_firing = state
        g, steps_since_firing = self.update_glia(h, g, steps_since_firing)
        preactivations = projected_input + linear(h, self.hidden_weight)
        glia_input = self.strength * g
        if self.cell_kind != "lstm":
            activation = torch.tanh if self.cell_kind == "tanh" else torch.relu
            return activation(preactivations + glia_input), c, g, steps_since_firing
        input_gate, forget_gate, candidate, output_gate = preactivations.chunk(4, -1)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * torch.tanh(candidate + glia_input)
        return output_gate.sigmoid() * c.tanh(), c, g, steps_since_firing

    def update_glia(
        self, h: Tensor, g: Tensor, steps_since_firing: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the next `g` and `steps_since_firing`, which is 0 where the cells fire."""
        is_firing = (h > self.theta) & (steps_since_firing + 1 > self.tau)
        next_g = torch.where(is_firing, 1, self.gamma * g)
        return next_g, torch.where(is_firing, 0, steps_since_firing + 1)

    def run_in_torch(
        self, x: Tensor, lengths: Tensor, state: RecurrentState
    ) -> tuple[Tensor, RecurrentState]:
        """Return the outputs (steps, batch, units) and final state for `x` (steps, batch, inputs).

        Beyond its entry in `lengths`, a sequence outputs 0 and keeps its state.
        """
        is_active = (torch.arange(x.shape[0], device=x.device)[:, None] < lengths).unsqueeze(2)
        projected_inputs = linear(x.where(is_active, 0), self.input_weight, self.bias)

        # The compiler fails on more specific annotations.
        def run_step(state: RecurrentState, step: Any) -> Any:
            """Return the next state and the output for `step`; padded samples keep `state`."""
            projected_input, mask = step
            pairs = zip(self.compute_next_state(projected_input, state), state, strict=True)
            h, c, g, steps_since_firing = (new.where(mask, old) for new, old in pairs)
            return (h, c, g, steps_since_firing), h.where(mask, 0)

        if torch.compiler.is_exporting():  # a Python loop would fix the number of steps
            state, out = scan(run_step, state, (projected_inputs, is_active))
            return out, state
        outputs = []
        for step in zip(projected_inputs, is_active, strict=True):
            state, output = run_step(state, step)
            outputs.append(output)
        return torch.stack(outputs), state

    def run_kernel(
        self, x: Tensor, lengths: Tensor, state: RecurrentState
    ) -> tuple[Tensor, RecurrentState]:
        """Return the same as `run_in_torch`, for a float32 `x` on a CPU."""
        inputs = (x, self.input_weight, self.hidden_weight, self.bias, *state)
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        out, h, c, g, steps_since_firing = _KernelRecurrence.apply(
            self, lengths, needs_grad, *inputs
        )
        unit_count = self.hidden_weight.shape[1]
        if unit_count % LANES:
            out = out[..., :unit_count]
        return out, (h, c, g, steps_since_firing)


class _KernelRecurrence(torch.autograd.Function):
    """A `Recurrence` on the CPU kernel, with the units zero-padded to a multiple of `LANES`.

    NumPy arranges the kernel's arguments, since torch's operations and their gradients would take
    longer than a small layer's kernel.
    """

    @staticmethod
    def forward(
        ctx: Any, recurrence: Recurrence, lengths: Tensor, needs_grad: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Run all time steps on `inputs`: sequences, two weight matrices, bias and state."""
        x, input_weight, hidden_weight, bias, *state = inputs
        x = x.contiguous()
        step_count, batch_size, _ = x.shape
        unit_count = hidden_weight.shape[1]
        weights = _concatenate_weights(input_weight, hidden_weight, bias)
        glia_settings = [recurrence.strength, recurrence.gamma, recurrence.theta]
        initial_state = _stack_and_pad(state, (batch_size, unit_count))
        final_state = initial_state.copy()
        padded_count = initial_state.shape[2]
        out = x.new_empty(step_count, batch_size, padded_count)
        # An LSTM's backward pass needs the four gates and c of every step.
        saved_step_count = step_count if needs_grad and recurrence.cell_kind == "lstm" else 1
        gates = x.new_empty(saved_step_count, batch_size, 5, padded_count)
        kernels.forward(
            _KERNEL_CELL_KINDS[recurrence.cell_kind],
            _count_tasks(batch_size),
            x,
            lengths,
            _split_into_panels(weights.T),
            _stack_and_pad(glia_settings, (unit_count,)),
            float(recurrence.tau),
            final_state,
            out,
            gates,
        )
        ctx.save_for_backward(x, lengths, out, gates, *(inputs if needs_grad else ()))
        ctx.recurrence = recurrence
        ctx.unit_count = unit_count
        ctx.weights = weights
        ctx.initial_state = initial_state
        h, c, g, steps_since_firing = (
            torch.from_numpy(array[:, :unit_count].copy()) for array in final_state
        )
        ctx.mark_non_differentiable(g, steps_since_firing)
        return out, h, c, g, steps_since_firing

    @staticmethod
    def backward(
        ctx: Any, grad_out: Tensor, grad_h: Tensor, grad_c: Tensor, *_: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Backpropagate through time to the input, the weights, the bias and the initial state."""
        x, lengths, out, gates, *inputs = ctx.saved_tensors
        unit_count = ctx.unit_count
        if dispatch.is_creating_graph():
            output_grads = [grad_out[..., :unit_count], grad_h, grad_c]
            grads = _differentiate_in_torch(ctx.recurrence, lengths, inputs, output_grads)
            return None, None, None, *grads
        step_count, batch_size, input_count = x.shape
        padded_count = out.shape[2]
        row_count, column_count = ctx.weights.shape
        needs_grad_x = ctx.needs_input_grad[3]
        grad_x_width = input_count if needs_grad_x else 0
        grad_x = x.new_zeros(step_count, batch_size, grad_x_width + -grad_x_width % LANES)
        grad_state = _stack_and_pad([grad_h, grad_c], (batch_size, unit_count))
        task_count = _count_tasks(batch_size)
        partial_grads = _allocate_zeros(task_count, row_count // LANES, column_count, LANES)
        kernels.backward(
            _KERNEL_CELL_KINDS[ctx.recurrence.cell_kind],
            x,
            lengths,
            _split_into_panels(ctx.weights[:, : padded_count + grad_x_width]),
            ctx.initial_state,
            out,
            gates,
            grad_out.contiguous(),
            grad_state,
            grad_x,
            partial_grads,
        )
        # Undo the panels, the padding and the concatenation of the weights.
        padded_grad = (
            partial_grads.sum(0).transpose(0, 2, 1).reshape(-1, padded_count, column_count)
        )
        grad_weights = padded_grad[:, :unit_count].reshape(-1, column_count)
        bias_column = padded_count + input_count
        arrays = [
            grad_weights[:, padded_count:bias_column],
            grad_weights[:, :unit_count],
            grad_weights[:, bias_column],
            *grad_state[..., :unit_count],
        ]
        grads = [grad_x[..., :input_count] if needs_grad_x else None]
        grads += [torch.from_numpy(array.copy()) for array in arrays]
        return None, None, None, *grads, None, None


def _differentiate_in_torch(
    recurrence: Recurrence, lengths: Tensor, inputs: Sequence[Tensor], output_grads: list[Tensor]
) -> list[Tensor | None]:
    """Return differentiable gradients of the `inputs` of `_KernelRecurrence`.

    `output_grads` are the gradients of the outputs, of h and of c.
    """
    inputs = dispatch.create_aliases(*inputs)
    x, input_weight, hidden_weight, bias, h, c, g, steps_since_firing = inputs
    recurrence = replace(
        recurrence, input_weight=input_weight, hidden_weight=hidden_weight, bias=bias
    )
    out, final_state = recurrence.run_in_torch(x, lengths, (h, c, g, steps_since_firing))
    return dispatch.compute_differentiable_gradients([out, *final_state[:2]], output_grads, inputs)


def _count_tasks(batch_size: int) -> int:
    """Return the number of parallel tasks for `batch_size`.

    It is independent of the number of cores, so that the order of sums and the results are too.
    """
    return 1 if batch_size < 8 else min(2 * max(batch_size // 64, 1), 16)


def _concatenate_weights(input_weight: Tensor, hidden_weight: Tensor, bias: Tensor) -> FloatArray:
    """Return [`hidden_weight`, `input_weight`, `bias`] as one padded matrix.

    It multiplies the concatenation of the hidden state, the input and a constant 1.
    """
    unit_count = hidden_weight.shape[1]
    input_count = input_weight.shape[1]
    padded_count = unit_count + -unit_count % LANES
    gate_count = len(bias) // unit_count
    bias_column = padded_count + input_count
    matrix = _allocate_zeros(gate_count, padded_count, bias_column + 1 + -(input_count + 1) % 4)
    for column, tensor in (0, hidden_weight), (padded_count, input_weight), (bias_column, bias):
        values = tensor.detach().numpy().reshape(gate_count, unit_count, -1)
        matrix[:, :unit_count, column : column + values.shape[2]] = values
    return matrix.reshape(gate_count * padded_count, -1)


def _split_into_panels(matrix: FloatArray) -> FloatArray:
    """Return `matrix` (rows, columns) as zero-padded panels (columns / LANES, rows, LANES)."""
    full_count, remainder = divmod(matrix.shape[1], LANES)
    panels = _allocate_zeros(math.ceil(matrix.shape[1] / LANES), len(matrix), LANES)
    split_column = full_count * LANES
    panels[:full_count] = matrix[:, :split_column].reshape(-1, full_count, LANES).transpose(1, 0, 2)
    panels[full_count:, :, :remainder] = matrix[:, split_column:]
    return panels


def _stack_and_pad(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> FloatArray:
    """Stack `tensors` of `shape`, and pad the last axis with zeros to a multiple of `LANES`."""
    stacked = _allocate_zeros(len(tensors), *shape[:-1], shape[-1] + -shape[-1] % LANES)
    for destination, tensor in zip(stacked, tensors, strict=True):
        destination[..., : shape[-1]] = tensor.detach().numpy()
    return stacked


def _allocate_zeros(*shape: int) -> FloatArray:
    # Unlike NumPy, torch aligns its allocations to a cache line.
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


class GliaRecurrent(nn.Module):
    """Takes the arguments of `nn.RNN` or `nn.LSTM`, and has the same parameters in the same order.

    Args:
        alpha: The strength of one glial cell, in [0, 1].
        gamma: The decay factor: the fraction of its activity that a cell keeps at each step in
            which it does not fire, in [0, 1].
        theta: The h above which a neuron makes its cells fire at the next step, in [0, 1].
        tau: The refractory period: the steps after firing in which a cell cannot fire again.
        count: Glia per neuron: one number for all, or `hidden_size` numbers.
    """

    strength: Tensor
    gamma: Tensor
    theta: Tensor
    recording_hook: Callable[[str, Recurrence, Tensor, Tensor, RecurrentState], None] | None = None
    """Receives each layer's and direction's name, recurrence, outputs, lengths and first state."""

    def __init__(
        self,
        cell: CellKind,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        tau: int = TAU,
        count: int | Sequence[int] | Tensor = 1,
    ) -> None:
        super().__init__()
        check_range("input_size", input_size, 1)
        check_range("hidden_size", hidden_size, 1)
        check_range("num_layers", num_layers, 1)
        check_range("dropout", dropout, 0, 1)
        check_range("proj_size", proj_size, 0, hidden_size - 1 if cell == "lstm" else 0)
        check_range("tau", tau, 0)
        self.cell = cell
        self.tau = tau
        self.batch_first = batch_first
        self.bias = bias
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.proj_size = proj_size
        self.num_layers = num_layers
        self.dropout = dropout
        self.bidirectional = bidirectional
        for layer_index, suffix in product(range(num_layers), self._direction_suffixes):
            for name, shape in self._compute_parameter_shapes(layer_index).items():
                parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
                self.register_parameter(f"{name}_l{layer_index}{suffix}", parameter)
        self.reset_parameters()
        for name, values in create_glia_buffers(hidden_size, alpha, gamma, theta, count).items():
            self.register_buffer(name, values.to(device, dtype), persistent=False)

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction, as in `nn.RNN`."""
        groups: list[list[Tensor]] = []
        for layer_index, suffix in product(range(self.num_layers), self._direction_suffixes):
            ending = f"_l{layer_index}{suffix}"
            groups.append([value for key, value in self.named_parameters() if key.endswith(ending)])
        return groups

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Do nothing. torch's layers have this method for cuDNN, which cannot run glia."""

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}, tau={self.tau}"
        )

    @property
    def _direction_suffixes(self) -> tuple[str, ...]:
        return ("", _REVERSE_SUFFIX) if self.bidirectional else ("",)

    def _compute_parameter_shapes(self, layer_index: int) -> dict[str, list[int]]:
        gate_size = 4 * self.hidden_size if self.cell == "lstm" else self.hidden_size
        output_size = self.proj_size or self.hidden_size
        input_size = output_size * len(self._direction_suffixes) if layer_index else self.input_size
        shapes = {"weight_ih": [gate_size, input_size], "weight_hh": [gate_size, output_size]}
        if self.bias:
            shapes |= {"bias_ih": [gate_size], "bias_hh": [gate_size]}
        if self.proj_size:
            shapes["weight_hr"] = [self.proj_size, self.hidden_size]
        return shapes

    def _run_sequences(
        self,
        sequences: Tensor | PackedSequence,
        h: Tensor | None,
        c: Tensor | None,
        lengths: Lengths,
    ) -> tuple[Tensor | PackedSequence, Tensor, Tensor]:
        """Return the outputs, hidden state and cell state for `sequences`, even if packed.

        `sequences` may also be unbatched.
        """
        state = [h, c, *getattr(h, "carried", ())]
        state += [None] * (5 - len(state))
        outputs: Tensor | PackedSequence
        if isinstance(sequences, PackedSequence):
            x, lengths = pad_packed_sequence(sequences)
            out, final_state = self._run_padded(x, state, lengths, x.shape[1:2])
            order = sequences.sorted_indices
            if order is not None:
                out = out[:, order]
                lengths = lengths[order.cpu()]
            outputs = PackedSequence(pack_padded_sequence(out, lengths).data, *sequences[1:])
        elif sequences.ndim == 2:
            out, final_state = self._run_padded(sequences.unsqueeze(1), state, lengths, ())
            outputs = out.squeeze(1).contiguous()
        else:
            x = sequences.transpose(0, 1) if self.batch_first else sequences
            out, final_state = self._run_padded(x, state, lengths, x.shape[1:2])
            outputs = out.transpose(0, 1) if self.batch_first else out.contiguous()
        final_h, final_c, *carried = final_state
        return outputs, _attach_glia_state(final_h, carried), final_c

    def _run_padded(
        self,
        x: Tensor,
        state: Sequence[Tensor | None],
        lengths: Lengths,
        batch_shape: Sequence[int],
    ) -> tuple[Tensor, list[Tensor]]:
        """Run all layers on `x` (steps, batch, inputs), and return the outputs and final state.

        Args:
            state: h, c, g, the steps since firing, and the unprojected h. Each is None, or shaped
                (layers × directions, *batch_shape, units).
            batch_shape: Empty if the caller's input was unbatched.
        """
        if x.ndim != 3 or x.shape[2] != self.input_size or not x.shape[0]:
            raise RuntimeError(
                f"expected at least one step of {self.input_size} inputs, got the shape"
                f" {tuple(x.shape)}"
            )
        lengths = _normalize_lengths(lengths, x)
        recurrence_count = self.num_layers * len(self._direction_suffixes)
        self._check_state_shapes(state, (recurrence_count, *batch_shape))
        final_states: list[list[Tensor]] = []
        for layer_index in range(self.num_layers):
            if layer_index:
                x = nn.functional.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._direction_suffixes:
                index = len(final_states)
                initial_state = [
                    None if t is None else t.reshape(recurrence_count, x.shape[1], -1)[index]
                    for t in state
                ]
                is_reverse = suffix == _REVERSE_SUFFIX
                inputs = _reverse_sequences(x, lengths) if is_reverse else x
                out, final_state = self._run_recurrence(
                    f"l{layer_index}{suffix}", inputs, lengths, initial_state
                )
                outputs.append(_reverse_sequences(out, lengths) if is_reverse else out)
                final_states.append(final_state)
            x = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        combine = torch.stack if batch_shape else torch.cat
        return x, [combine(tensors) for tensors in zip(*final_states, strict=True)]

    def _check_state_shapes(
        self, state: Sequence[Tensor | None], leading_shape: tuple[int, ...]
    ) -> None:
        sizes = [self.proj_size or self.hidden_size] + [self.hidden_size] * 4
        for tensor, size in zip(state, sizes, strict=True):
            shape = (*leading_shape, size)
            if tensor is not None and tensor.shape != shape:
                raise RuntimeError(f"expected a state of shape {shape}, got {tuple(tensor.shape)}")

    def _run_recurrence(
        self, name: str, x: Tensor, lengths: Tensor, initial_state: Sequence[Tensor | None]
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the layer and direction `name`, such as "l0_reverse", on padded sequences `x`."""
        input_weight = getattr(self, f"weight_ih_{name}")
        hidden_weight = getattr(self, f"weight_hh_{name}")
        if self.bias:
            bias = getattr(self, f"bias_ih_{name}") + getattr(self, f"bias_hh_{name}")
        else:
            bias = input_weight.new_zeros(len(input_weight))
        h, c, g, steps_since_firing, unprojected_h = initial_state
        projection = getattr(self, f"weight_hr_{name}", None)
        if projection is not None:
            # Glia belong to neurons, so the recurrence runs on the unprojected h, and the
            # projection becomes part of the recurrent weights.
            hidden_weight = hidden_weight @ projection
            if unprojected_h is None and h is not None:
                unprojected_h = h @ torch.linalg.pinv(projection).t()
            h = unprojected_h
        shape = (x.shape[1], self.hidden_size)
        state = (
            self.gamma.new_full(shape, 0) if h is None else h,
            self.gamma.new_full(shape, 0) if c is None else c,
            self.gamma.new_full(shape, 0) if g is None else g.detach(),
            self.gamma.new_full(shape, math.inf)
            if steps_since_firing is None
            else steps_since_firing,
        )
        glia_settings = (self.strength, self.gamma, self.theta, self.tau)
        recurrence = Recurrence(self.cell, input_weight, hidden_weight, bias, *glia_settings)
        if can_use_kernels(x, bias, hidden_weight, *state) and x.shape[1] > 0:
            out, final_state = recurrence.run_kernel(x, lengths, state)
        else:
            out, final_state = recurrence.run_in_torch(x, lengths, state)
        if self.recording_hook:
            self.recording_hook(name, recurrence, out, lengths, state)
        if projection is None:
            return out, list(final_state)
        final_h = final_state[0]
        return out @ projection.t(), [final_h @ projection.t(), *final_state[1:], final_h]


def _normalize_lengths(lengths: Lengths, x: Tensor) -> Tensor:
    """Return `lengths` as integers on the device of `x`, limited to its number of steps."""
    step_count = x.shape[0]
    batch_size = x.shape[1]
    if lengths is None:  # without a dtype, older ONNX exporters would make these floats
        lengths = torch.full((batch_size,), step_count, dtype=torch.long, device=x.device)
    lengths = torch.as_tensor(lengths).long()
    if lengths.ndim != 1 or lengths.shape[0] != batch_size:
        raise RuntimeError(f"expected {batch_size} lengths, got the shape {tuple(lengths.shape)}")
    return lengths.to(x.device).clamp(0, step_count)


def _reverse_sequences(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverse each sequence in `x` (steps, batch, features) within its entry of `lengths`."""
    steps = torch.arange(x.shape[0], device=x.device)[:, None]
    indices = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(0, indices[..., None].expand_as(x))


class GliaRNNLayer(GliaRecurrent):
    """`nn.RNN` with glia.

    g(t) = 1 if h(t-1) > theta and t - last > tau else gamma * g(t-1)
    h(t) = f(U x(t) + W h(t-1) + b + alpha * count * g(t))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise InputError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(nonlinearity, input_size, hidden_size, num_layers, *args, **options)
        self.nonlinearity = nonlinearity

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None, lengths: Lengths = None
    ) -> tuple[Any, Tensor]:
        """Return the outputs and the hidden state, which also carries the state of the glia.

        If `input` is padded, `lengths` has each sequence's number of steps.
        """
        out, h, _ = self._run_sequences(input, hx, None, lengths)
        return out, h


class GliaLSTMLayer(GliaRecurrent):
    """`nn.LSTM` with glia. The hidden state drives them, and they add to the candidate's input."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("lstm", input_size, hidden_size, *args, **options)

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Sequence[Tensor] | None = None,
        lengths: Lengths = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Return the outputs and (hidden state, cell state); the former carries the glia's state.

        If `input` is padded, `lengths` has each sequence's number of steps.
        """
        h, c = (None, None) if hx is None else hx
        out, h, c = self._run_sequences(input, h, c, lengths)
        return out, (h, c)
