"""No fast path skips a user's code, and each run records how it trained."""

import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_bio import data, models
from lightning_bio.data import Digits
from lightning_bio.declarations import find_unplanned_override, planned_for
from lightning_bio.models import MLP, SingleBranch
from lightning_bio.train.eligibility import find_user_code, find_user_data_code
from lightning_bio.train.engines.selection import EngineKind, TrainingPlan
from lightning_bio.train.tasks import NO_LABEL
from tests.train.sweeps import SMALL_DIGITS, train_network

OPTIONS = {"model": "MLP", **SMALL_DIGITS, "trainer.max_epochs": 2}


def scale_output(module, inputs, output):
    return output * 5


def zero_gradient(parameter):
    parameter.grad.zero_()


class HookedMLP(MLP):
    def __init__(self, **options):
        super().__init__(**options)
        self.register_forward_hook(scale_output)


class CustomStepMLP(MLP):
    def training_step(self, batch, batch_idx):
        return -super().training_step(batch, batch_idx)


class ModifiedNetwork(nn.Sequential):
    def __init__(self, modification: str):
        super().__init__(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
        match modification:
            case "forward hook":
                self[2].register_forward_hook(scale_output)
            case "gradient hook":
                self[1].weight.register_post_accumulate_grad_hook(zero_gradient)
            case "replaced forward":
                self[2].forward = torch.sin
            case "unused tensors":
                self.register_buffer("unused_buffer", torch.ones(1))
                self.unused_parameter = nn.Parameter(torch.ones(1))


class InvertedDigits(Digits):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 1 - batch[0], batch[1]


class PartlyLabelledDigits(Digits):
    def load(self):
        splits = super().load()
        labels = splits.train_y.clone()
        labels[::2] = NO_LABEL
        return replace(splits, train_y=labels)


class InvertedSingleBranch(SingleBranch):
    def compute_errors(self, margins, signs):
        return super().compute_errors(margins, -signs)


def build_network_options(modification):
    return {
        "model": "Classifier",
        "model.network": f"{__name__}.ModifiedNetwork",
        "model.network.modification": modification,
    }


def list_concrete_classes(package, base):
    classes = [getattr(package, name) for name in package.__all__]
    return [cls for cls in classes if issubclass(cls, base) and not inspect.isabstract(cls)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model": f"{__name__}.HookedMLP"}, "a forward hook on the model"),
        ({"model": f"{__name__}.CustomStepMLP"}, "CustomStepMLP has its own training_step"),
        (build_network_options("forward hook"), "a forward hook on layer 2"),
        (build_network_options("gradient hook"), "a gradient hook on layer 1"),
        (build_network_options("replaced forward"), "a replaced forward on layer 2"),
        (
            {"data": f"{__name__}.InvertedDigits"},
            "InvertedDigits has its own on_after_batch_transfer",
        ),
    ],
)
def test_user_code_trains_alone_in_a_trainer(compare_with_lightning, options, reason):
    (network,) = compare_with_lightning(OPTIONS | options)
    assert network.plan.engine is EngineKind.LIGHTNING
    assert network.plan.grouping_reason == reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "engine", "reason"),
    [
        (build_network_options("unused tensors"), EngineKind.KERNEL, ""),
        (
            {
                "data": f"{__name__}.PartlyLabelledDigits",
                "data.train_size": None,
                "data.batch_size": 256,
            },
            EngineKind.TORCH,
            "targets",
        ),
        ({"trainer.accumulate_grad_batches": 2}, EngineKind.TORCH, "accumulate_grad_batches"),
    ],
)
def test_population_falls_back_to_torch_only_if_needed(
    compare_with_lightning, options, engine, reason
):
    for network in compare_with_lightning(OPTIONS | options | {"model.lr": 0.01}, seeds=2):
        assert network.plan.member_count == 2
        assert network.plan.engine is engine
        assert reason in network.plan.reason


def test_sweep_prints_a_shared_plan_once_and_stores_it_in_each_run(cli):
    result = cli.invoke(
        "sweep --model=GliaCNN --model.channels=[2] --data=Digits --data.train_size=64",
        "--trainer.max_epochs=1 --sweep.seeds=2 --workers=1",
    )
    _, first_plan, second_plan = [run.data.tags.get("plan") for run in cli.list_runs()]
    assert first_plan == second_plan
    assert "alone: convolutional" in first_plan
    assert result.stdout.lower().count(first_plan.lower()) == 1


def test_fit_prints_its_plan_first(cli):
    result = cli.invoke("fit --model=MLP --data=XOR --trainer.max_epochs=1")
    assert EngineKind.KERNEL.value in result.stdout.splitlines()[0]


@pytest.mark.slow
def test_global_forward_hook_runs_at_every_step():
    module_types = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: module_types.append(type(module))
    ):
        network = train_network(OPTIONS)
    assert module_types.count(nn.ReLU) >= network.load_checkpoint()["global_step"] == 12


@pytest.mark.slow
def test_swarm_minimises_the_errors_of_a_subclass():
    options = {"data": "XOR", "trainer.max_epochs": 1}
    default = train_network({"model": "SingleBranch", "model.iterations": 40, **options})
    inverted_model = f"{__name__}.InvertedSingleBranch"
    inverted = train_network({"model": inverted_model, "model.iterations": 40, **options})
    assert default.metrics["train/accuracy"] > 0.7
    assert inverted.metrics["train/accuracy"] < 0.3


def test_override_is_user_code_even_in_a_built_in_module():
    namespace = {"training_step": lambda self, batch: None, "__module__": MLP.__module__}
    model = type("Subclass", (MLP,), namespace)()
    assert find_unplanned_override(model, MLP) == "training_step"


def test_planned_override_is_not_user_code():
    model = type("Subclass", (MLP,), {"training_step": planned_for(lambda self, batch: None)})()
    assert find_unplanned_override(model, MLP) is None


def test_no_built_in_model_is_user_code():
    for model_type in list_concrete_classes(models, models.Supervised):
        if model_type is not models.Classifier:
            assert find_user_code(model_type()) is None, model_type


def test_no_built_in_data_module_is_user_code():
    for data_type in list_concrete_classes(data, data.SupervisedData):
        assert find_user_data_code(data_type.__new__(data_type)) is None, data_type


@pytest.mark.parametrize(
    ("plan", "expected_tag"),
    [
        (
            TrainingPlan(EngineKind.TORCH, "REASON", member_count=2),
            "trains as a population, in torch: REASON",
        ),
        (
            TrainingPlan(EngineKind.LIGHTNING, "REASON", grouping_reason="REASON"),
            "trains alone: REASON; in Lightning's loop",
        ),
    ],
)
def test_plan_tag_names_the_grouping_engine_and_reason(plan, expected_tag):
    assert str(plan) == expected_tag
