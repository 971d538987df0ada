"""The `reproduce` command, on tiny data and with one epoch of one seed."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torchvision import datasets

from lightning_bio.analysis import figures
from lightning_bio.reproduce.protocol import evaluate_claim
from lightning_bio.reproduce.reproduction import PAPERS, Reproduction
from tests.support import write_idx, write_imdb

pytestmark = pytest.mark.usefixtures("tiny_papers")

# The claims need only two of the MLPs' widths, and two of the glia counts.
REQUIRED_SETTING_PREFIXES = {"MLP": ("5 ", "10 "), "ratio": ("plain", "1 ", "10 ")}


def shrink_experiment(experiment):
    """Return `experiment` with few settings, one seed and one epoch. Only one is tuned."""
    overrides = {**experiment.overrides, "trainer.max_epochs": 1}
    if "MNIST" in experiment.data_name:
        overrides["data.val_size"] = 10
    if "noise" in experiment.name:
        overrides["data.size"] = 60
    if experiment.name in ("XOR", "spirals"):
        overrides |= {"model.particles": 5, "model.iterations": 2}
    if experiment.is_search:
        space = overrides["search.space"]
        overrides["search.space"] = {name: space[name] for name in ("model.glia", "model.lr")}
        overrides["model.hidden"] = [5]
        overrides |= {"search.population": 2, "search.generations": 1}
    prefixes = REQUIRED_SETTING_PREFIXES.get(experiment.name.split()[0], "")
    settings = {
        name: options for name, options in experiment.settings.items() if name.startswith(prefixes)
    }
    tuning_metric = experiment.tuning_metric if experiment.name == "noise, width 64" else None
    return replace(
        experiment,
        overrides=overrides,
        settings=settings,
        seed_count=1,
        tuning_metric=tuning_metric,
    )


def shrink_claim(claim):
    """Return `claim` with all its checks, but at most one control."""
    checks = [check for check in claim.checks if not check.is_control]
    controls = [check for check in claim.checks if check.is_control]
    return replace(claim, checks=checks + controls[:1])


def shrink_paper(paper):
    """Return `paper` with tiny experiments, and with small figures, which are slow to render."""

    def iterate_experiments(scale):
        for experiment in paper.iterate_experiments(scale):
            if "width 128" not in experiment.name:
                yield shrink_experiment(experiment)

    return replace(
        paper,
        iterate_experiments=iterate_experiments,
        iterate_claims=lambda parts: map(shrink_claim, paper.iterate_claims(parts)),
        iterate_panels=lambda parts: islice(paper.iterate_panels(parts), 1),
    )


@pytest.fixture(scope="module")
def tiny_papers(tmp_path_factory):
    """Shrink every paper, and provide tiny versions of all data sets except CIFAR."""
    root = tmp_path_factory.mktemp("data")
    for name in ("MNIST", "FashionMNIST"):
        write_idx(root / name)
    write_imdb(root / "aclImdb_v1.tar.gz")
    (root / "dinos.txt").write_text("\n".join(f"Saurus{number}" for number in range(40)))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LIGHTNING_BIO_DATA", str(root))
        monkeypatch.setitem(figures._STYLE, "savefig.dpi", 30)
        for source in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(source, "url", (root / "absent" / source.filename).as_uri())
        for name, paper in PAPERS.items():
            monkeypatch.setitem(PAPERS, name, shrink_paper(paper))
        yield


def write_sample(path, seed=0, targets=None):
    images = np.random.default_rng(seed).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    np.savez(path, x=images, y=np.arange(200) % 10 if targets is None else targets)


class TestAllPapers:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, shared_cli, tiny_papers):
        write_sample(shared_cli.directory / "sample.npz")
        result = shared_cli.invoke("reproduce all --workers=1 --sample cifar-10=sample.npz")
        assert result.exit_code == 0, result.stderr
        return result

    @pytest.fixture(scope="class")
    @classmethod
    def output_directory(cls, shared_cli, result):
        return shared_cli.directory / "reproduction"

    @pytest.fixture
    def claims(self, output_directory):
        table = pd.concat(map(pd.read_csv, sorted(output_directory.glob("*/claims.csv"))))
        return table.set_index(table["claim"].str[:2])

    def test_every_claim_gets_verdict(self, claims):
        assert " ".join(claims.index) == "D1 D2 D3 D4 D5 G1 G2 G3 G4 G5 S1 S2"
        # One epoch is too short for D1 to D5, and the glia networks do not beat a constant
        # prediction on these data. One seed is too few for S1 and S2.
        assert list(claims["verdict"]) == ["not tested at this scale"] * 10 + ["inconclusive"] * 2

    def test_missing_data_and_estimates_are_printed_before_verdicts(self, result):
        introduction = result.stdout[: result.stdout.index("D1.")]
        assert "--sample CIFAR100=FILE" in introduction
        for paper in PAPERS.values():
            assert paper.title in introduction

    def test_report_names_missing_and_sampled_data(self, claims, output_directory):
        assert claims["data"]["D1"] == "no CIFAR100; a sample of CIFAR10"
        page = (output_directory / "denn-quick/index.html").read_text()
        assert "CIFAR-10, width 64 (sample)" in page

    @pytest.mark.usefixtures("result")
    def test_each_paper_has_run_with_verdict_tags(self, shared_cli):
        all_tags = [run.data.tags for run in shared_cli.list_runs()]
        verdicts = [tags.get("claim.D1") for tags in all_tags if tags.get("kind") == "reproduce"]
        assert verdicts == ["not tested at this scale", None, None]

    @pytest.mark.parametrize(
        ("command", "file_name"),
        [
            ("sweep", "MLP_on_MNIST.yaml"),
            ("search", "evolution_on_MNIST_the_paper_s_GA_seed_0.yaml"),
        ],
    )
    def test_saved_config_reuses_its_job(self, shared_cli, output_directory, command, file_name):
        run_count = len(shared_cli.list_runs())
        shared_cli.run(command, "--config", output_directory / "glia-quick/configs" / file_name)
        assert len(shared_cli.list_runs()) == run_count

    @pytest.mark.usefixtures("result")
    def test_repeated_command_creates_no_runs(self, shared_cli):
        run_count = len(shared_cli.list_runs())
        assert len(shared_cli.run("reproduce single-branch --workers=1")) == 7
        assert len(shared_cli.list_runs()) == run_count

    def test_swarm_table_has_no_learning_rate(self, output_directory):
        table = pd.read_csv(output_directory / "single-branch-quick/parts/spirals.csv")
        assert "learning rate" not in table


def run_parts(paper, scale, part_filter, **samples):
    """Run the parts that match `part_filter`, and return the claims' results by code."""
    reproduction = Reproduction(paper, scale, samples, Path(), {"workers": 1}, [part_filter])
    for part in reproduction.runnable_parts:
        reproduction.runner.run_part(part)
    claims = reproduction.paper.iterate_claims(reproduction.parts)
    return {claim.code: evaluate_claim(claim) for claim in claims}


def test_verdicts_include_parts_of_earlier_commands(cli):
    cli.run("reproduce single-branch --workers=1 --part xor --output .")
    verdicts = pd.read_csv("single-branch-quick/claims.csv")["verdict"]
    assert list(verdicts) == ["inconclusive", "not run yet"]
    results = run_parts("single-branch", "quick", "spirals")
    assert [result.verdict for result in results.values()] == ["inconclusive", "inconclusive"]


@pytest.mark.parametrize("part_filter", ["xor", "spirals"], ids=["read", "overwritten"])
def test_foreign_part_table_is_rejected(cli, part_filter):
    path = Path("reproduction/single-branch-quick/parts/spirals.csv")
    path.parent.mkdir(parents=True)
    path.write_text("seed\n0\n")
    assert "spirals.csv" in cli.expect_error("reproduce single-branch --part", part_filter)


def test_modified_part_table_is_not_overwritten(cli):
    run_parts("single-branch", "quick", "xor")
    Path("single-branch-quick/parts/xor.csv").write_text("seed\n0\n")
    assert "xor.csv" in cli.expect_error("reproduce single-branch --part xor --output .")


def test_unknown_part_error_lists_experiments(cli):
    assert "XOR; spirals" in cli.expect_error("reproduce single-branch --part spiral")


@pytest.mark.usefixtures("cli")
def test_tables_of_different_samples_are_not_mixed(capsys):
    def list_completed_widths(part_filter, **samples):
        """Run `part_filter`, and return the widths with results and whether a table was ignored."""
        reproduction = Reproduction("denn", "long", samples, Path(), {"workers": 1}, [part_filter])
        for part in reproduction.runnable_parts:
            reproduction.runner.run_part(part)
        parts = reproduction.parts
        widths = [width for width in (64, 256) if not parts[f"{prefix} {width}"].table.empty]
        return widths, "shuffled_cifar_10_width_64.csv" in "".join(capsys.readouterr())

    prefix = "shuffled CIFAR-10, width"
    # Both samples are smaller than the fifth of CIFAR that this scale trains on.
    write_sample("a.npz")
    write_sample("b.npz", seed=1)
    assert list_completed_widths(f"{prefix} 64", CIFAR10=Path("a.npz")) == ([64], False)
    assert list_completed_widths(f"{prefix} 256", CIFAR10=Path("b.npz")) == ([256], True)
    # Without a sample, the newest table determines the data.
    assert list_completed_widths("shuffled Fashion-MNIST, width 256") == ([256], True)
    assert list_completed_widths(f"{prefix} 64", CIFAR10=Path("b.npz")) == ([64, 256], False)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("IMDB=a", "SET=FILE"),
        ("MNIST=absent.npz", "absent.npz"),
        ("CIFAR10=names.txt", "names.txt"),
        ("CIFAR10=regression.npz", "classes"),
    ],
)
def test_invalid_sample_is_rejected_before_any_run(cli, sample, expected):
    Path("names.txt").write_text("Saurus\n")
    write_sample("regression.npz", targets=np.linspace(0, 1, 200))
    assert expected in cli.expect_error("reproduce denn --sample", sample)
