"""Planning a sweep's members and groups, and the `sweep` command."""

import pytest
import torch

from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError
from lightning_bio.jobs.members import group_members
from lightning_bio.jobs.sweep import Sweep, plan_sweep
from tests.jobs.support import XOR_SWEEP, assert_equal_weights, load_checkpoint
from tests.support import build_spec

GLIA_SWEEP = "sweep --model GliaMLP --data XOR --data.points=20 --data.noise=0.2"
GRID = {"model.hidden": [[4], [7, 3]], "model.lr": [0.001, 0.02]}
EARLY_STOPPING = build_spec("lightning.pytorch.callbacks.EarlyStopping", monitor="val/loss")


def plan_members(sweep, seed=0, **trainer):
    config = {"model": "GliaMLP", "data": "Digits", "trainer": trainer, "seed_everything": seed}
    return plan_sweep(resolve_config(config), sweep)


def list_groups(members):
    """Return the sorted member indices of each group that `members` form."""
    return sorted(sorted(group.members) for group in group_members(members))


@pytest.mark.slow
class TestGrouping:
    def test_widths_depths_rates_and_glia_share_a_group(self):
        members = plan_members(Sweep({**GRID, "model.glia": [0, 5]}))
        assert list_groups(members) == [list(range(8))]

    def test_vary_data_gives_each_seed_its_split_in_one_group(self):
        members = plan_members(Sweep({"model.glia": [0, 1]}, seeds=2, vary_data=True), seed=3)
        assert [member.config["data"]["init_args"]["seed"] for member in members] == [3, 3, 4, 4]
        assert [member.tags["setting"] for member in members] == ["glia=0", "glia=1"] * 2
        assert list_groups(members) == [[0, 1, 2, 3]]

    @pytest.mark.parametrize(
        "grid", [{"data.batch_size": [8, 16]}, {"model.activation": ["relu", "tanh"]}]
    )
    def test_incompatible_options_form_separate_groups(self, grid):
        members = plan_members(Sweep({**grid, "model.glia": [0, 1]}))
        assert list_groups(members) == [[0, 1], [2, 3]]

    @pytest.mark.parametrize(
        ("trainer", "expected"), [({}, [[0, 1]]), ({"min_steps": 3}, [[0], [1]])]
    )
    def test_early_stopping_shares_a_group_unless_min_steps_is_set(self, trainer, expected):
        members = plan_members(Sweep({"model.glia": [0, 1]}), callbacks=[EARLY_STOPPING], **trainer)
        assert list_groups(members) == expected

    def test_group_size_is_limited_by_unshared_inputs(self, monkeypatch):
        monkeypatch.setattr("lightning_bio.train.grouping._MAX_INPUT_BYTES", 800_000)
        grid = {"data.seed": [0, 1, 2, 3], "data.scaling": ["feature"]}  # 368 kB each
        assert list_groups(plan_members(Sweep(grid))) == [[0, 1], [2, 3]]

    def test_group_size_is_limited_by_padding(self):
        members = plan_members(Sweep({"model.hidden": [[4, 4], [1000, 1000], [5, 5]]}))
        assert list_groups(members) == [[0, 2], [1]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seeds": 0}, "sweep.seeds"),
        ({"seeds": 10**9}, "100,000"),
        ({"grid": {"model.glia": []}}, "model.glia"),
        ({"grid": {"model.theta": [0.5, 7]}}, "theta"),
        ({"grid": {"model.colour": [1]}}, "model.colour"),
        ({"grid": {"lr": [1]}}, r"\blr\b"),
        ({"grid": {"data.seed": [0, 1]}, "vary_data": True}, "vary_data"),
    ],
)
def test_invalid_sweep_option_is_named(options, expected):
    with pytest.raises(InputError, match=expected):
        plan_members(Sweep(**options))


def test_invalid_member_is_rejected_before_any_run_starts(cli):
    assert "theta" in cli.expect_error(GLIA_SWEEP, sweep={"grid": {"model.theta": [0.5, 7]}})


def test_overriding_a_class_keeps_explicit_options_but_not_defaults():
    config = {"data": {"class_path": "Digits", "init_args": {"seed": 5}}}
    options = resolve_config(config, {"data": "MNIST"})["data"]["init_args"]
    assert options["batch_size"] == 128
    assert options["seed"] == 5


class TestMemberEqualsFit:
    @pytest.fixture(scope="class")
    def sweep_runs(self, shared_cli):
        options = "--trainer.max_epochs=2 --model.lr_decay=0.5"
        runs = shared_cli.run(GLIA_SWEEP, options, sweep={"grid": GRID, "seeds": [3, 8]})
        assert len(runs) == 8
        return runs

    @pytest.fixture(scope="class", params=[2, 5])
    def run_pair(self, request, shared_cli, sweep_runs):
        """A member's run, and that of a `fit` of its config."""
        member = sweep_runs[request.param]
        (fit,) = shared_cli.run("fit --config", shared_cli.get_artifact_path(member, "config.yaml"))
        return member, fit

    def test_params_metrics_and_weights(self, shared_cli, run_pair):
        member, fit = run_pair
        assert member["params"] == fit["params"]
        assert member["metrics"] == pytest.approx(fit["metrics"], abs=1e-5)
        assert_equal_weights(shared_cli, [member], [fit], tolerance=1e-5)
        expected_hparams = load_checkpoint(shared_cli, fit)["hyper_parameters"]
        assert load_checkpoint(shared_cli, member)["hyper_parameters"] == expected_hparams

    def test_weights_after_further_training(self, shared_cli, run_pair):
        member, fit = run_pair
        command = "fit --trainer.max_epochs=3 --ckpt_path"
        actual = shared_cli.run(command, member["run_id"])
        expected = shared_cli.run(command, fit["run_id"])
        assert_equal_weights(shared_cli, actual, expected, tolerance=1e-5)


def test_list_of_grids_prints_one_row_per_setting(cli):
    sweep = {"grid": [{"model": ["MLP"]}, {"model.glia": [0, 2]}], "seeds": 2, "test": True}
    command = "sweep --model GliaMLP --data Digits --trainer.max_epochs=2"
    lines = cli.invoke(command, sweep=sweep).stdout.splitlines()
    header, _, mlp_row, no_glia_row, glia_row = (line.split() for line in lines[1:6])
    assert "test/accuracy" in header
    assert mlp_row[0] == "model=MLP"
    assert mlp_row[1:] == no_glia_row[1:] != glia_row[1:]


def test_member_with_dropout_equals_its_fit(cli):
    layers = [
        build_spec("Flatten"),
        build_spec("Dropout"),
        build_spec("LazyLinear", out_features=2),
    ]
    model = build_spec("lightning_bio.models.Classifier", network=layers)
    command = "sweep --data XOR --data.points=40 --trainer.max_epochs=1 --sweep.seeds=2"
    _, member = cli.run(command, model=model)
    fit_runs = cli.run("fit --config", cli.get_artifact_path(member, "config.yaml"))
    assert_equal_weights(cli, [member], fit_runs, tolerance=1e-6)


def test_failed_member_sets_the_exit_code_and_the_others_finish(cli):
    sweep = {"grid": {"model.hidden": [[20], [4]]}}
    result = cli.invoke(XOR_SWEEP, "--model tests.support.FailingMLP --json", sweep=sweep)
    assert result.exit_code == 1
    assert "too wide" in result.stderr
    assert [cli.get_run(run).info.status for run in result.runs] == ["FAILED", "FINISHED"]


def test_mnist_accuracy_matches_an_independent_implementation(cli, find_real_data):
    find_real_data("MNIST")
    command = (
        "sweep --model GliaMLP --model.hidden=[15] --model.activation=sigmoid --model.lr=0.001"
        " --data MNIST --data.val_size=0 --trainer.max_epochs=1"
    )
    grid = [{"model.glia": [0, 1, 13]}, {"model.coupling": ["input"]}]
    runs = cli.run(command, sweep={"grid": grid, "seeds": 8, "test": True, "vary_data": False})
    accuracies = torch.tensor([run["metrics"]["test/accuracy"] for run in runs])
    means = accuracies.view(4, 8).mean(1).tolist()
    assert means == pytest.approx([0.864, 0.881, 0.875, 0.868], abs=0.015)
