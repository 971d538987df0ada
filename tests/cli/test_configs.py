"""Every packaged config is valid and trains, on small synthetic copies of its data."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from torchvision import datasets

from lightning_bio.api.options import parse_command
from lightning_bio.config.resolving import resolve_config
from lightning_bio.files import get_packaged_path, list_packaged_configs
from lightning_bio.jobs.members import plan_member
from lightning_bio.jobs.sweep import Sweep, plan_sweep
from lightning_bio.jobs.training import GroupSpec, train_group
from lightning_bio.tracking.run_log import Outcome, RunLog
from tests.support import write_cifar, write_idx, write_imdb

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("synthetic_data")]

ONE_STEP = [
    "--trainer.max_steps=1",
    "--trainer.limit_val_batches=1",
    "--trainer.limit_test_batches=1",
]


def list_configs(section):
    """Return the packaged configs that have the top-level `section`."""
    names = list_packaged_configs()
    return [
        name for name in names if section in yaml.safe_load(get_packaged_path(name).read_text())
    ]


SWEEP_CONFIGS = list_configs("sweep")
SEARCH_CONFIGS = list_configs("search")
FIT_CONFIGS = sorted({*list_configs("model")} - {*SWEEP_CONFIGS, *SEARCH_CONFIGS})
DEVICE_CONFIGS = sorted({*list_packaged_configs()} - {*list_configs("model")})


@pytest.fixture(scope="module")
def synthetic_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LIGHTNING_BIO_DATA", str(root))
        for name in ("MNIST", "FashionMNIST"):
            write_idx(root / name, train_count=6200)  # the configs validate on 6,000
        for source in (datasets.CIFAR10, datasets.CIFAR100):
            write_cifar(root, source, monkeypatch)
        write_imdb(root / "aclImdb_v1.tar.gz")
        (root / "dinos.txt").write_text("\n".join(f"Saurus{number}" for number in range(40)))
        yield


def assert_member_trains(member, test=False):
    run_log = RunLog("", Path(f"run-{member.key}"))
    (result,) = train_group(GroupSpec([member.config], [member.data_sizes], test=test), [run_log])
    assert result.outcome is Outcome.FINISHED, result
    assert run_log.latest_metrics["train/loss"] > 0


def reduce_grid(grid):
    """Return `grid` with all of its model classes, and the first value of each other option."""
    first_values = {option: values[:1] for option, values in grid.items()}
    if "model" in grid:
        return first_values | {"model": grid["model"]}
    return first_values


@pytest.mark.parametrize("name", FIT_CONFIGS)
def test_fit_config_trains(name):
    job = parse_command("fit", ["--config", name, *ONE_STEP])
    assert_member_trains(plan_member(resolve_config(job.fit), name))


@pytest.mark.parametrize("name", SWEEP_CONFIGS)
def test_sweep_config_is_valid_at_every_point_and_trains_each_model(name):
    job = parse_command("sweep", ["--config", name, "--seed_everything=0", *ONE_STEP])
    sweep = Sweep(**job.job_options)
    grids = sweep.grid if isinstance(sweep.grid, list) else [sweep.grid]
    assert plan_sweep(job.fit, replace(sweep, seeds=1))  # builds the model of every point
    for member in plan_sweep(job.fit, Sweep(list(map(reduce_grid, grids)))):
        assert_member_trains(member, sweep.test)


@pytest.mark.parametrize("name", SEARCH_CONFIGS)
def test_search_config_runs(cli, name):
    runs = cli.run(
        "search --config", name, "--search.generations=1 --search.population=2", *ONE_STEP
    )
    assert all(run["metrics"]["train/loss"] > 0 for run in runs)


@pytest.mark.parametrize("name", DEVICE_CONFIGS)
def test_device_config_combines_with_a_model(name):
    arguments = (
        f"--model MLP --data XOR --config {name} --trainer.accelerator=cpu --trainer.devices=1"
        " --trainer.num_nodes=1 --trainer.strategy=auto --trainer.sync_batchnorm=false"
    )
    job = parse_command("fit", [*arguments.split(), *ONE_STEP])
    assert_member_trains(plan_member(resolve_config(job.fit), name, is_whole_job=True))
