"""Device selection on mocked machines: with usable GPUs, with unusable ones, and a Mac."""

import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator

from lightning_bio import hardware
from lightning_bio.config.resolving import resolve_config
from lightning_bio.config.trainers import build_trainer
from lightning_bio.errors import InputError
from lightning_bio.jobs.members import plan_member
from lightning_bio.jobs.workers.placement import Placement

pytestmark = pytest.mark.filterwarnings("ignore:GPU available but not used")
TINY_JOB = "--model MLP --data XOR --trainer.max_epochs=1"
# Compute capabilities.
UNSUPPORTED = (6, 1)
SUPPORTED = (8, 9)
DRIVER_ERROR = "The NVIDIA driver on your system is too old"


@pytest.fixture
def mock_gpus(monkeypatch):
    """A function that gives torch one GPU for each compute capability in its arguments.

    The mocked build has machine code for major versions 8 and 9, and PTX for 12.
    """

    def install_mocks(*capabilities, driver_error=None):
        state = SimpleNamespace(current_device=0)

        def initialize_cuda():
            if driver_error:
                raise RuntimeError(driver_error)

        def count_devices():
            return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else len(capabilities)

        mocks = {
            "device_count": count_devices,
            "is_available": lambda: count_devices() > 0,
            "_lazy_init": initialize_cuda,
            "get_arch_list": lambda: ["sm_80", "sm_90a", "compute_120"],
            "get_device_capability": capabilities.__getitem__,
            "current_device": lambda: state.current_device,
            "set_device": lambda gpu: setattr(state, "current_device", gpu),
        }
        for name, function in mocks.items():
            monkeypatch.setattr(torch.cuda, name, function)
        hardware.detect_gpu_errors.cache_clear()
        hardware._print_once.cache_clear()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored even if it was unset
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    yield install_mocks
    hardware.detect_gpu_errors.cache_clear()


@pytest.fixture
def mock_mac(mock_gpus, monkeypatch):
    mock_gpus()
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda *_: True)


def list_trainer_devices(**trainer_options):
    strategy = build_trainer({"trainer": trainer_options}).strategy
    return [str(device) for device in getattr(strategy, "parallel_devices", [strategy.root_device])]


def test_driver_error_falls_back_to_the_cpu_with_one_notice(cli, mock_gpus):
    mock_gpus(SUPPORTED, SUPPORTED, driver_error=f"{DRIVER_ERROR}. Please update")
    result = cli.invoke("sweep", TINY_JOB, "--sweep.seeds=2 --json")
    assert result.exit_code == 0
    assert len(result.runs) == 2
    assert result.stderr.count(f"{DRIVER_ERROR}\n") == 1


@pytest.mark.parametrize("command", ["fit", "sweep"])
@pytest.mark.parametrize("option", ["accelerator=gpu", "accelerator=cuda", "devices=[1]"])
def test_requesting_a_gpu_reports_the_driver_error(cli, mock_gpus, command, option):
    mock_gpus(SUPPORTED, SUPPORTED, driver_error=DRIVER_ERROR)
    message = cli.expect_error(command, TINY_JOB, f"--trainer.{option}")
    assert f"trainer.{option}" in message
    assert DRIVER_ERROR in message


def test_export_hides_gpus_after_a_driver_error(cli, mock_gpus, monkeypatch):
    (run,) = cli.run("fit", TINY_JOB)
    mock_gpus(SUPPORTED, driver_error=DRIVER_ERROR)
    availability = []

    def export_onnx(*_, **__):
        availability.append(torch.cuda.is_available())  # if True, torch reads its random state
        raise torch.onnx.OnnxExporterError

    monkeypatch.setattr(torch.onnx, "export", export_onnx)
    cli.invoke("export --format=onnx --ckpt_path", run["run_id"])
    assert availability == [False]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        (UNSUPPORTED, "cpu"),
        (SUPPORTED, "cuda:0"),
        ((9, 0), "cuda:0"),
        ((10, 0), "cpu"),
        ((13, 0), "cuda:0"),
    ],
)
def test_gpu_is_selected_only_if_torch_supports_its_capability(mock_gpus, capability, expected):
    mock_gpus(capability)
    assert list_trainer_devices() == [expected]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ["cpu"]), ({"devices": 2, "strategy": "ddp"}, ["cpu", "cpu"])]
)
def test_mac_trains_on_the_cpu(mock_mac, options, expected):
    assert list_trainer_devices(**options) == expected


@pytest.mark.parametrize("accelerator", ["mps", "gpu"])
def test_mac_rejects_gpu_accelerators(cli, mock_mac, accelerator):
    message = cli.expect_error("fit", TINY_JOB, f"--trainer.accelerator={accelerator}")
    assert {"mps": "MPS", "gpu": "CUDA"}[accelerator] in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cuda:1"]),
        ({"devices": 2}, ["cuda:1", "cuda:2"]),
        ({"devices": "auto"}, ["cuda:1", "cuda:2", "cuda:3"]),
        ({"devices": -1}, ["cuda:1", "cuda:2", "cuda:3"]),
        ({"devices": [3]}, ["cuda:3"]),
        ({"devices": "3,"}, ["cuda:3"]),
        ({"accelerator": "cpu"}, ["cpu"]),
    ],
)
def test_fit_uses_the_listed_or_first_usable_gpus(mock_gpus, options, expected):
    mock_gpus(UNSUPPORTED, SUPPORTED, SUPPORTED, SUPPORTED)
    assert list_trainer_devices(**options) == expected


def test_listing_an_unsupported_gpu_reports_its_capability(mock_gpus):
    mock_gpus(UNSUPPORTED, SUPPORTED)
    with pytest.raises(InputError, match=r"trainer\.devices.*GPU 0.*6\.1"):
        list_trainer_devices(devices=[0, 1])


@pytest.mark.parametrize("devices", [4, [4], [1, 1], 0, "many"], ids=str)
def test_invalid_devices_report_the_usable_gpus(mock_gpus, devices):
    mock_gpus(UNSUPPORTED, SUPPORTED, SUPPORTED, SUPPORTED)
    with pytest.raises(InputError, match=r"trainer\.devices.*\[1, 2, 3\]"):
        list_trainer_devices(devices=devices)


@pytest.mark.parametrize(
    ("options", "worker_count", "expected_worker_gpus", "expected_local_device"),
    [
        ({}, None, ["4", "GPU-a", "7"], "cuda:0"),
        ({"devices": 2}, None, ["4", "GPU-a"], "cuda:0"),
        ({"devices": [2, 0]}, 3, ["7", "4", "7"], "cuda:0"),
        ({"devices": [1]}, 2, ["GPU-a", "GPU-a"], "cuda:0"),
        ({"devices": 1}, 2, ["4", "4"], "cuda:0"),
        ({"devices": 1}, None, [], "cuda:0"),
        ({"devices": [1]}, None, [], "cuda:1"),
        ({"devices": [2, 1]}, 1, [], "cuda:2"),
        ({"accelerator": "cpu", "devices": 2}, None, ["", ""], "cpu"),
    ],
)
def test_job_assigns_one_of_its_devices_to_each_group(
    mock_gpus, monkeypatch, options, worker_count, expected_worker_gpus, expected_local_device
):
    mock_gpus(SUPPORTED, SUPPORTED, SUPPORTED)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-a, 7")
    # Planning caches the devices of each set of options, so `max_epochs` makes these unique.
    config = {"model": "MLP", "data": "XOR", "trainer": {**options, "max_epochs": 4711}}
    with closing(Placement(config, worker_count)) as placement:
        member_options = plan_member(resolve_config(config), "").config["trainer"]
    worker_gpus = placement.workers.gpus if placement.workers else []
    assert worker_gpus == expected_worker_gpus
    assert list_trainer_devices(**member_options) == [expected_local_device]
    mock_gpus(SUPPORTED)  # a worker sees only its own GPU
    expected_worker_device = "cpu" if expected_local_device == "cpu" else "cuda:0"
    assert list_trainer_devices(**member_options) == [expected_worker_device]


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        ("sweep", '--sweep.grid={"trainer.devices":[2]}', "cannot be varied"),
        ("sweep", "--trainer.devices=2 --ray=auto", "trainer.devices"),
        ("sweep", "--trainer.accelerator=cpu --trainer.devices=[0]", "devices"),
        ("fit", "--trainer.accelerator=cpu --trainer.devices=[0]", "devices"),
    ],
)
def test_unsupported_device_options_are_rejected(cli, mock_gpus, command, options, expected):
    mock_gpus()
    assert expected in cli.expect_error(command, TINY_JOB, options)
