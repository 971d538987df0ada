"""The GPU code paths, as far as they can be checked without a GPU."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from unittest.mock import MagicMock

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_bio import models
from lightning_bio.data.text import Bags, Sequences, Texts
from lightning_bio.nn.dispatch import FAST_GPU_VARIABLE
from lightning_bio.train.engines.torch_engines import GraphEngine, capture_cuda_graph
from tests.support import ROOT, create_fixed_batches

IMAGES = {"input_shape": (1, 8, 8), "num_classes": 3}
TEXT = {"input_shape": (9,), "num_classes": 3, "vocabulary": list("_?\nabc")}

TRITON_INTERPRETER_SCRIPT = """
import sys
import torch
from torch.testing import assert_close
from lightning_bio.nn import DendriticLinear

torch.Tensor.is_cpu = False  # so that the layer takes its GPU path
torch.Tensor.is_cuda = True
torch.manual_seed(0)
for sizes in (70, 67, 5, 3), (3, 20, 18, 7), (2, 4, 3, 9), (1, 260, 1, 258):
    batch_size, input_count, unit_count, branch_count = sizes
    layer = DendriticLinear(input_count, unit_count, branch_count)
    x = torch.randn(batch_size, input_count, requires_grad=True)
    grad = torch.randn(batch_size, unit_count)
    out = layer(x)
    expected = torch.einsum("bi,udi->bud", x, layer.dense_weight()).amax(2) + layer.bias
    assert_close(out, expected)
    inputs = [x, layer.weight]
    assert_close(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad))
x = torch.tensor([[1, torch.nan], [1, 2]])
assert DendriticLinear(2, 3, 2)(x).isnan().tolist() == [[True] * 3, [False] * 3]
assert "lightning_bio.kernels.gpu_dendrites" in sys.modules
"""


@pytest.mark.slow
def test_interpreted_triton_kernels_match_the_dense_product():
    pytest.importorskip("triton")
    # Triton reads TRITON_INTERPRET at import, so the test needs a new interpreter.
    environment = {**os.environ, "TRITON_INTERPRET": "1", FAST_GPU_VARIABLE: "1"}
    command = [sys.executable, "-c", TRITON_INTERPRETER_SCRIPT]
    subprocess.run(command, env=environment, cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("kernel_name", ["forward", "weight gradient", "input gradient"])
def test_triton_kernel_compiles_for_h100(kernel_name, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from lightning_bio.kernels import gpu_dendrites

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if kernel_name == "forward":
        kernel = gpu_dendrites.compute_maxima_tile
        pointer_types = ["*fp32", "*fp32", "*i32", "*i32", "*fp32", "*u8"]
        constants = gpu_dendrites.FORWARD_TILE
    else:
        kernel = gpu_dendrites.compute_gradient_tile
        pointer_types = ["*fp32", "*u8", "*u8", "*fp32", "*fp32"]
        is_weight_gradient = kernel_name == "weight gradient"
        constants = {**gpu_dendrites.GRADIENT_TILE, "is_weight_gradient": is_weight_gradient}
    signature = {name: "constexpr" if name in constants else "i32" for name in kernel.arg_names}
    signature.update(zip(kernel.arg_names, pointer_types, strict=False))
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled_kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert "sm_90" in compiled_kernel.asm["ptx"]
    assert compiled_kernel.asm["cubin"]


class SimulatedGraph(TorchDispatchMode):
    """Records `step`. Like a CUDA graph, a call repeats its operations on the same memory."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        output = operation(*args, **kwargs)
        assert torch.Tag.data_dependent_output not in operation.tags
        assert torch.Tag.dynamic_output_shape not in operation.tags
        self.calls.append((operation, args, kwargs, output))
        return output

    @torch.no_grad()
    def __call__(self):
        for operation, args, kwargs, recorded_output in self.calls:
            output = operation(*args, **kwargs)
            for recorded, new in zip(
                tree_leaves(recorded_output), tree_leaves(output), strict=True
            ):
                if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != new.data_ptr():
                    recorded.data.copy_(new)


GRAPH_MEMBERS = {
    "glia": lambda width: models.GliaMLP(
        [width, 6][: width % 3], theta=0.5, lr=width / 500, **IMAGES
    ),
    "batch norm": lambda width: models.MLP([width], "relu", "batch", weight_decay=0.1, **IMAGES),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", [Precision(), MixedPrecision("bf16-mixed", "cpu")], ids=["float32", "bf16"]
)
@pytest.mark.parametrize("architecture", GRAPH_MEMBERS)
def test_graph_replay_matches_eager_steps(architecture, precision):
    population = models.Population([GRAPH_MEMBERS[architecture](width) for width in (4, 5, 6)])
    rows = torch.randperm(60).view(6, 10)
    batches = create_fixed_batches(torch.rand(60, 64), torch.randint(3, (60,)), rows)

    def train_copy(uses_graph):
        model = copy.deepcopy(population)
        optimizer = model.configure_optimizers()["optimizer"]
        (group,) = optimizer.param_groups
        group["eps"] = 1e-3  # the gradient of a bias before BatchNorm is only rounding error
        rates = [group["lr"] * 0.5**step for step in range(6)]
        engine = GraphEngine(model, optimizer, batches, precision, capture=SimulatedGraph)
        epoch = iter(batches)
        # The single steps are always eager, so that replays alternate with eager steps.
        for chunk in (rates[:1], rates[1:3], rates[3:4], rates[4:]):
            if uses_graph and len(chunk) > 1:
                engine.run_steps(epoch, chunk)
                continue
            for rate in chunk:
                group["lr"] = rate
                optimizer.zero_grad()
                with precision.forward_context():
                    loss = model.training_step(next(epoch), 0)
                loss.backward()
                with model.member_rates.scale_updates(model.parameters()):
                    optimizer.step()
        return model.state_dict(), model.train_scores.compute()

    assert_close(train_copy(uses_graph=True), train_copy(uses_graph=False))


@pytest.mark.slow  # a full garbage collection
def test_garbage_is_collected_before_and_not_during_a_capture(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    earlier_graph = SimulatedGraph(lambda: None)
    earlier_graph.cycle = earlier_graph
    reference = weakref.ref(earlier_graph)
    del earlier_graph
    states = []
    capture_cuda_graph(
        lambda: states.append({"is_freed": reference() is None, "gc": gc.isenabled()})
    )
    _, state_during_capture = states
    assert state_during_capture == {"is_freed": True, "gc": False}
    assert gc.isenabled()


META_MODELS = {
    "Population": lambda: models.Population(
        [models.GliaMLP([width, 6][: width % 3], **IMAGES) for width in (4, 5, 6)]
    ),
    "DENN": lambda: models.DENN(**IMAGES),
    "GliaResNet": lambda: models.GliaResNet([2], **IMAGES),
    "GliaLSTM": lambda: models.GliaLSTM(4, **IMAGES),
    "GliaLSTM on text": lambda: models.GliaLSTM(4, **TEXT),
    "GliaRNN on text": lambda: models.GliaRNN(hidden=4, **TEXT),
    "DNM": lambda: models.DNM(**IMAGES),
}


def gather_texts_on_meta_device(inputs_class):
    texts = Texts.from_tokens(["ab", "c", "abc"]).map_to_vocabulary(TEXT["vocabulary"])
    indices = torch.empty(5, dtype=torch.long, device="meta")
    return inputs_class(*texts).to("meta").index_select(0, indices)


@pytest.mark.slow  # torch loads its meta kernels
class TestNoDeviceSynchronization:
    """The meta device has no values, so whatever would wait for a GPU fails on it."""

    @pytest.mark.parametrize("name", META_MODELS)
    def test_training_step(self, name):
        model = META_MODELS[name]().to("meta")
        if model.hparams.get("vocabulary"):
            x = gather_texts_on_meta_device(Sequences)
        else:
            x = torch.empty(5, 1, 8, 8, device="meta")
        model.training_step((x, torch.empty(5, dtype=torch.long, device="meta")), 0).backward()
        model.train_scores.flush()
        assert all(parameter.grad.is_meta for parameter in model.parameters())

    def test_gathering_bags_of_words(self):
        assert gather_texts_on_meta_device(Bags).shape == (5, 6)


RUN_GPU_SCRIPT = """
import functools, runpy, sys
import lightning.pytorch, numba, torchmetrics
from lightning.fabric.utilities import registry

registry.entry_points = functools.cache(registry.entry_points)  # each Trainer's slowest part

def list_libraries():
    return {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names

initial_libraries = list_libraries()
sys.argv = ["gpu.py", "--device=cpu"]
sys.path.insert(0, "scripts")
try:
    runpy.run_path("scripts/gpu.py", run_name="__main__")
finally:
    print(*list_libraries() - initial_libraries)
"""


@pytest.mark.slow
class TestGpuScript:
    @pytest.fixture(scope="class")
    @staticmethod
    def output_lines():
        """The output of scripts/gpu.py on the CPU, then a line with the libraries it imported."""
        command = [sys.executable, "-c", RUN_GPU_SCRIPT]
        return subprocess.check_output(command, text=True, cwd=ROOT).splitlines()

    def test_imports_no_further_libraries(self, output_lines):
        optional_for_numba = {"cffi", "_cffi_backend", "pycparser"}
        allowed = {"benchmarks", "lightning_bio", "triton", *optional_for_numba}
        assert set(output_lines[-1].split()) <= allowed

    def test_every_model_matches_float32_in_bf16(self, output_lines):
        passed_lines = [line for line in output_lines if line.endswith(" ok")]
        passed_names = {line.partition(", portable, bf16-mixed")[0] for line in passed_lines}
        assert passed_names >= set(models.__all__) - {"MemberData", "Supervised"}


class TestSimulatedDevice:
    @pytest.fixture(scope="class")
    @staticmethod
    def outcomes(forked_python):
        """The outcome of each check in tests/second_device_check.py, and its tracebacks."""
        command = [*forked_python, "-m", "tests.second_device_check"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        return dict(line.split(": ") for line in result.stdout.splitlines()), result.stderr

    def test_every_case_matches_the_cpu(self, outcomes):
        statuses, tracebacks = outcomes
        case_statuses = {status for label, status in statuses.items() if label.startswith("case ")}
        assert case_statuses == {"ok"}, tracebacks

    @pytest.mark.parametrize(
        "check",
        [
            "data_modules_move_to_the_device",
            "buggy_layer_fails_only_on_the_device",
            "device_follows_cuda_rules",
            "cases_cover_every_model_class",
        ],
    )
    def test_check_passes(self, outcomes, check):
        statuses, tracebacks = outcomes
        assert statuses.get(f"check_{check}") == "ok", tracebacks
