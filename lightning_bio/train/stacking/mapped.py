"""The stacked form of an arbitrary module, which runs for all members under `torch.func.vmap`."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from lightning_bio.internals import call_with_vmap, mark_as_parameter
from lightning_bio.train.stacking.layer import Layer, RandomStream, call_with_streams
from lightning_bio.train.stacking.stacked import Templated, collect_member_tensors
from lightning_bio.train.stacking.vmap_rules import VmapInfo, patch_vmap_rules


class Mapped(Templated):
    """Calls the module's `forward` once per step, with a leading member axis on its tensors."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__(layers)
        self._probe = layers[0].probe
        self._streams = [layer.stream for layer in layers]
        self._canonical_paths: dict[str, str] = {}
        """For each tensor's path, the first of the paths that are tied to the same tensor."""
        members = range(len(layers))
        paths_by_tensor: dict[int, str] = {}
        for path, tensors in collect_member_tensors(layers).items():
            canonical_path = paths_by_tensor.setdefault(id(tensors[0]), path)
            self._canonical_paths[path] = canonical_path
            if canonical_path == path:
                stacked_tensor = torch.stack(tensors)
            else:
                stacked_tensor = self.member_slices[0][canonical_path].stacked_tensor
            self.register_stacked_tensor(self.wide, path, stacked_tensor, tensors[0], members)
        for path, values in self.varying_floats.items():
            self._canonical_paths[path] = path
            self.register_stacked_tensor(self.wide, path, torch.tensor(values), None, members)
        self._mapped_paths = list(dict.fromkeys(self._canonical_paths.values()))
        self._parameter_paths = [
            path for path, _ in self.wide.named_parameters() if path in self._mapped_paths
        ]

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.view(len(self.member_slices), -1, x.shape[1]).mT  # (members, batch, units)
        if not self._probe.accepts_column_major:
            inputs = inputs.contiguous()
        return self._map_members(inputs, member_axis=0)

    def forward_first(self, x: Tensor) -> Tensor:
        # The input is cloned, since the module may modify it in place.
        if len(x) == 1:
            return self._map_members(x[0].clone(), member_axis=None)
        return self._map_members(x.clone(), member_axis=0)

    def _map_members(self, x: Tensor, member_axis: int | None) -> Tensor:
        """Return the (all members' units, batch) outputs. Without `member_axis`, `x` is shared."""
        slices = [self.member_slices[0][path] for path in self._mapped_paths]
        member_count = len(self.member_slices)
        stacked_tensors = [tensor_slice.stacked_tensor for tensor_slice in slices]
        args = (x, x.new_empty(member_count), *stacked_tensors)
        axes = [member_axis] + [0] * (len(args) - 1)
        functions = self._probe.autograd_functions
        with patch_vmap_rules(functions) if functions else nullcontext():
            output, *replacements = call_with_vmap(self._call_template, member_count, args, axes)
        for tensor_slice, replacement in zip(slices, replacements, strict=True):
            if replacement is not None:
                setattr(tensor_slice.owner, tensor_slice.name, replacement.detach().clone())
        return output.mT.flatten(0, 1)

    def _call_template(
        self, x: Tensor, batched_dummy: Tensor, *tensors: Tensor
    ) -> list[Tensor | None]:
        """Return one member's output for `x`, then each tensor's replacement or None.

        Args:
            batched_dummy: See `_MemberStreamMode`.
            tensors: The member's tensors at `_mapped_paths`, which the module may reassign.
        """
        originals = dict(zip(self._mapped_paths, tensors, strict=True))
        for path in self._parameter_paths:
            mark_as_parameter(originals[path])
        state = {path: originals[canonical] for path, canonical in self._canonical_paths.items()}
        functions = self._probe.random_functions
        with (
            _MemberStreamMode(functions, self._streams, batched_dummy)
            if functions
            else nullcontext()
        ):
            output = functional_call(self.wide, state, (x,), tie_weights=False)
        replacements = [
            None if state[path] is original else state[path] for path, original in originals.items()
        ]
        return [output, *replacements]


class _MemberStreamMode(TorchFunctionMode):
    """Under `vmap`, calls the random `functions` once per member, on that member's stream.

    Args:
        batched_dummy: Any tensor with a member axis. It makes `vmap` apply the rule of
            `_PerMemberCall` even to a function with no batched argument, such as `torch.rand`.
    """

    def __init__(
        self, functions: Collection[object], streams: Sequence[RandomStream], batched_dummy: Tensor
    ) -> None:
        super().__init__()
        self._functions = functions
        self._streams = streams
        self._batched_dummy = batched_dummy

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func not in self._functions:
            return func(*args, **kwargs)
        arguments: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
        tensors = {key: value for key, value in arguments if isinstance(value, Tensor)}
        is_in_place = func.__name__.endswith("_") or kwargs.get("inplace")

        def draw_for_members(*tensors_by_member: Sequence[Tensor]) -> list[Tensor]:
            """Call `func` once per member, on its `tensors_by_member` and its own RNG stream."""

            def draw_for_member(member: int) -> Tensor:
                member_args = list(args)
                member_kwargs = dict(kwargs)
                for key, member_tensors in zip(tensors, tensors_by_member, strict=True):
                    if isinstance(key, str):
                        member_kwargs[key] = member_tensors[member]
                    else:
                        member_args[key] = member_tensors[member]
                if is_in_place:
                    member_args[0] = member_args[0].clone()
                return func(*member_args, **member_kwargs)

            return call_with_streams(self._streams, self._batched_dummy.device, draw_for_member)

        output = _PerMemberCall.apply(draw_for_members, self._batched_dummy, *tensors.values())
        return args[0].copy_(output) if is_in_place else output


class _PerMemberCall(torch.autograd.Function):
    """Passes each member's slice of batched tensors to a function, and stacks the results.

    A `vmap` rule is the only public way to reach those slices.
    """

    @staticmethod
    def setup_context(*_: object) -> None: ...

    @staticmethod
    def forward(*_: object) -> NoReturn:
        raise NotImplementedError("_PerMemberCall can be applied only under vmap")

    @staticmethod
    def vmap(
        info: VmapInfo,
        axes: Sequence[int | None],
        function: Callable[..., list[Tensor]],
        batched_dummy: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, int]:
        """Call `function` on `tensors` unbound by member along `axes`, and stack its results."""
        tensors_by_member = [
            [tensor] * info.batch_size if axis is None else tensor.unbind(axis)
            for tensor, axis in zip(tensors, axes[2:], strict=True)
        ]
        return torch.stack(function(*tensors_by_member)), 0
