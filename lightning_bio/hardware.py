"""The machine's memory, GPUs and hardware faults, and the ranks of a distributed run."""

import ctypes
import errno
import os
import platform
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from lightning_bio import slurm
from lightning_bio.errors import InputError, StorageError

GPU_ACCELERATOR_VALUES = ("auto", "gpu", "cuda")
"""The values of `trainer.accelerator` that can select a GPU."""
ALL_DEVICES_VALUES = ("auto", "-1", -1)
"""The values of `trainer.devices` that select every usable device."""

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_DISK_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE}
# torch raises most device errors as a plain RuntimeError.
_DEVICE_ERROR_PATTERN = re.compile(
    r"\b(CUDA|HIP|NCCL|cuDNN)( driver| unknown)? (error|initiali[sz]ation)"
    r"|CUBLAS_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|NOT_INITIALIZED)|No CUDA GPUs",
    re.IGNORECASE,
)

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def configure_allocator() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns a step's activations to the system, and the next step's page faults take
    up to 40% of a small convolutional network's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 28)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the largest value that it accepts


@contextmanager
def use_single_thread_clock(is_on_cpu: bool = True) -> Iterator[Callable[[], float]]:
    """Run the block on one torch thread, and yield a clock that extrapolates to all threads.

    On a busy machine, threads that wait for each other are many times slower, so timing them would
    be unreliable. If `is_on_cpu`, the clock is this thread's CPU seconds divided by torch's usual
    thread count. Otherwise it is wall time.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield (lambda: time.thread_time() / thread_count) if is_on_cpu else time.perf_counter
    finally:
        torch.set_num_threads(thread_count)


def raise_if_hardware_fault(error: Exception) -> None:
    """Raise if `error` comes from a disk, a store or a device, and not from a network.

    Such an error must stop the job, so that it can be resumed, and not count as a member's failure.
    """
    if isinstance(error, StorageError) or getattr(error, "errno", None) in _DISK_ERRNOS:
        raise error
    is_device_error = isinstance(error, torch.AcceleratorError | torch.distributed.DistError) or (
        isinstance(error, RuntimeError) and _DEVICE_ERROR_PATTERN.search(str(error))
    )
    if is_device_error and not isinstance(error, torch.OutOfMemoryError):
        raise StorageError("the device", error) from error


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation, on the CPU or a GPU."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return "can't allocate memory" in str(error)


def get_memory_limit() -> int:
    """Return the least, in bytes, of the machine's memory, the cgroups' limits and SLURM's."""
    limits = [psutil.virtual_memory().total, *_read_cgroup_limits()]
    if allocation := slurm.get_memory_allocation():
        limits.append(allocation)
    return min(limits)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and its ancestors, in version 1 or 2."""
    lines = _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root = _CGROUP_ROOT
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = PurePosixPath(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):  # a container mounts its own as the root
            try:
                yield int((root / directory / file_name).read_text())
            except (OSError, ValueError):  # it is not mounted, or its limit is "max"
                continue


def select_gpus(accelerator: object, devices: int | str | list[int]) -> list[int]:
    """Return the indices of the visible GPUs that the Trainer options select.

    Args:
        accelerator: The value of `trainer.accelerator`. For any other kind of device than a GPU,
            and for "auto" with no usable GPU, the result is empty.
        devices: The value of `trainer.devices`: a count, a list of indices, or "auto".

    Raises:
        InputError: If the options require a GPU that is missing or unusable.
    """
    gpu_errors = detect_gpu_errors()
    if accelerator not in GPU_ACCELERATOR_VALUES:
        return []
    usable_gpus = [gpu for gpu, error in enumerate(gpu_errors) if not error]
    is_list = isinstance(devices, list) or "," in str(devices)
    if not usable_gpus:
        reason = gpu_errors[0] if gpu_errors else "torch sees no CUDA GPU"
        if accelerator != "auto":
            raise InputError(f"trainer.accelerator={accelerator} needs a GPU, but {reason}")
        if is_list:
            raise InputError(f"trainer.devices={devices} needs a GPU, but {reason}")
        if gpu_errors:
            _print_once(f"Using the CPU, since {reason}")
        return []
    if devices in ALL_DEVICES_VALUES:
        return usable_gpus
    try:
        requested_gpus = CUDAAccelerator.parse_devices(devices)
    except (MisconfigurationException, ValueError):
        requested_gpus = None
    if not requested_gpus or (not is_list and len(requested_gpus) > len(usable_gpus)):
        raise InputError(f"trainer.devices is {devices}, but the usable GPUs are {usable_gpus}")
    if not is_list:
        # A sweep or search that trains in this process has made its GPU the current device.
        current_gpu = torch.cuda.current_device()
        if len(requested_gpus) == 1 and current_gpu in usable_gpus:
            return [current_gpu]
        return usable_gpus[: len(requested_gpus)]
    for gpu in requested_gpus:
        if gpu_errors[gpu]:
            raise InputError(f"trainer.devices is {devices}, but {gpu_errors[gpu]}")
    return requested_gpus


def get_visible_device_ids(gpus: list[int]) -> list[str]:
    """Return, for each index in `gpus`, the `CUDA_VISIBLE_DEVICES` that exposes only that GPU."""
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [visible_devices.split(",")[gpu].strip() for gpu in gpus]
    return [str(gpu) for gpu in gpus]


@cache
def detect_gpu_errors() -> tuple[str, ...]:
    """Return, for each visible GPU, why torch cannot use it, or "" if it can.

    torch counts GPUs without initializing CUDA, and if that then fails, this hides them all. No
    trial computation runs on a GPU, since it would take memory (in exclusive mode, the whole GPU)
    from the worker or rank that is to use it.
    """
    with warnings.catch_warnings(action="ignore"):  # torch's warnings take many lines
        gpu_count = torch.cuda.device_count()
        if not gpu_count:
            return ()
        try:
            torch.cuda.init()
            return tuple(_find_capability_error(gpu) for gpu in range(torch.cuda.device_count()))
        except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
            # Even on a CPU, Lightning and torch's exporter ask each GPU for its random state.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            cause = re.split(r"\. |\n", str(error).strip())[0]
            return (f"torch {torch.__version__} cannot start CUDA: {cause}",) * gpu_count


def _find_capability_error(gpu: int) -> str:
    """Return a message if torch was not built for the compute capability of `gpu`, or else "".

    Machine code (`sm_`) runs on later GPUs of the same major version, and PTX (`compute_`) on all
    later GPUs.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm has other names
        return ""
    major, minor = torch.cuda.get_device_capability(gpu)
    for kind, target_major, target_minor in targets:
        is_new_enough = (major, minor) >= (int(target_major), int(target_minor))
        if is_new_enough and (kind == "compute" or int(target_major) == major):
            return ""
    return f"torch {torch.__version__} has no code for GPU {gpu}, of capability {major}.{minor}"


@cache
def _print_once(message: str) -> None:
    print(message, file=sys.stderr)


def connect_ranks(trainer: Trainer) -> None:
    """Launch the other ranks of `trainer`, unless torchrun or SLURM has, and connect to them.

    Every rank runs the same command, and only rank 0 records a run.
    """
    if not TorchElasticEnvironment.detect():
        slurm.check_ranks(trainer.num_devices, trainer.num_nodes)
    if trainer.world_size == 1:
        return
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise InputError(
            "use --trainer.strategy=ddp: the ranks of ddp_spawn would lose their metrics"
        )
    setup_environment = _redirect_stdout_descriptor()(trainer.strategy.setup_environment)
    if launcher := trainer.strategy.launcher:
        launcher.launch(setup_environment, trainer=trainer)
    else:
        setup_environment()


def broadcast_from_rank_zero(value: object) -> Any:
    """Return the `value` that rank 0 passed. The other ranks' arguments are ignored."""
    values = [value]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


@contextmanager
def _redirect_stdout_descriptor() -> Iterator[None]:
    """Send file descriptor 1 to standard error during the block.

    In some releases Gloo's native code prints its connections, which would corrupt `--json` output.
    """
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)
