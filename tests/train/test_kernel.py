"""The training kernel against its reference: the same models under torch's autograd."""

import copy
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.testing import assert_close

from lightning_bio.data.text import Bags, Texts
from lightning_bio.kernels import launch
from lightning_bio.models import (
    DENN,
    DNM,
    MLP,
    Classifier,
    DendriticCNN,
    GliaCNN,
    GliaMLP,
    GliaResNet,
    Population,
)
from lightning_bio.nn import DendriticLinear
from lightning_bio.optim.stepping import MemberRates
from lightning_bio.train.engines import cost_model, kernel, program
from lightning_bio.train.engines.selection import EngineKind, build_kernel_evaluator, select_engine
from lightning_bio.train.optimizer_config import OptimizerConfig
from tests.support import create_fixed_batches
from tests.train.loops import as_population, build_loop

pytestmark = pytest.mark.slow  # with an empty cache, Numba compiles every operation

CLASS_COUNT = 4
# Each takes a width, which also varies the depth and other options between members.
ARCHITECTURES = {
    "glia": lambda width, **options: GliaMLP(
        [width, 7][: width % 3], glia=width % 4, theta=0.5, gamma=0.7, **options
    ),
    "input coupling": lambda width, **options: GliaMLP(
        [width], 3, coupling="input", activation="tanh", **options
    ),
    "gelu": lambda width, **options: MLP([width, width], "gelu", gain=4, **options),
    "silu": lambda width, **options: GliaMLP([width], activation="silu", theta=0.1, **options),
    "gain": lambda width, **options: MLP([width, 70], "relu", gain=3, **options),
    "batch norm": lambda width, **options: MLP([width, 5], "relu", "batch", **options),
    "layer norm": lambda width, **options: MLP([width, 5], "sigmoid", "layer", **options),
    "dendrites": lambda width, **options: DENN([width, 9], branches=width - 2, glia=1, **options),
    "dropout": lambda width, **options: MLP(
        [width, 7][: width % 2 + 1], "relu", dropout=width / 100, **options
    ),
    "dendrites with dropout": lambda width, **options: DENN(
        [width], branches=2, dropout=0.5, **options
    ),
    "torch layer": lambda width, **options: GliaMLP(
        [width, 7][: width % 3], activation=nn.Mish(), **options
    ),
}
UNSUPPORTED_LAYERS = {
    "approximate GELU": lambda: nn.GELU("tanh"),
    "ELU": nn.ELU,
    "Linear without bias": lambda: nn.Linear(300, 300, bias=False),
    "cumulative BatchNorm": lambda: nn.BatchNorm1d(300, momentum=None),
    "LayerNorm without weights": lambda: nn.LayerNorm(300, elementwise_affine=False),
    "over 256 branches": lambda: DendriticLinear(300, 300, 299),
}


def build_members(architecture, widths, input_count):
    sizes = {"input_shape": [input_count], "num_classes": CLASS_COUNT}
    return [ARCHITECTURES[architecture](width, **sizes) for width in widths]


def combine_members(members):
    return Population(members) if len(members) > 1 else members[0]


def draw_batches(x, batch_size=20, step_count=3, class_count=CLASS_COUNT):
    """Return a fixed sequence of random batches from `x`, with random labels."""
    labels = torch.randint(class_count, (len(x),))
    rows = torch.stack([torch.randperm(len(x))[:batch_size] for _ in range(step_count)])
    return create_fixed_batches(x, labels, rows)


def train_copy(model, batches, uses_kernel):
    """Train a copy of `model` for an epoch, and return its weights, optimizer state and metrics."""
    model = copy.deepcopy(model)
    population = as_population(model)
    optimizer = model.configure_optimizers()["optimizer"]
    (group,) = optimizer.param_groups
    # The gradient of a bias before BatchNorm is only rounding error, which Adam must not amplify.
    group["eps"] = 1e-4
    rates = [group["lr"] * 0.8**step for step in range(len(batches))]
    epoch = iter(batches)
    torch.manual_seed(0)
    torch_rates = rates[:1] if uses_kernel else rates  # the first step is always torch's
    for rate in torch_rates:
        group["lr"] = rate
        optimizer.zero_grad()
        population.training_step(next(epoch), 0).backward()
        with getattr(model, "member_rates", MemberRates()).scale_updates(model.parameters()):
            optimizer.step()
    if uses_kernel:
        plan, build_engine = select_engine(population, optimizer, batches, Precision())
        assert plan.engine is EngineKind.KERNEL, plan.reason
        build_engine(batches.sizes[0]).run_steps(epoch, rates[1:])
    return {
        "weights": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "metrics": population.train_scores.compute(),
    }


def assert_kernel_matches_torch(model, batches):
    expected = train_copy(model, batches, uses_kernel=False)
    assert_close(train_copy(model, batches, uses_kernel=True), expected, atol=5e-5, rtol=1e-3)


def assert_identical(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def patch_thread_count(monkeypatch, module, thread_count):
    """Make `torch.get_num_threads` return `thread_count` in `module` only."""
    attributes = {**vars(torch), "get_num_threads": lambda: thread_count}
    monkeypatch.setattr(module, "torch", SimpleNamespace(**attributes))


def force_shared_products(monkeypatch, is_shared, core_count=3):
    """Make the engine divide each product between `core_count` cores, or never do so."""
    step_times = (2, 1) if is_shared else (1, 2)
    patch_thread_count(monkeypatch, kernel, core_count)
    monkeypatch.setattr(kernel, "estimate_step_times", lambda *_: step_times)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("widths", "input_count", "batch_size"),
    [([4], 3, 6), ([29], 64, 128), ([3, 67, 5, 10], 37, 75), ([4, 26], 1100, 17)],
)
def test_kernel_training_matches_torch(architecture, widths, input_count, batch_size):
    options = {"input_shape": [input_count], "num_classes": CLASS_COUNT, "weight_decay": 0.3}
    build_member = ARCHITECTURES[architecture]
    members = [build_member(width, lr=0.002 + width / 1e4, **options) for width in widths]
    batches = draw_batches(torch.randn(200, input_count), batch_size, step_count=5)
    assert_kernel_matches_torch(combine_members(members), batches)


@pytest.mark.parametrize(
    ("input_count", "branch_count", "class_count", "batch_size"),
    [(1, 1, 2, 6), (12, 5, 10, 48), (130, 2, 3, 75)],
)
def test_classical_neuron_training_matches_torch(
    input_count, branch_count, class_count, batch_size
):
    sizes = {"input_shape": [input_count], "num_classes": class_count}
    model = DNM(branches=branch_count, weight_decay=0.1, **sizes)
    x = 3 * torch.randn(200, input_count) + 5
    model.network.fit_range(x)
    assert_kernel_matches_torch(model, draw_batches(x, batch_size, 5, class_count))


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("widths", "word_count", "batch_size"), [([4], 5, 6), ([3, 67, 5, 16], 300, 75), ([32], 64, 16)]
)
def test_bag_of_words_training_matches_torch(
    monkeypatch, widths, word_count, batch_size, is_shared
):
    model = combine_members(build_members("glia", widths, word_count))
    documents = [torch.randint(word_count, (row % 40,)).tolist() for row in range(200)]
    texts = Texts.from_tokens(map(str, document) for document in documents)
    x = Bags(*texts.map_to_vocabulary([str(word) for word in range(word_count)]))
    rows = torch.stack([torch.randperm(200)[:batch_size] for _ in range(5)])
    force_shared_products(monkeypatch, is_shared)
    batches = create_fixed_batches(x, torch.randint(CLASS_COUNT, (200,)), rows)
    assert_kernel_matches_torch(model, batches)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("widths", "input_count", "batch_size"), [([4], 3, 6), ([3, 67, 5], 301, 75)]
)
def test_skipping_zero_inputs_gives_identical_results(
    monkeypatch, widths, input_count, batch_size, is_shared
):
    model = Population(build_members("glia", widths, input_count))
    x = torch.randn(200, input_count).where(torch.rand(200, input_count) < 0.1, 0)
    batches = draw_batches(x, batch_size, step_count=5)
    force_shared_products(monkeypatch, is_shared)
    monkeypatch.setattr(program, "is_skipping_zeros_faster", lambda *_: False)
    expected = train_copy(model, batches, uses_kernel=True)
    monkeypatch.setattr(program, "is_skipping_zeros_faster", lambda *_: True)
    assert_identical(train_copy(model, batches, uses_kernel=True), expected)


@pytest.mark.parametrize("model_class", [GliaCNN, GliaResNet, DendriticCNN])
def test_dense_head_of_convolutional_network_matches_torch(model_class):
    model = model_class([3], [9], dropout=0.2, input_shape=(1, 8, 8), num_classes=CLASS_COUNT)
    assert_kernel_matches_torch(model, draw_batches(torch.rand(60, 1, 8, 8)))


@pytest.mark.parametrize("architecture", ["gain", "dendrites", "batch norm"])
@pytest.mark.parametrize("core_count", [2, 5])
def test_sharing_products_between_cores_gives_identical_results(
    monkeypatch, architecture, core_count
):
    model = Population(build_members(architecture, [150, 7], 70))
    batches = draw_batches(torch.randn(60, 70))
    expected = train_copy(model, batches, uses_kernel=True)
    force_shared_products(monkeypatch, True, core_count)
    patch_thread_count(monkeypatch, launch, core_count)
    try:
        assert_identical(train_copy(model, batches, uses_kernel=True), expected)
    finally:
        torch.set_num_threads(1)  # Numba's pool changes it


def test_assignment_of_members_to_cores_gives_identical_results(monkeypatch):
    model = Population(build_members("glia", range(3, 14), 9))
    batches = draw_batches(torch.randn(60, 9))
    expected = train_copy(model, batches, uses_kernel=True)
    patch_thread_count(monkeypatch, cost_model, 3)
    monkeypatch.setattr(cost_model, "_WEIGHTS_PER_BUNDLE", 200)
    assert_identical(train_copy(model, batches, uses_kernel=True), expected)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nan_weight_affects_only_its_own_member(architecture):
    members = build_members(architecture, [4, 7, 10], 9)
    batches = draw_batches(torch.randn(60, 9))

    def compute_metrics():
        torch.manual_seed(0)  # a population draws its members' seeds
        return train_copy(Population(members), batches, uses_kernel=True)["metrics"]

    expected = compute_metrics()
    members[1].network[1].weight.data[0] = torch.nan
    metrics = compute_metrics()
    assert metrics["loss"][1].isnan()
    assert metrics["accuracy"][1] == 0
    assert_identical(metrics["loss"][::2], expected["loss"][::2])


@pytest.mark.parametrize("layer_name", UNSUPPORTED_LAYERS)
def test_unsupported_layer_runs_in_torch_between_kernel_layers(layer_name):
    layer = UNSUPPORTED_LAYERS[layer_name]()
    model = Classifier(nn.Sequential(nn.Linear(3, 300), layer, nn.Linear(300, 2)), lr=0.01)
    batches = draw_batches(torch.randn(60, 3), class_count=2)
    optimizer = model.configure_optimizers()["optimizer"]
    plan, _ = select_engine(as_population(model), optimizer, batches, Precision())
    assert plan.torch_layers == (f"layer 1 ({type(layer).__name__})",)
    assert_kernel_matches_torch(model, batches)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.9)}),
    ],
)
@pytest.mark.parametrize("architecture", ["glia", "layer norm", "torch layer"])
def test_kernel_updates_match_torch_optimizers(architecture, optimizer_class, options):
    members = build_members(architecture, [4, 5, 7], 9)
    if architecture == "torch layer":  # together with dampening, that rules out the kernel
        options = {name: value for name, value in options.items() if name != "dampening"}
    for lr, member in zip((0.01, 0.1, 0.03), members, strict=True):
        member.chosen_recipe = OptimizerConfig(optimizer_class, {"lr": lr, **options})
    batches = draw_batches(torch.randn(100, 9), step_count=5)
    assert_kernel_matches_torch(Population(members), batches)


@pytest.mark.parametrize(
    "architecture", [name for name in ARCHITECTURES if name not in ("batch norm", "torch layer")]
)
@pytest.mark.parametrize("widths", [[29], [3, 67, 5, 10]])
class TestKernelEvaluator:
    @pytest.fixture
    def population(self, architecture, widths):
        population = as_population(combine_members(build_members(architecture, widths, 37)))
        batch = torch.randn(200, 37), torch.randint(CLASS_COUNT, (200,))
        population.training_step(batch, 0)  # makes the glia levels nonzero
        return population

    @pytest.fixture
    def batches(self):
        return draw_batches(torch.randn(200, 37), batch_size=75, step_count=1)

    def test_totals_match_torch(self, population, batches):
        totals = build_kernel_evaluator(population, batches).compute_totals()
        with torch.no_grad():
            population.eval().score_batch(next(iter(batches)), population.val_scores)
        population.val_scores.flush()
        assert_close(totals, population.val_scores.totals, atol=0, rtol=1e-5)

    def test_state_is_unchanged(self, population, batches):
        expected = copy.deepcopy(population.state_dict())
        build_kernel_evaluator(population, batches).compute_totals()
        assert_identical(population.state_dict(), expected)


@pytest.mark.parametrize("architecture", ["glia", "dendrites with dropout", "torch layer"])
def test_masking_skips_only_the_masked_members(architecture):
    model = Population(build_members(architecture, [4, 5, 7, 8], 9))
    batches = draw_batches(torch.randn(60, 9))

    def train_with_mask(masked_rows):
        population = copy.deepcopy(model)
        loop = build_loop(population, batches, max_epochs=1)
        _, build_engine = select_engine(population, loop.optimizer, batches, Precision())
        engine = build_engine(20)
        engine.mask_rows(masked_rows)
        engine.run_steps(iter(batches), [0.01] * 3)
        weights = [
            {name: tensor_slice.member_tensor for name, tensor_slice in slices.items()}
            for slices in population.stack.member_slices
        ]
        return weights, population.train_scores.totals

    expected_weights, expected_totals = train_with_mask(set())
    weights, totals = train_with_mask({0, 1})
    assert not totals[:2].any()
    assert_identical(totals[2:], expected_totals[2:])
    assert_identical(weights[2:], expected_weights[2:])
