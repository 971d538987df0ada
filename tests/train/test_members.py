"""Each member has its own rows, scaling, random stream, optimizer state and stopping epoch."""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from lightning_bio.data import Digits
from lightning_bio.errors import InputError
from lightning_bio.models import MLP, MemberData, Population
from lightning_bio.train.engines.kernel import KernelEngine
from lightning_bio.train.engines.selection import EngineKind
from tests.support import create_fruit_table, create_quiet_trainer
from tests.train.sweeps import SMALL_DIGITS, build_early_stopping, train_network, train_sweep

# The learning rates and depths differ, so these members stop at different epochs.
STOPPING_GRID = [
    {"model.lr": [0.002], "model.hidden": [[9]]},
    {"model.lr": [0.1], "model.hidden": [[9], [5, 4]]},
]


@pytest.fixture(scope="module")
def table_options(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "fruit.csv"
    create_fruit_table().to_csv(path, index=False)
    return {"data": "Table", "data.path": str(path), "data.target": "kind", "data.batch_size": 32}


@pytest.fixture(scope="module")
def overfitting_options(table_options):
    """Options with which the validation loss soon rises. An epoch has 3 steps."""
    return {
        "model": "MLP",
        "model.activation": "tanh",
        "model.lr": 0.1,
        **table_options,
        "data.random_labels": 0.5,
        "trainer.max_epochs": 12,
    }


@pytest.fixture(scope="module")
def stopping_options(overfitting_options):
    return overfitting_options | {"trainer.callbacks": [build_early_stopping(patience=2)]}


@pytest.fixture(scope="module")
def fold_networks(table_options, tmp_path_factory):
    """Five folds of each of two splits."""
    options = {"model": "MLP", **table_options, "trainer.max_epochs": 1}
    return train_sweep(options, tmp_path_factory.mktemp("folds"), folds=5, seeds=2, vary_data=True)


def list_weights(networks):
    return [network.load_weights() for network in networks]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_options",
    [
        {"model": "GliaMLP", "model.theta": 1, "model.dropout": 0.3},
        {"model": "DENN", "model.hidden": [6], "model.branches": 2},
        {"model": "DNM"},
    ],
    ids=lambda options: options["model"],
)
def test_folds_train_as_one_population(compare_with_lightning, table_options, model_options):
    options = model_options | table_options | {"trainer.max_epochs": 2}
    for network in compare_with_lightning(options, folds=2, test=True):
        assert network.plan.member_count == 2
        assert network.plan.engine is EngineKind.KERNEL


@pytest.mark.slow
def test_folds_are_grouped_by_row_count(fold_networks):
    # Of 96 rows, one fold validates on 20 and four folds on 19.
    assert sorted(network.plan.member_count for network in fold_networks) == [2] * 2 + [8] * 8


@pytest.mark.slow
def test_each_checkpoint_has_the_scaling_of_its_fold(fold_networks):
    for network in fold_networks[::4]:
        expected_loss = pytest.approx(network.metrics["val/loss"], abs=1e-5)
        assert network.score_checkpoint()["val/loss"] == expected_loss


@pytest.mark.slow
def test_members_may_differ_in_depth_dropout_rate_and_split_at_once(compare_with_lightning):
    options = {"model": "MLP", **SMALL_DIGITS, "data.scaling": "feature", "trainer.max_epochs": 2}
    grid = [
        {"model.hidden": [[4]], "model.dropout": [0.1], "model.lr": [0.01]},
        {"model.hidden": [[9, 3]], "model.dropout": [0.5], "model.lr": [0.002]},
    ]
    for network in compare_with_lightning(options, grid=grid, seeds=2, vary_data=True):
        assert network.plan.member_count == 4
        assert network.plan.engine is EngineKind.KERNEL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "optimizer_options", "engine"),
    [
        ("SGD", {"optimizer.momentum": 0.9, "optimizer.weight_decay": 0.01}, EngineKind.KERNEL),
        ("Adam", {"optimizer.weight_decay": 0.01}, EngineKind.KERNEL),
        ("RMSprop", {"optimizer.momentum": 0.5}, EngineKind.TORCH),
        ("NAdam", {}, EngineKind.TORCH),
    ],
)
def test_elementwise_optimizer_trains_members_with_different_rates(
    compare_with_lightning, optimizer, optimizer_options, engine
):
    options = {"model": "MLP", **SMALL_DIGITS, "trainer.max_epochs": 2, "optimizer": optimizer}
    options |= {"optimizer.lr": 1, **optimizer_options}
    for network in compare_with_lightning(options, grid={"optimizer.lr": [0.002, 0.01]}):
        assert network.plan.member_count == 2
        assert network.plan.engine is engine
        assert (optimizer in network.plan.reason) == (engine is EngineKind.TORCH)


@pytest.mark.slow
def test_scheduler_trains_one_population_per_rate(compare_with_lightning):
    options = {"model": "MLP", **SMALL_DIGITS, "trainer.max_epochs": 2}
    options |= {"optimizer": "SGD", "lr_scheduler": "StepLR", "lr_scheduler.step_size": 1}
    for network in compare_with_lightning(options, grid={"optimizer.lr": [0.002, 0.01]}, seeds=2):
        assert network.plan.member_count == 2
        assert network.plan.engine is EngineKind.KERNEL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "sweep_options"),
    [
        pytest.param({}, {}, id="default"),
        pytest.param(
            {"model.dropout": 0.2},
            {"grid": [STOPPING_GRID[0], STOPPING_GRID[1] | {"data.seed": [1]}], "test": True},
            id="dropout and separate rows",
        ),
        pytest.param({"trainer.min_epochs": 6, "model.lr_decay": 0.5}, {}, id="min_epochs"),
        pytest.param(
            {"trainer.check_val_every_n_epoch": 2, "trainer.max_epochs": 13},
            {},
            id="check_val_every_n_epoch",
        ),
        pytest.param(
            {
                "trainer.max_steps": 20,
                "trainer.callbacks": [build_early_stopping(patience=2, min_delta=0.01)],
            },
            {},
            id="max_steps and min_delta",
        ),
        pytest.param(
            {"trainer.gradient_clip_val": 0.5, "trainer.precision": "64-true"},
            {},
            id="clipping in float64",
        ),
    ],
)
def test_each_member_stops_separately_with_its_best_weights(
    compare_with_lightning, stopping_options, options, sweep_options
):
    sweep_options = {"grid": STOPPING_GRID} | sweep_options
    options = stopping_options | {"trainer.max_epochs": 8} | options
    networks = compare_with_lightning(options, atol=1e-3, **sweep_options)
    assert len({len(network.get_history("train/loss")) for network in networks}) > 1
    for network in networks:
        best_loss = min(network.get_history("val/loss").values())
        assert network.plan.member_count == 3
        assert network.metrics["val/loss"] == pytest.approx(best_loss, abs=1e-5)
    restored_loss = networks[-1].score_checkpoint()["val/loss"]
    assert restored_loss == pytest.approx(networks[-1].metrics["val/loss"], abs=1e-5)


@pytest.mark.slow
def test_restacking_gives_the_weights_that_masking_does(stopping_options, monkeypatch):
    row_counts = []
    run_steps = KernelEngine.run_steps

    def count_rows(engine, epoch, rates):
        row_counts.append(len(engine.model.row_members))
        run_steps(engine, epoch, rates)

    monkeypatch.setattr(KernelEngine, "run_steps", count_rows)
    options = stopping_options | {"model.dropout": 0.2}
    masked = train_sweep(options, grid=STOPPING_GRID)
    assert set(row_counts) == {3}
    masked_row_count = sum(row_counts)

    row_counts.clear()
    monkeypatch.setattr("lightning_bio.train.population._RESTACK_COST_PER_MEMBER", 0)
    restacked = train_sweep(options, grid=STOPPING_GRID)
    epoch_count = sum(network.load_checkpoint()["epoch"] for network in restacked)
    # An epoch takes two calls, since its last batch is smaller.
    assert sum(row_counts) == 2 * epoch_count < masked_row_count
    assert_close(list_weights(restacked), list_weights(masked), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("epoch_count", [2, 6, 9])
def test_resumed_population_equals_an_uninterrupted_one(
    stopping_options, expect_interruption, epoch_count
):
    options = stopping_options | {"model.dropout": 0.2}
    sweep_options = {"grid": STOPPING_GRID, "folds": 2}
    expected = train_sweep(options, **sweep_options)
    with expect_interruption(epoch_count):
        train_sweep(options, "interrupted", **sweep_options)
    assert list(Path("interrupted").glob("*/checkpoints/group-*.ckpt"))
    resumed = train_sweep(options, "interrupted", **sweep_options)
    assert_close(list_weights(resumed), list_weights(expected), atol=0, rtol=0)
    for network, reference in zip(resumed, expected, strict=True):
        assert network.get_history("val/loss") == reference.get_history("val/loss")


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [1, 2])
def test_further_training_continues_from_the_last_weights(overfitting_options, member_count):
    callbacks = [build_early_stopping(patience=50)]
    options = overfitting_options | {"model.dropout": 0.2, "trainer.callbacks": callbacks}
    options["data.batch_size"] = 16
    short, *_ = train_sweep(options | {"trainer.max_epochs": 8}, "runs", seeds=member_count)
    assert short.load_checkpoint()["callbacks"]["BestWeights"]["last"]
    (continued,) = train_sweep(options, "runs")
    expected = train_network(options)
    assert_close(continued.load_weights(), expected.load_weights(), atol=1e-4, rtol=0)
    for metric in ("train/loss", "val/loss"):
        expected_history = pytest.approx(expected.get_history(metric), abs=1e-4)
        assert continued.get_history(metric) == expected_history


@pytest.mark.parametrize("change", ["--trainer.callbacks.patience=50", "--trainer.callbacks=[]"])
def test_stopped_run_continues_under_new_stopping_options(
    cli, overfitting_options, stopping_options, change
):
    stopped = train_network(stopping_options)
    assert len(stopped.get_history("train/loss")) < 10
    shutil.copy(stopped.checkpoint_path, "stopped.ckpt")
    (continued,) = cli.run("fit --ckpt_path stopped.ckpt", change)
    expected_loss = train_network(overfitting_options).metrics["train/loss"]
    assert continued["metrics"]["train/loss"] == pytest.approx(expected_loss, abs=1e-4)


@pytest.mark.slow
def test_early_stopping_added_on_resumption_can_select_the_resumed_weights(
    overfitting_options, stopping_options
):
    (short,) = train_sweep(overfitting_options | {"trainer.max_epochs": 2}, "runs")
    (continued,) = train_sweep(stopping_options, "runs")
    assert continued.metrics["val/loss"] <= short.metrics["val/loss"] + 1e-6


def test_early_stopping_on_accuracy_rejects_mode_min(cli):
    trainer = {"callbacks": [build_early_stopping("val/accuracy")]}
    message = cli.expect_error("fit --model=MLP --data=Digits", trainer=trainer)
    assert "val/accuracy" in message
    assert "mode to max" in message


@pytest.mark.slow
def test_early_stopping_on_accuracy_accepts_mode_max():
    callbacks = [build_early_stopping("val/accuracy", mode="max")]
    options = {"model": "MLP", **SMALL_DIGITS, "trainer.max_epochs": 2}
    network = train_network(options | {"trainer.callbacks": callbacks})
    assert network.result.tags["selected_on"] == "val/accuracy"


def test_member_data_rejects_an_overridden_hook():
    class HookedDigits(Digits):
        def on_after_batch_transfer(self, batch, dataloader_idx): ...

    with pytest.raises(InputError, match="on_after_batch_transfer of HookedDigits"):
        MemberData([Digits(), HookedDigits()])


def test_member_data_must_have_one_data_module_per_member():
    population = Population([MLP(input_shape=[64], num_classes=10)])
    with pytest.raises(InputError, match=r"\b1\b.*\b2\b"):
        create_quiet_trainer(max_epochs=1).fit(population, datamodule=MemberData([Digits()] * 2))


def test_validating_a_stopped_fold_member_reproduces_its_run(cli, stopping_options):
    options = dict(stopping_options)
    trainer = {"callbacks": options.pop("trainer.callbacks")}
    args = [f"--{name}={value}" for name, value in options.items()]
    *_, run = cli.run("sweep --sweep.folds=2", *args, trainer=trainer)
    (validation,) = cli.run("validate --ckpt_path", run["run_id"])
    assert validation["run_id"] == run["run_id"]
    assert validation["metrics"]["val/loss"] == pytest.approx(run["metrics"]["val/loss"], rel=1e-4)
