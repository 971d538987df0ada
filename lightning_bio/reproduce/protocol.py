"""A paper's reproduction: its experiments, their results, and the rule that judges its claims."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import yaml

from lightning_bio.analysis.statistics import (
    MIN_PAIRS,
    SIGNIFICANCE_LEVEL,
    Flaw,
    Pair,
    PairResult,
    VerdictBlocker,
    compare_pairs,
)
from lightning_bio.errors import InputError
from lightning_bio.files import get_packaged_path
from lightning_bio.plain_config import Config, Overrides

Scale = Literal["quick", "hour", "long", "paper"]

# Columns of an experiment's table.
TUNING_SCORE = "tuning score"
GLIA_PERCENTAGE = "neurons with glia, %"
CONSTANT_ACCURACY = "constant/test/accuracy"
NO_SAMPLE = "False"
"""The value of the column `sample` for the paper's own data."""

CLAIM_RULE = (
    "Each check is a difference, paired by seed, and is judged as models are in compare. It is for"
    f" or against the claim if a t-test over at least {MIN_PAIRS} seeds has p <"
    f" {SIGNIFICANCE_LEVEL} after Holm's correction over the claim's checks, equivalent if its 90%"
    " interval lies within the margin, and otherwise unclear. A claim holds if all its checks are"
    " for it. If some are against it or equivalent, it is mixed when others are for it, and fails"
    " when none is. Otherwise it is inconclusive. Controls are corrected among themselves, and do"
    " not decide. Intervals are 95% and not corrected."
)
_NOT_TESTED = "not tested"
_TOO_SHORT = "not tested at this scale"
_NOT_RUN = "not run yet"
_SIDES = {
    "better": "for",
    "worse": "against",
    "equivalent": "equivalent",
    "inconclusive": "unclear",
}


@dataclass(frozen=True)
class PaperExperiment:
    """Several settings of a packaged config, each trained with the same seeds.

    Attributes:
        name: Unique within its paper.
        config_name: The path of the packaged config under `configs/`, without the extension.
        overrides: The overrides that all settings share, which set the scale.
        settings: The overrides of each setting, by name. In a search they may change `search` too.
        seed_count: The number of seeds of each setting.
        tuning_metric: The metric by which a setting that has no learning rate is tuned.
        tuning_seed_count: The number of further seeds that are used for tuning.
        initial_learning_rates: The learning rates that tuning tries first.
        candidates: For some settings, alternative overrides of which tuning selects the best.
        learning_rate_option: The option that is the learning rate.
        vary_data: Whether each seed has its own split and order of batches. If the seeds shared
            them, the noise of the last batches would look like an effect.
    """

    name: str
    config_name: str
    overrides: Overrides
    settings: Mapping[str, Overrides]
    seed_count: int
    tuning_metric: str | None = None
    tuning_seed_count: int = 1
    initial_learning_rates: Sequence[float] = (1e-3, 3e-3, 1e-2)
    candidates: Mapping[str, Sequence[Overrides]] = field(default_factory=dict)
    learning_rate_option: str = "model.lr"
    vary_data: bool = True

    @property
    def config(self) -> Config:
        return apply_overrides(load_packaged_config(self.config_name), self.overrides)

    @property
    def fit_config(self) -> Config:
        """The config of one network."""
        sections = self.config.items()
        return {name: section for name, section in sections if name not in ("sweep", "search")}

    @property
    def is_search(self) -> bool:
        return "search" in self.config

    @property
    def data_name(self) -> str:
        return _expand_spec(self.config["data"])["class_path"]

    @property
    def tuned_settings(self) -> list[str]:
        if not self.tuning_metric:
            return []
        return [
            name
            for name, setting in self.settings.items()
            if self.learning_rate_option not in setting
        ]

    def build_seed_overrides(self, seed: int) -> Overrides:
        if self.vary_data:
            return {"seed_everything": seed, "data.seed": seed}
        return {"seed_everything": seed}


@dataclass
class ExperimentPart:
    """An `experiment` on particular data, with its results.

    Attributes:
        data_name: The data set that the paper used.
        sample_digest: The checksum of the file that replaces that data set, or "".
        is_data_missing: Whether the data set could not be read or downloaded.
        table: A row for each network; empty until the experiment has run.
    """

    experiment: PaperExperiment
    data_name: str
    sample_digest: str = ""
    is_data_missing: bool = False
    table: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["setting", "seed"]))

    @property
    def title(self) -> str:
        return f"{self.experiment.name} (sample)" if self.sample_digest else self.experiment.name

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "_", self.experiment.name).lower() + ".csv"

    def load_table(self, directory: Path) -> None:
        """Read the table that an earlier command wrote to `directory`, if there is one."""
        path = directory / self.file_name
        if not path.is_file():
            return
        experiment = self.experiment
        try:
            table = pd.read_csv(path, dtype={"setting": str, "sample": str})
            table = table[table["setting"].isin([*experiment.settings])]
            rows = sorted(zip(table["setting"], table["seed"], strict=True))
            (sample_digest,) = set(table["sample"])
            epoch_counts = set(table["epochs"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is corrupt; delete it, and run its part again") from error
        expected_rows = sorted(product(experiment.settings, range(experiment.seed_count)))
        expected_epochs = experiment.config.get("trainer", {}).get("max_epochs")
        if rows != expected_rows or (expected_epochs and epoch_counts != {expected_epochs}):
            raise InputError(
                f"{path} has other settings, seeds or epochs than {experiment.name} at this scale;"
                " delete it, and run its part again"
            )
        self.table = table
        self.sample_digest = "" if sample_digest == NO_SAMPLE else sample_digest

    def get_scores(self, setting: str, column: str) -> pd.Series:
        """Return `column` by seed, with NaN where a run did not finish. Accuracy is in percent."""
        # A report calls this thousands of times, and masking a DataFrame copies every column.
        mask = (self.table["setting"] == setting).to_numpy()
        seeds = pd.Index(self.table["seed"].to_numpy()[mask], name="seed")
        if column not in self.table:
            return pd.Series(np.nan, seeds)
        factor = 100 if column.endswith("accuracy") else 1
        return pd.Series(factor * self.table[column].to_numpy(dtype=float)[mask], seeds)

    def select_best_setting(self, settings: Sequence[str]) -> str:
        """Return the best of `settings` on the tuning seeds, which no check uses."""
        return max(settings, key=lambda setting: self.get_scores(setting, TUNING_SCORE).sum())


PartsByName = Mapping[str, ExperimentPart]
"""A paper's parts, by the names of their experiments."""


@dataclass(frozen=True)
class ClaimCheck:
    """A paired difference for each seed, which is above 0 if the claim is right.

    Attributes:
        label: Names the two scores that are subtracted.
        sources: The parts whose results it needs.
        differences: Indexed by seed. If it expects "most seeds", whether each seed succeeded.
        unit: The unit of `differences`.
        margin: The largest difference that is negligible.
        is_control: Whether it only helps to interpret the verdict, and does not decide it.
        expectation: What the claim predicts of `differences`.
        has_converged: Whether the networks trained long enough for the check to be meaningful.
    """

    label: str
    sources: Sequence[ExperimentPart]
    differences: pd.Series
    unit: str
    margin: float = 1.0
    is_control: bool = False
    expectation: Literal["above 0", "not 0", "most seeds"] = "above 0"
    has_converged: bool = True


@dataclass(frozen=True)
class PaperClaim:
    """A claim of a paper, with the checks that test it.

    Attributes:
        code: Its short name, such as "G1".
        section: The sections of the paper that make the `statement`.
        assumptions: The choices of ours that the checks need, where the paper's are unknown.
    """

    code: str
    statement: str
    section: str
    checks: Sequence[ClaimCheck]
    assumptions: str = ""


ScoresByX = dict[int | str | None, pd.Series]
"""A series' scores by seed at each x-axis value. The only key is None if they depend on none."""


@dataclass(frozen=True)
class FigurePanel:
    """A panel of a paper's figure, with its `series` by name."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, ScoresByX]


@dataclass(frozen=True)
class Paper:
    """A paper's experiments, claims and figures. `scales` describes each scale in a sentence."""

    title: str
    scales: Mapping[Scale, str]
    iterate_experiments: Callable[[Scale], Iterator[PaperExperiment]]
    iterate_claims: Callable[[PartsByName], Iterator[PaperClaim]]
    iterate_panels: Callable[[PartsByName], Iterator[FigurePanel]]


@dataclass(frozen=True)
class CheckResult:
    """The result of a `check`.

    Attributes:
        statistics: The test's result, or None if the check has no runs.
        side: "for" or "against" the claim, "equivalent", "unclear", or why it was not tested.
    """

    check: ClaimCheck
    statistics: PairResult | None
    side: str


@dataclass(frozen=True)
class ClaimResult:
    """The results of the checks of a `claim`, and the verdict that follows by `CLAIM_RULE`."""

    claim: PaperClaim
    check_results: list[CheckResult]

    @property
    def verdict(self) -> str:
        """The claim's verdict, combined from its checks other than the controls."""
        sides = {result.side for result in self.check_results if not result.check.is_control}
        if sides == {_NOT_TESTED}:
            return _NOT_TESTED
        if not sides or _TOO_SHORT in sides:
            return _TOO_SHORT
        if _NOT_RUN in sides:
            return _NOT_RUN
        if sides & {"against", "equivalent"}:
            return "mixed" if "for" in sides else "fails"
        if "unclear" in sides:
            return "inconclusive"
        return "attainable" if self.claim.assumptions else "holds"

    @property
    def caveat(self) -> str:
        """The data that the verdict lacks or has only a sample of, and any assumptions of ours."""
        checks = [check for check in self.claim.checks if not check.is_control]
        parts = [part for check in checks for part in check.sources]
        caveats = []
        if missing := {part.data_name for part in parts if part.is_data_missing}:
            caveats.append(f"no {' or '.join(sorted(missing))}")
        if sampled := {part.data_name for part in parts if part.sample_digest}:
            caveats.append(f"a sample of {' and '.join(sorted(sampled))}")
        if self.claim.assumptions:
            caveats.append(self.claim.assumptions)
        return "; ".join(caveats)

    def format_side_counts(self, *, controls: bool) -> str:
        """Count the `controls`, or else the other checks, by side, as in "4 for, 1 unclear"."""
        sides = [
            result.side for result in self.check_results if result.check.is_control == controls
        ]
        order = (*_SIDES.values(), _TOO_SHORT, _NOT_RUN, _NOT_TESTED)
        return ", ".join(f"{sides.count(side)} {side}" for side in order if side in sides)


def evaluate_claim(claim: PaperClaim) -> ClaimResult:
    """Test the checks of `claim`. Controls, and binomial tests, are separate Holm families."""
    results: dict[str, CheckResult] = {}
    families: dict[tuple[bool, bool], list[ClaimCheck]] = {}
    for check in claim.checks:
        if any(part.is_data_missing for part in check.sources):
            results[check.label] = CheckResult(check, None, _NOT_TESTED)
        elif any(part.table.empty for part in check.sources):
            results[check.label] = CheckResult(check, None, _NOT_RUN)
        else:
            family_key = (check.is_control, check.expectation == "most seeds")
            families.setdefault(family_key, []).append(check)
    for checks in families.values():
        pair_results = compare_pairs(list(map(_build_pair, checks)))
        for check, statistics in zip(checks, pair_results, strict=True):
            side = _SIDES[statistics.verdict]
            if not check.has_converged:
                side = _TOO_SHORT
            elif side == "against" and check.expectation == "not 0":
                side = "for"
            results[check.label] = CheckResult(check, statistics, side)
    return ClaimResult(claim, [results[check.label] for check in claim.checks])


def _build_pair(check: ClaimCheck) -> Pair:
    """Return the pair that tests `check`.

    All seeds are scored on one fixed set, so the seeds are the independent units.
    """
    differences = check.differences.dropna().to_numpy(dtype=float)
    if check.expectation == "most seeds":
        return Pair(differences, method="binomial")
    blockers: tuple[VerdictBlocker, ...] = ()
    if not check.has_converged:
        blockers = (VerdictBlocker(Flaw.STILL_IMPROVING, check.label),)
    elif check.differences.isna().any():
        blockers = (VerdictBlocker(Flaw.NOT_FINISHED, check.label, "diverged"),)
    return Pair(differences, margin=check.margin, blockers=blockers)


def load_packaged_config(name: str) -> Config:
    """Return a copy of the config `name`, such as "glia/search_mnist", in `configs/`."""
    return deepcopy(_read_packaged_config(name))


@cache
def _read_packaged_config(name: str) -> Config:
    return yaml.safe_load(get_packaged_path(f"configs/{name}.yaml").read_text(encoding="utf-8"))


def apply_overrides(config: Config, overrides: Overrides) -> Config:
    """Return a copy of `config` with `overrides` applied, and with no defaults filled in."""
    config = json.loads(json.dumps(config))
    for key, value in overrides.items():
        section, _, option = key.partition(".")
        if section in ("model", "data"):
            config[section] = _expand_spec(config[section])
            if option:
                config[section]["init_args"][option] = value
            else:
                config[section]["class_path"] = value
        elif option:
            config.setdefault(section, {})[option] = value
        else:
            config[section] = value
    return config


def _expand_spec(spec: str | Config) -> Config:
    """Return `spec`, which may be only a class's name, with "class_path" and "init_args"."""
    return {"init_args": {}} | ({"class_path": spec} if isinstance(spec, str) else spec)
