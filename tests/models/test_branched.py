"""The models `SingleBranch` and `DNM`, and their training by a particle swarm."""

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from sklearn.datasets import load_iris
from torch.testing import assert_close

import lightning_bio
from lightning_bio.data import XOR, Arrays, Spirals
from lightning_bio.errors import InputError
from lightning_bio.models import DNM, SingleBranch
from lightning_bio.train import swarms
from tests.support import create_quiet_trainer

SMALL_SWARM = "--model SingleBranch --data Spirals --model.iterations=15 --model.particles=21"
DNM_WITH_SGD = "--model DNM --data XOR --trainer.max_epochs=3 --optimizer SGD"
# Each model's class, its options and its number of epochs.
IRIS_MODELS = {
    "single_branch": (SingleBranch, {"iterations": 60}, 1),
    "dnm_swarm": (DNM, {"method": "swarm", "iterations": 60}, 1),
    "dnm_gradient": (DNM, {}, 80),
}


def train_swarm_on_xor(**trainer_options):
    """Train a `SingleBranch` until it solves XOR, and return its weights."""
    torch.manual_seed(0)
    model = SingleBranch(iterations=20)
    trainer = create_quiet_trainer(max_epochs=1, **trainer_options)
    precision_plugin = trainer.precision_plugin
    trainer.fit(model, XOR())
    assert trainer.precision_plugin is precision_plugin
    assert trainer.callback_metrics["train/accuracy"] == 1
    return model.state_dict()


class TestXorSweep:
    @pytest.fixture(scope="class")
    def runs(self, shared_cli):
        options = "--sweep.seeds=5 --trainer.max_epochs=1"
        return shared_cli.run("sweep --config configs/single_branch/sweep_xor.yaml", options)

    def test_two_branches_solve_xor_with_every_seed(self, runs):
        assert [run["metrics"]["train/accuracy"] for run in runs] == [1] * 5

    def test_validate_adds_rules_and_regions_to_a_members_run(self, shared_cli, runs):
        (run,) = shared_cli.run("validate --ckpt_path", runs[0]["run_id"])
        assert run["run_id"] == runs[0]["run_id"]
        assert run["metrics"]["rules/branches"] in (1, 2)
        assert shared_cli.get_artifact_path(run, "regions.png").exists()


def test_resumed_sweep_member_equals_an_uninterrupted_single_run(cli):
    member = cli.run("sweep", SMALL_SWARM, "--sweep.seeds=3 --trainer.max_epochs=2")[1]
    (resumed,) = cli.run("fit --trainer.max_epochs=4 --ckpt_path", cli.get_artifact_path(member))
    (single_run,) = cli.run("fit", SMALL_SWARM, "--seed_everything=1 --trainer.max_epochs=4")
    assert_close(cli.load_weights(resumed), cli.load_weights(single_run), atol=0, rtol=0)
    expected_history = cli.get_history(single_run, "val/accuracy")[:2]
    assert cli.get_history(member, "val/accuracy")[:2] == expected_history


@pytest.mark.slow
class TestThreeClasses:
    @pytest.fixture(scope="class")
    def iris(self):
        x, y = load_iris(return_X_y=True)
        x[0, 0] = 100  # an outlier among the test samples
        return {"x_train": x[1::2], "y_train": y[1::2], "x_test": x[::2], "y_test": y[::2]}

    @pytest.fixture(scope="class", params=IRIS_MODELS)
    def trainer(self, request, iris):
        model_class, options, epoch_count = IRIS_MODELS[request.param]
        torch.manual_seed(0)
        trainer = create_quiet_trainer(max_epochs=epoch_count)
        trainer.fit(model_class(**options), Arrays(**iris, val_size=0))
        return trainer

    def test_checkpoint_has_the_range_of_the_training_samples(self, trainer, iris):
        trainer.save_checkpoint("model.ckpt")
        weights = torch.load("model.ckpt", weights_only=True)["state_dict"]
        assert_close(weights["network.span"], torch.tensor(np.ptp(iris["x_train"], 0)).float())

    def test_loaded_model_classifies_the_test_samples(self, trainer, iris):
        trainer.save_checkpoint("model.ckpt")
        predictions = lightning_bio.load("model.ckpt").predict(iris["x_test"])
        assert (predictions.label == iris["y_test"]).mean() > 0.88

    def test_rules_agree_with_the_model(self, trainer):
        artifacts = trainer.lightning_module.build_artifacts(trainer.datamodule)
        assert artifacts["rules/train_agreement"] > 0.9


@pytest.mark.slow
class TestSwarmPrecision:
    @pytest.fixture(scope="class")
    def float32_weights(self):
        return train_swarm_on_xor()

    @pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
    def test_half_precision_equals_float32(self, float32_weights, precision):
        assert_close(train_swarm_on_xor(precision=precision), float32_weights, atol=0, rtol=0)

    def test_gradient_scaler_equals_float32(self, float32_weights):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))  # as on a GPU
        assert_close(train_swarm_on_xor(plugins=plugin), float32_weights, atol=0, rtol=0)

    def test_double_precision_trains_in_float64(self):
        assert train_swarm_on_xor(precision="64")["network.neuron.weight"].dtype == torch.float64


@pytest.mark.parametrize("command", ["fit", "sweep"])
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("SingleBranch --optimizer SGD", ["SingleBranch", "SGD"]),
        ("DNM --model.method=swarm --optimizer Adam", ["DNM", "Adam"]),
        ("DNM --optimizer SGD --model.lr=0.001", ["model.lr", "SGD"]),
        ("SingleBranch --model.lr_decay=0.5", ["model.lr_decay", "swarm"]),
        ("DNM --model.method=swarm --model.lr=0.001", ["model.lr", "swarm"]),
        ("DNM --model.iterations=5", ["model.iterations", "model.method=swarm"]),
        ("DNM --model.start=uniform", ["model.start", "model.method=swarm"]),
    ],
)
def test_option_of_the_other_training_method_is_rejected(shared_cli, command, options, names):
    error = shared_cli.expect_error(command, "--data XOR --model", options)
    for name in names:
        assert name in error


def test_plain_trainer_rejects_a_swarm_option_of_a_gradient_dnm():
    with pytest.raises(InputError, match=r"model\.particles"):
        create_quiet_trainer(max_epochs=1).fit(DNM(particles=9), XOR())


def test_gradient_dnm_uses_the_optimizer_option(cli):
    (frozen_run,) = cli.run("fit", DNM_WITH_SGD, "--optimizer.lr=0")
    trained_run, _ = cli.run("sweep", DNM_WITH_SGD, "--optimizer.lr=0.1 --sweep.seeds=2")
    losses = [loss for _, loss in cli.get_history(frozen_run, "train/loss")]
    assert losses[-1] == pytest.approx(losses[0])
    assert trained_run["metrics"]["train/loss"] < losses[0] - 0.01


class TestCheckpointWithUnusedOption:
    @pytest.fixture(scope="class")
    def run(self, shared_cli):
        """A gradient DNM with a swarm option, as releases without the check stored it."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(DNM, "reject_unused_options", lambda model: None)
            options = "--model DNM --model.particles=9 --data XOR --trainer.max_epochs=1"
            (run,) = shared_cli.run("fit", options)
        return run

    def test_checkpoint_loads(self, shared_cli, run):
        path = shared_cli.get_artifact_path(run)
        assert DNM.load_from_checkpoint(path).hparams["particles"] == 9
        assert len(lightning_bio.load(path).predict(np.eye(2))) == 2

    def test_training_resumes(self, shared_cli, run):
        (resumed,) = shared_cli.run("fit --trainer.max_epochs=2 --ckpt_path", run["run_id"])
        assert [step for step, _ in shared_cli.get_history(resumed, "train/loss")] == [0, 1]


def test_search_over_branches_tests_its_winner(cli):
    search = {"space": {"model.branches": {"low": 1, "high": 4}}, "population": 3, "generations": 2}
    winner = cli.run("search", SMALL_SWARM, "--trainer.max_epochs=1", search=search)[0]
    assert "test/accuracy" in winner["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", [0, 0.02])
@pytest.mark.parametrize("class_count", [2, 3])
def test_swarm_error_kernel_equals_torch(smoothing, class_count):
    model = SingleBranch(smoothing=smoothing, input_shape=[3], num_classes=class_count)
    x = torch.rand(77, 3)
    labels = torch.randint(class_count, (77,))
    weight = torch.randn(2 * len(model.network.neuron.weight), 5, 3, 3, 2)
    threshold = weight * torch.rand_like(weight)
    errors = swarms.build_objective(model, x, labels)([weight, threshold])
    # The kernel takes only float32.
    torch_objective = swarms.build_objective(model, x.double(), labels)
    assert_close(errors, torch_objective([weight.double(), threshold.double()]).float())


@pytest.mark.slow
def test_swarm_objective_is_computed_in_bounded_chunks(monkeypatch):
    chunk_sizes = []
    compute_log_products = swarms.compute_log_products

    def record_chunk_size(*args):
        log_products = compute_log_products(*args)
        chunk_sizes.append(log_products.numel())
        return log_products

    monkeypatch.setattr(swarms, "compute_log_products", record_chunk_size)
    model = DNM(method="swarm", iterations=1, particles=200)
    create_quiet_trainer(max_epochs=1).fit(model, Spirals(points=5000, batch_size=5000))
    # Two evaluations of 200 particles with 3 branches, on 10,000 samples.
    assert sum(chunk_sizes) == 2 * 200 * 3 * 10_000
    assert max(chunk_sizes) <= 2**20
