"""Adding glia or dendrites to an existing model.

Both trace the model, and then replace its calls of activations by modules, one for each *site*: a
set of neurons to which an activation is applied. `scopes` routes each call to its site at run time.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor, nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.nn import scopes
from lightning_bio.nn.dendritic import DendriticLinear
from lightning_bio.nn.dispatch import describe_attached_code
from lightning_bio.nn.glia import Glia
from lightning_bio.nn.scopes import Sites, Turn
from lightning_bio.nn.tracing import ActivationCall, ModelTrace, ModuleMethod, trace_model
from lightning_bio.notices import format_names, print_library_notice

__all__ = ["add_dendrites", "add_glia"]

# The names of the submodules that hold the sites of a module's activation functions.
_GLIA_CONTAINER_NAME = "glia_of_functions"
_DENDRITE_CONTAINER_NAME = "dendrites_of_functions"


def add_glia[Model: nn.Module](
    model: Model,
    sample: Any = None,
    *,
    skip: Collection[str] = (),
    dim: int | None = None,
    **cells: Any,
) -> Model:
    """Add glia to every activation of `model`, in place, and return it.

    A copy of the model is run to find its activations, both modules and functions, and the layer
    that precedes each. Parameters keep their names.

    Args:
        model: Any module.
        sample: An input: a tensor, a tuple of arguments or a dict of keywords. By default one that
            suits the model's first layers.
        skip: Names of submodules to leave unchanged, such as an output's sigmoid or its layer.
        dim: The dimension of the neurons, wherever it cannot be inferred from a layer.
        cells: `alpha`, `gamma`, `theta`, `count` and the other options of `Glia`.
    """
    trace = trace_model(model, sample, skip)
    calls = [call for call in trace.calls if call.origin.layer_path not in skip]
    if not calls:
        raise InputError("the model has no activation that is without glia and not in `skip`")
    glia_by_site: dict[Hashable, Glia] = {}
    names_by_site = {}
    for call in calls:
        site = _get_site(call)
        if site not in glia_by_site:
            glia_by_site[site] = _create_glia(model, call, dim, cells)
        names_by_site[site] = call.origin.layer_path or call.name
    _replace_activations(model, trace, glia_by_site, _set_activation, _GLIA_CONTAINER_NAME)
    neuron_count = sum(len(glia.level) for glia in glia_by_site.values())
    notice = (
        f"add_glia coupled {len(glia_by_site)} activations with {neuron_count:,} neurons:"
        f" {format_names(names_by_site.values())}."
    )
    if trace.uncalled_paths:
        notice += f" Never called, and so unchanged: {format_names(trace.uncalled_paths)}."
    print_library_notice(notice)
    return model


def _create_glia(
    model: nn.Module, call: ActivationCall, dim: int | None, options: Mapping[str, Any]
) -> Glia:
    """Create the glia for the site of `call`, with the device and dtype of its layer."""
    axis = call.origin.axis or dim
    if axis is None or not -len(call.shape) <= axis < len(call.shape):
        raise InputError(
            f"cannot infer which axis of {tuple(call.shape)} holds the neurons of {call.name};"
            " pass `dim`, or name its module in `skip`"
        )
    glia = Glia(call.shape[axis], nn.Identity(), dim=axis, **options)
    reference = next(model.get_submodule(call.origin.layer_path).parameters(), glia.level)
    return glia.to(reference.device, reference.dtype if reference.is_floating_point() else None)


def _set_activation(glia: Glia, activation: nn.Module) -> Glia:
    """Make `glia` a direct replacement for `activation`, and return it."""
    glia.activation = activation
    glia.register_load_state_dict_pre_hook(_rename_stored_level)
    return glia


def _rename_stored_level(
    _: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: object
) -> None:
    """Migrate the `state_dict` of an earlier release, which kept even a single site in a list."""
    for old_key in (f"{prefix}sites.0.level", f"{prefix}{_GLIA_CONTAINER_NAME}.sites.0.level"):
        if old_key in state_dict:
            state_dict[f"{prefix}level"] = state_dict.pop(old_key)


def add_dendrites[Model: nn.Module](
    model: Model, sample: Any = None, *, branches: int = 2, skip: Collection[str] = ()
) -> Model:
    """Replace each hidden `nn.Linear` and its activation by a `DendriticLinear`, in place.

    The new layer shares the old one's parameters, but computes a different function, and so needs
    training. A layer is left unchanged if anything but its activation reads it, or if that
    activation is a gate or an output.

    Args:
        model: Any module.
        sample: An input, as for `add_glia`.
        branches: Branches per neuron.
        skip: Names of submodules to leave unchanged.
    """
    check_range("branches", branches, 2)
    trace = trace_model(model, sample, skip)
    calls_by_layer = _find_hidden_linear_layers(model, trace)
    if not calls_by_layer:
        raise InputError("the model has no hidden nn.Linear with an activation of its own")
    for path in calls_by_layer:
        attached_code = describe_attached_code(model.get_submodule(path))
        if attached_code and "global" not in attached_code:
            raise InputError(f"{path} has {attached_code}, which would be lost; add it afterwards")
    site_modules = {
        _get_site(call): _Skipped() for calls in calls_by_layer.values() for call in calls
    }
    _replace_activations(
        model, trace, site_modules, lambda *_: nn.Identity(), _DENDRITE_CONTAINER_NAME
    )
    replacements = {
        layer: _convert_to_dendritic(layer, branches)
        for layer in map(model.get_submodule, calls_by_layer)
    }
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(path, replacements[module])
    print_library_notice(
        f"add_dendrites replaced {len(calls_by_layer)} layers: {format_names(calls_by_layer)}."
    )
    return model


def _find_hidden_linear_layers(
    model: nn.Module, trace: ModelTrace
) -> dict[str, list[ActivationCall]]:
    """Return the activation calls of each layer of `model` that can get dendrites, by its path."""
    calls_by_layer: dict[str, list[ActivationCall]] = {}
    for call in trace.calls:
        if call.origin.output_usage:
            calls_by_layer.setdefault(call.origin.layer_path, []).append(call)
    opaque_modules = {
        module for path in trace.opaque_paths for module in model.get_submodule(path).modules()
    }
    hidden_layers = {}
    for path, calls in calls_by_layer.items():
        layer = model.get_submodule(path)
        if (
            path
            and type(layer) is nn.Linear
            and layer not in opaque_modules
            and len(calls) == trace.layer_call_counts[path]
            and all(map(_is_hidden_activation, calls))
        ):
            hidden_layers[path] = calls
    return hidden_layers


def _is_hidden_activation(call: ActivationCall) -> bool:
    """Return whether `call` is the only reader of its layer's output, and feeds a later layer."""
    input_usage = call.origin.output_usage
    return input_usage is not None and input_usage.reader_count == 1 and call.usage.feeds_layer


def _convert_to_dendritic(linear: Any, branches: int) -> DendriticLinear:
    """Return a layer with `branches` that shares the parameters of the `nn.Linear` `linear`."""
    layer = DendriticLinear(
        linear.in_features,
        linear.out_features,
        branches,
        bias=linear.bias is not None,
        device=linear.weight.device,
        dtype=linear.weight.dtype,
    )
    layer.weight = linear.weight
    layer.bias = linear.bias
    return layer.train(linear.training)


class Unchanged(nn.Module):
    """The module of a site that keeps its activation."""

    def forward(self, z: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return activation(z)


class _Skipped(nn.Module):
    """The module of a site whose activation is removed."""

    def forward(self, z: Tensor, _: Callable[[Tensor], Tensor]) -> Tensor:
        return z


def _get_site(call: ActivationCall) -> Hashable:
    """Return a key that `call` shares with all calls on the same neurons, as in a loop."""
    return call.module_path, call.location, call.origin.layer_path


def _replace_activations[SiteModule: nn.Module](
    model: nn.Module,
    trace: ModelTrace,
    site_modules: Mapping[Hashable, SiteModule],
    merge_modules: Callable[[SiteModule, nn.Module], nn.Module],
    container_name: str,
) -> None:
    """Route the activation calls of `model` through `site_modules`. On an error, change nothing.

    Args:
        site_modules: For some sites, a module that is called with the input and the activation.
        merge_modules: Returns the replacement for an activation module that has only one site,
            given that site's module and the activation.
        container_name: The name of the submodule that holds the sites of a module's functions.
    """
    # None stands for all activation functions.
    affected_paths = {call.module_path for call in trace.calls if _get_site(call) in site_modules}
    calls = [call for call in trace.calls if call.module_path in affected_paths]
    sites_by_path = {
        path: {_get_site(call): call for call in calls if call.module_path == path}
        for path in affected_paths
        if path
    }
    counted_calls = [
        call
        for call in calls
        if call.module_path is None or len(sites_by_path[call.module_path]) > 1
    ]
    calls_by_method, shared_methods = _assign_calls_to_methods(counted_calls)
    _check_methods_can_be_wrapped(model, calls_by_method)
    turns: dict[Hashable, Turn] = {}

    def add_site(container: Sites, call: ActivationCall) -> None:
        site = _get_site(call)
        if site not in turns:
            turns[site] = Turn(container, len(container.sites), call.module_path is None)
            container.sites.append(site_modules.get(site, Unchanged()).train(container.training))
        if call.must_overwrite:
            container.overwriting.append(turns[site].site_index)

    for path, calls_by_site in sites_by_path.items():
        activation = model.get_submodule(path)
        first_site, *other_sites = calls_by_site
        if other_sites or calls_by_site[first_site].must_overwrite:
            container = Sites(activation).train(activation.training)
            model.set_submodule(path, container)
            for call in calls_by_site.values():
                add_site(container, call)
        else:
            replacement = merge_modules(site_modules[first_site], activation)
            model.set_submodule(path, replacement.train(activation.training))

    unchanged_function = Turn(None, 0, is_function=True)
    for method, method_calls in calls_by_method.items():
        module = model.get_submodule(method.path)
        for call in method_calls:
            if call.module_path is None and _get_site(call) in site_modules:
                if not hasattr(module, container_name):
                    module.add_module(container_name, Sites(None).train(module.training))
                add_site(getattr(module, container_name), call)
        turns_by_mode = [
            [turns.get(site, unchanged_function) for site in sites]
            for sites in _find_site_sequences(method_calls, method) or ()
        ]
        scopes.wrap_method(module, method.name, scopes.counting, module, str(method), turns_by_mode)

    for method in shared_methods:
        module = model.get_submodule(method.path)
        scopes.wrap_method(module, method.name, scopes.within_another, str(method))
    if None in affected_paths:
        _exclude_from_counting(model, trace.opaque_paths)
    _disable_fused_transformers(model)


def _assign_calls_to_methods(
    calls: Sequence[ActivationCall],
) -> tuple[dict[ModuleMethod, list[ActivationCall]], set[ModuleMethod]]:
    """Group `calls` by their innermost calling method that always visits the same sites.

    Returns:
        The calls of each such method, and the methods that were skipped because their sites vary.
    """
    shared_methods: set[ModuleMethod] = set()
    while True:
        calls_by_method: dict[ModuleMethod, list[ActivationCall]] = {}
        for call in calls:
            caller = next(method for method in call.callers if method not in shared_methods)
            calls_by_method.setdefault(caller, []).append(call)
        varying_methods = {
            method
            for method, method_calls in calls_by_method.items()
            if _find_site_sequences(method_calls, method) is None
        }
        if not varying_methods:
            return calls_by_method, shared_methods
        shared_methods |= varying_methods


def _find_site_sequences(
    calls: Sequence[ActivationCall], method: ModuleMethod
) -> list[list[Hashable]] | None:
    """Return the sites that `method` visits in evaluation and in training, or None if they vary.

    A loop counts as one iteration. A mode without `calls` gets the other mode's sequence.
    """
    sequences = []
    for is_training in (False, True):
        mode_calls = [call for call in calls if call.is_training == is_training]
        cycles = [
            _find_shortest_cycle(list(map(_get_site, frame_calls)))
            for _, frame_calls in groupby(mode_calls, lambda call: call.callers[method])
        ]
        if any(cycle != cycles[0] for cycle in cycles):
            return None
        sequences.append(cycles[0] if cycles else [])
    evaluation_sites, training_sites = sequences
    return [evaluation_sites or training_sites, training_sites or evaluation_sites]


def _find_shortest_cycle(sites: list[Hashable]) -> list[Hashable]:
    """Return the shortest prefix of `sites` whose repetition gives all of `sites`."""
    for length in range(1, len(sites)):
        if sites[:length] * (len(sites) // length) == sites:
            return sites[:length]
    return sites


def _check_methods_can_be_wrapped(
    model: nn.Module, calls_by_method: Mapping[ModuleMethod, Sequence[ActivationCall]]
) -> None:
    """Raise InputError if a method is already wrapped, or has a separately checkpointed call."""
    for method, calls in calls_by_method.items():
        if scopes.is_wrapped(model.get_submodule(method.path), method.name):
            raise InputError(f"{method} has glia or dendrites already; name its module in `skip`")
        for call in calls:
            if method in call.callers_outside_checkpoint:
                raise InputError(
                    f"{call.name} is checkpointed separately from {method}; checkpoint a module or"
                    " a method that contains it"
                )


def _exclude_from_counting(model: nn.Module, paths: Sequence[str]) -> None:
    """Keep the functions that the submodules at `paths` call out of their callers' counts."""
    for module in map(model.get_submodule, paths):
        if not (isinstance(module, Sites) or scopes.is_wrapped(module, "forward")):
            for callable_module in _list_callable_modules(module):
                scopes.wrap_method(callable_module, "forward", scopes.unseen)


def _list_callable_modules(module: nn.Module) -> list[nn.Module]:
    """Return `module` or, for a container such as a `ModuleList`, its callable descendants."""
    if type(module).forward is not nn.Module.forward:
        return [module]
    return [item for child in module.children() for item in _list_callable_modules(child)]


def _disable_fused_transformers(model: nn.Module) -> None:
    """Turn off the inference kernel of the encoders in `model`, which would skip their layers."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
