"""A simulated non-CPU device in pure Python. Importing this registers it for the whole process.

Its tensors are plain `Tensor`s, since both torch and this package treat subclasses differently.
They use host memory, and each operation makes CUDA's device checks and then runs the CPU kernel.
"""

from functools import partial

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from torch import Tensor
from torch.utils import backend_registration

aten = torch.ops.aten
_CPU_DISPATCH_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_INDEXING_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# CUDA accepts a CPU scalar in these and in arithmetic, but not in `cat`, `gather` or `index_select`.
_FILL_OPERATIONS = {aten.fill_, aten.masked_fill_, aten.index_fill_, aten._index_put_impl_}


class _BackendModule(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    # The device uses the CPU's generator, so that dropout results can be compared.
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("second", _BackendModule())
DEVICE = torch.device("second", 0)


class SimulatedAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def _wrap_host_storage(host_storage):
    """Return a device storage that aliases `host_storage`, and keeps it alive."""
    address = host_storage.data_ptr()
    storage = torch._C._construct_storage_from_data_pointer(address, DEVICE, host_storage.nbytes())
    storage.host = host_storage
    return storage


def _create_device_view(host_tensor, out=None):
    """Return a device tensor that aliases `host_tensor`, reusing `out` if that is given."""
    if out is None:
        out = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype)
    layout = host_tensor.storage_offset(), host_tensor.shape, host_tensor.stride()
    storage = _wrap_host_storage(host_tensor.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_DISPATCH_KEYS, out, storage, *layout)
    return out


def _create_host_view(tensor):
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def _run_on_host(operation, *args, **kwargs):
    """Run `operation` on host views of its tensors, and raise if CUDA would reject their devices."""
    packet = operation.overloadpacket
    device_tensors = {}  # by the id of their host views
    mutated_tensor = kwargs.get("out", args[0]) if operation._schema.is_mutable else None
    accepts_cpu_scalars = torch.Tag.pointwise in operation.tags or packet in _FILL_OPERATIONS

    def convert_to_host(value, may_be_on_cpu=False):
        if isinstance(value, list | tuple):
            return [convert_to_host(item, may_be_on_cpu) for item in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu:
            host_view = _create_host_view(value)
            device_tensors[id(host_view)] = value
            return host_view
        is_scalar_input = value.ndim == 0 and value is not mutated_tensor
        if may_be_on_cpu or (accepts_cpu_scalars and is_scalar_input):
            return value
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")

    def convert_to_device(value):
        if isinstance(value, list | tuple):
            return type(value)(map(convert_to_device, value))
        if not isinstance(value, Tensor):
            return value
        argument = device_tensors.get(id(value))
        if argument is None:
            return value if packet is aten.copy_ else _create_device_view(value)
        if argument.shape != value.shape:  # the operation resized it
            return _create_device_view(value, argument)
        return argument

    host_args = []
    for position, value in enumerate(args):
        is_index = packet in _INDEXING_OPERATIONS and position == 1
        host_args.append(convert_to_host(value, may_be_on_cpu=is_index or packet is aten.copy_))
    host_kwargs = {name: convert_to_host(value) for name, value in kwargs.items()}
    # torch has already unwrapped the scalar in `x % 2`, which only another overload accepts.
    function = packet if packet is aten.remainder else operation
    return convert_to_device(function(*host_args, **host_kwargs))


def _register_operations(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    # These have no CPU kernel in the dispatcher, and branch on the device themselves.
    self_dispatching_names = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::"):
            continue
        if name not in self_dispatching_names and not has_kernel(name, "CPU"):
            continue
        packet_name, _, overload = name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(aten, packet_name), overload or "default")
        if operation.is_view or packet_name == "set_":  # these read no memory
            redispatch = partial(operation.redispatch, _CPU_DISPATCH_KEYS)
            library.impl(operation, redispatch, "PrivateUse1")
        elif not has_kernel(name, "CompositeImplicitAutograd"):
            library.impl(operation, partial(_run_on_host, operation), "PrivateUse1")


def _clone_storage(storage):
    """Return a copy of `storage`.

    This replaces `UntypedStorage.clone`, which needs an allocator that Python cannot register.
    """
    if storage.device == DEVICE:
        return _wrap_host_storage(_original_clone(storage.host))
    return _original_clone(storage)


_library = torch.library.Library("aten", "IMPL")
_register_operations(_library)
_original_clone = torch.UntypedStorage.clone
torch.UntypedStorage.clone = _clone_storage  # for `deepcopy`
torch.autograd.set_multithreading_enabled(False)
