"""Verifying that the stacked form of a user's layer computes what that layer computes alone."""

import copy
import inspect
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.testing import assert_close

from lightning_bio.errors import summarize_error
from lightning_bio.train.stacking.chain import Chain
from lightning_bio.train.stacking.layer import (
    PROBE_BATCH_SIZE,
    Layer,
    RandomStream,
    UnstackableError,
    call_with_streams,
    collect_floats,
    collect_tensors,
    compute_structure_key,
)
from lightning_bio.train.stacking.stack import build_stacked_layer, list_layers_at_depth
from lightning_bio.train.stacking.stacked import Stacked

# Under `vmap`, these attributes of a tensor do not describe the member's own tensor.
_AUTOGRAD_ATTRIBUTES = frozenset({"grad", "grad_fn", "requires_grad"})
_LIBRARY_PREFIXES = ("torch.", "lightning_bio.", "builtins")


def collect_user_floats(chain: Chain) -> dict[str, float]:
    """Return the float attributes of the undeclared layers of `chain`, by path in the network."""
    floats = {}
    for layer in chain.layers:
        if not layer.is_declared:
            for path, value in collect_floats(layer.module).items():
                floats[layer.prefix + path] = value
    return floats


def select_representative_members(chains: Sequence[Chain]) -> list[int]:
    """Return the indices of the few `chains` that suffice for `check_stacking`.

    These are the first two, the last, and for each float attribute one that differs from the first
    chain, which must be the deepest. There are none if all layers are declared.
    """
    if all(layer.is_declared for layer in chains[0].layers):
        return []
    members = {0, min(1, len(chains) - 1), len(chains) - 1}
    member_floats = [collect_user_floats(chain) for chain in chains]
    for path, first_value in member_floats[0].items():
        for member, floats in enumerate(member_floats):
            if floats.get(path, first_value) != first_value:
                members.add(member)
                break
    return sorted(members)


def check_stacking(chains: Sequence[Chain]) -> None:
    """Raise `UnstackableError` if stacking changes the results of an undeclared layer of `chains`.

    The first chain must be the deepest. Only copies of the layers are run.
    """
    if not chains:
        return
    for depth, layer in enumerate(chains[0].layers):
        if layer.is_declared:
            continue
        if name := next(_iterate_autograd_attribute_uses(layer.module), None):
            raise UnstackableError(f"{layer} uses `{name}`, which means another thing in a stack")
        sample_shape = chains[0].shape if depth == 0 else None
        try:
            with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
                torch.default_generator.manual_seed(0)
                _compare_with_stacked(list_layers_at_depth(chains, depth), sample_shape)
        except AssertionError:
            raise UnstackableError(f"{layer} gives other results when it is stacked") from None
        except UnstackableError as error:
            raise UnstackableError(f"{layer} {error}") from None
        except Exception as error:
            cause = summarize_error(error)
            raise UnstackableError(f"{layer} cannot be stacked ({cause})") from None


def _iterate_autograd_attribute_uses(module: nn.Module) -> Iterator[str]:
    """Yield each of `_AUTOGRAD_ATTRIBUTES` that the bytecode of the user's code in `module` names.

    That code is every method but `__init__`, and the functions of the same file that they name. A
    test run would miss a use that occurs late in training, and `vmap` raises no error for one.
    """
    classes = {cls for submodule in module.modules() for cls in type(submodule).__mro__}
    pending = []
    for cls in classes:
        if not cls.__module__.startswith(_LIBRARY_PREFIXES):
            pending += [value for name, value in vars(cls).items() if name != "__init__"]
    visited = set()
    while pending:
        value = pending.pop()
        # A property, a static method, a class method or a decorator wraps its function.
        value = getattr(value, "fget", None) or getattr(value, "__func__", value)
        function = inspect.unwrap(value)
        if not inspect.isfunction(function) or function in visited:
            continue
        visited.add(function)
        names = function.__code__.co_names
        yield from sorted(_AUTOGRAD_ATTRIBUTES.intersection(names))
        for name in names:
            global_value = function.__globals__.get(name)
            if getattr(global_value, "__module__", "") == function.__module__:
                pending.append(global_value)


def _compare_with_stacked(layers: Sequence[Layer], sample_shape: tuple[int, ...] | None) -> None:
    """Run two training passes and an evaluation on copies of `layers`, separately and stacked.

    Args:
        sample_shape: The shape of a sample if these are first layers, or else None.

    Raises:
        AssertionError: If any output, gradient, tensor or float differs.
    """
    references = [_copy_with_noise(layer, seed) for seed, layer in enumerate(layers)]
    copies = copy.deepcopy([(layer.module, layer.stream) for layer in references])
    candidates = [
        replace(layer, module=module, stream=stream)
        for layer, (module, stream) in zip(references, copies, strict=True)
    ]
    stacked_layer = build_stacked_layer(candidates, is_first=sample_shape is not None)
    tensors = collect_tensors(references[0].module).values()
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
    for _ in range(2):
        _compare_pass(references, stacked_layer, sample_shape, dtype, is_training=True)
    stacked_layer.eval()
    for reference in references:
        reference.module.eval()
    _compare_pass(references, stacked_layer, sample_shape, dtype, is_training=False)

    for member, (reference, candidate) in enumerate(zip(references, candidates, strict=True)):
        stacked_layer.write_back(member, candidate.module)
        compute_structure_key(reference.module)  # raises if it has gained an unsupported attribute
        expected_tensors = collect_tensors(reference.module)
        actual_tensors = collect_tensors(candidate.module)
        if actual_tensors.keys() != expected_tensors.keys():
            raise UnstackableError("keeps a tensor that it did not have at first")
        _assert_similar(actual_tensors, expected_tensors)
        _assert_similar(collect_floats(candidate.module), collect_floats(reference.module))
        for path, parameter in reference.module.named_parameters():
            tensor_slice = stacked_layer.member_slices[member][path]
            grad = tensor_slice.stacked_tensor.grad
            _assert_similar(None if grad is None else grad[tensor_slice.index], parameter.grad)


def _compare_pass(
    references: Sequence[Layer],
    stacked_layer: Stacked,
    sample_shape: tuple[int, ...] | None,
    dtype: torch.dtype | None,
    is_training: bool,
) -> None:
    """Compare the outputs and input gradients of `references` and `stacked_layer` on one batch."""
    needs_input_grad = not sample_shape
    reference_inputs = []
    stacked_inputs = []
    for layer in references:
        x = torch.randn((PROBE_BATCH_SIZE, *(sample_shape or [layer.inputs])), dtype=dtype) * 2
        reference_inputs.append(x.requires_grad_(needs_input_grad))
        stacked_inputs.append(x.detach().requires_grad_(needs_input_grad))

    def run_reference(member: int) -> Tensor:
        return references[member].module(reference_inputs[member].clone()).t()

    streams = [layer.stream for layer in references]
    member_outputs = call_with_streams(streams, torch.device("cpu"), run_reference)
    if sample_shape:
        actual = stacked_layer.forward_first(torch.stack(stacked_inputs))
    else:
        actual = stacked_layer(torch.cat([x.t() for x in stacked_inputs]))
    expected = torch.cat(member_outputs)
    _assert_similar(actual, expected)
    output_grad = torch.randn_like(actual)
    for output in (actual, expected):
        if is_training and output.requires_grad:
            output.backward(output_grad)
    _assert_similar([x.grad for x in stacked_inputs], [x.grad for x in reference_inputs])


def _copy_with_noise(layer: Layer, seed: int) -> Layer:
    """Return a CPU copy of `layer` with perturbed parameters, and a new stream from `seed`.

    A parameter that is initialised to 0 would hide any error in the values that it multiplies.
    """
    module = copy.deepcopy(layer.module).cpu()
    module.zero_grad()
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.rand_like(parameter)
    return replace(layer, module=module, stream=RandomStream(seed))


def _assert_similar(actual: object, expected: object) -> None:
    """Assert closeness, with an absolute tolerance that scales with a tensor `expected`."""
    scale = 1.0
    if isinstance(expected, Tensor) and expected.numel():
        scale = float(expected.detach().nan_to_num(0, 0, 0).abs().max())
    assert_close(actual, expected, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
