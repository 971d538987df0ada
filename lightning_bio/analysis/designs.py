"""A sweep's design: its settings, and the contrasts between them that can get a verdict."""

import json
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lightning_bio.analysis.formatting import OptionValue, format_option, is_number
from lightning_bio.analysis.statistics import (
    MIN_PAIRS,
    Flaw,
    Pair,
    SplitDesign,
    VerdictBlocker,
    compute_default_margin,
)
from lightning_bio.analysis.table import (
    REPEAT_OPTIONS,
    ModelScores,
    ResultRow,
    StoredJob,
    compute_mean_and_deviation,
    get_stage,
)
from lightning_bio.errors import InputError
from lightning_bio.metrics import EVIDENCE_TAG, Evidence, has_direction
from lightning_bio.plain_config import Overrides
from lightning_bio.tracking.results import CLASS_WEIGHTS_TAG, SAMPLES_TAG_PREFIX


@dataclass(eq=False)
class SweepSetting(ModelScores):
    """A point of a sweep's grid. `values` has a number or a short text for each varied option."""

    values: dict[str, OptionValue] = field(default_factory=dict)

    @cached_property
    def statistics(self) -> tuple[float, float]:
        """The mean and the standard deviation over the runs that have a score."""
        return compute_mean_and_deviation([row.get_score(self.metric) for row in self.scored_rows])

    @property
    def mean(self) -> float:
        return self.statistics[0]

    @cached_property
    def test_set_ids(self) -> dict[Hashable, Hashable]:
        """The test set of each seed and fold, where it was recorded."""
        return {row.split: row.test_set_id for row in self.rows if row.test_set_id}

    def shares_data_with(self, other: "SweepSetting") -> bool:
        """Return whether this setting and `other` were scored on the same samples."""
        if splits := self.test_set_ids.keys() & other.test_set_ids.keys():
            return all(self.test_set_ids[split] == other.test_set_ids[split] for split in splits)
        return not any(option.startswith("data") for option in self.list_differing_options(other))

    def list_differing_options(self, other: "SweepSetting") -> list[str]:
        """Return the options that both this setting and `other` have, with different values.

        An option that only one of them has belongs to its class, which then differs too.
        """
        return [
            option
            for option, value in self.values.items()
            if other.values.get(option, value) != value
        ]

    def format_options(self, options: Sequence[str]) -> str:
        """Return a label such as "glia=1 alpha=0.5", of those `options` that this setting has."""
        present = (option for option in options if option in self.values)
        return " ".join(f"{format_option(option)}={self.values[option]}" for option in present)


@dataclass(frozen=True)
class Contrast:
    """A `setting`, the `reference` that it is compared with, and the `options` that differ."""

    setting: SweepSetting
    reference: SweepSetting
    options: list[str]

    def format_change(self) -> str:
        """Return a label such as "glia 0 → 1"."""
        return ", ".join(
            f"{format_option(name)} {self.reference.values[name]} → {self.setting.values[name]}"
            for name in self.options
        )

    def format_fixed_options(self) -> str:
        """Return a label such as "alpha=0.5", of the varied options that both sides share."""
        fixed_options = [option for option in self.setting.values if option not in self.options]
        return self.setting.format_options(fixed_options)


def list_settings(job: StoredJob) -> list[SweepSetting]:
    """Group the rows of `job` by setting, and find each setting's values."""
    rows_by_name: dict[str, list[ResultRow]] = {}
    for row in job.rows:
        rows_by_name.setdefault(row.model, []).append(row)
    settings = [SweepSetting(name, job.metric, rows) for name, rows in rows_by_name.items()]
    for option in job.varied_options:
        option_params = [
            _select_option_params(setting.rows[0].settings, option, job.varied_options)
            for setting in settings
        ]
        values = _abbreviate_values(option, option_params)
        if len(set(values) - {None}) < 2:
            continue
        for setting, value in zip(settings, values, strict=True):
            if value is not None:
                setting.values[option] = value
    return settings


def find_baseline(settings: Sequence[SweepSetting], name: str) -> SweepSetting:
    """Return the setting called `name`, or else the first that has all of its words."""
    words = set(name.replace("model.", "").split())
    matches = [setting for setting in settings if setting.name == name]
    matches += [setting for setting in settings if words <= set(setting.name.split())]
    if not matches:
        names = ", ".join(repr(setting.name) for setting in settings[:10])
        raise InputError(f"there is no setting {name!r}; there are {names}")
    return matches[0]


def list_contrasts(
    settings: Sequence[SweepSetting], baseline: SweepSetting | None
) -> list[Contrast]:
    """Return the contrasts between those `settings` that differ in one option.

    The reference value of an option is that of `baseline`, or else the first whose runs finished.
    A setting that is in no such contrast is contrasted with the first setting on the same data.
    """
    contrasts = [
        contrast
        for option in list_options(settings)
        for contrast in _iterate_option_contrasts(option, settings, baseline)
    ]
    paired = {side for contrast in contrasts for side in (contrast.setting, contrast.reference)}
    for first, *others in group_by_data([baseline, *settings] if baseline else settings):
        contrasts += [
            Contrast(setting, first, setting.list_differing_options(first))
            for setting in others
            if setting not in paired and setting is not first
        ]
    return contrasts


def list_options(settings: Sequence[SweepSetting]) -> list[str]:
    """Return the options that vary among `settings`."""
    return list(dict.fromkeys(option for setting in settings for option in setting.values))


def group_by_data(settings: Sequence[SweepSetting]) -> list[list[SweepSetting]]:
    """Group the `settings` that were scored on the same samples."""
    groups: list[list[SweepSetting]] = []
    for setting in settings:
        matches = (group for group in reversed(groups) if setting.shares_data_with(group[0]))
        if group := next(matches, None):
            group.append(setting)
        else:
            groups.append([setting])
    return groups


def group_along_option(option: str, settings: Sequence[SweepSetting]) -> list[list[SweepSetting]]:
    """Group the `settings` that differ only in `option`, or in class-specific options."""

    def is_class_specific(name: str) -> bool:
        is_shared = all(name in setting.values for setting in settings)
        return name.startswith(f"{option}.") and not is_shared

    fixed_options = [
        name for name in list_options(settings) if name != option and not is_class_specific(name)
    ]
    lines: dict[tuple[OptionValue | None, ...], list[SweepSetting]] = {}
    for setting in settings:
        if option in setting.values:
            lines.setdefault(tuple(map(setting.values.get, fixed_options)), []).append(setting)
    return [group for line in lines.values() for group in group_by_data(line) if len(group) > 1]


def build_pair(job: StoredJob, contrast: Contrast) -> Pair:
    """Pair the runs of the two settings of `contrast` by seed and fold."""
    by_test_set = contrast.setting.subtract(contrast.reference, skip_undefined=True)
    differences = np.array(list(by_test_set.values()))
    margin = 0.0
    if has_direction(job.metric):  # the scale of a user's metric is unknown
        margin = compute_default_margin(contrast.reference.mean, job.direction)
    if blockers := _list_blockers(job, contrast, list(by_test_set)):
        return Pair(differences, job.direction, margin, blockers=tuple(blockers))
    return Pair(differences, job.direction, margin, _build_design(job, contrast.setting))


def _iterate_option_contrasts(
    option: str, settings: Sequence[SweepSetting], baseline: SweepSetting | None
) -> Iterator[Contrast]:
    """Yield the contrasts between those `settings` that differ only in `option`."""
    baseline_value = baseline.values.get(option) if baseline else None

    def rank_reference(setting: SweepSetting) -> tuple[bool, bool]:
        has_trained = setting.is_complete and not setting.has_flaw(Flaw.EXPLODED)
        return setting.values[option] != baseline_value, not has_trained

    for line in group_along_option(option, settings):
        reference_value = min(line, key=rank_reference).values[option]
        references = [setting for setting in line if setting.values[option] == reference_value]
        for setting in line:
            matching_references = (
                other for other in references if setting.list_differing_options(other) == [option]
            )
            if reference := next(matching_references, None):
                yield Contrast(setting, reference, [option])


def _list_blockers(
    job: StoredJob, contrast: Contrast, test_set_ids: Sequence[Hashable]
) -> list[VerdictBlocker]:
    """Return why `contrast`, whose pairs were scored on `test_set_ids`, supports no verdict."""
    if len(contrast.options) != 1:
        return [VerdictBlocker(Flaw.SEVERAL_OPTIONS)]
    sides = (contrast.reference, contrast.setting)
    # A split that lacks a class has no AUC for either setting, and favours neither.
    allow_undefined = _find_unscored_splits(sides[0]) == _find_unscored_splits(sides[1])
    is_improving = False
    for side in sides:
        blocker = side.find_blocker(allow_undefined=allow_undefined)
        if blocker and blocker.flaw is not Flaw.STILL_IMPROVING:
            return [blocker]
        if blocker:
            is_improving = True
    stage = get_stage(job.metric)
    if stage == "train":
        return [VerdictBlocker(Flaw.TRAINING_METRIC)]
    class_weights = {job.get_tags(side.rows[0]).get(CLASS_WEIGHTS_TAG, "") for side in sides}
    if "loss" in job.metric and len(class_weights) > 1:
        return [VerdictBlocker(Flaw.UNEQUAL_CLASS_WEIGHTS)]
    blockers = []
    split_count = len(test_set_ids)
    if not all(test_set_ids):
        blockers.append(VerdictBlocker(Flaw.UNRECORDED_SPLITS))
    elif split_count < min(MIN_PAIRS, len(contrast.setting.scored_rows)):
        detail = "all runs share one" if split_count == 1 else f"the runs share {split_count}"
        blockers.append(VerdictBlocker(Flaw.SHARED_SPLITS, stage, detail))
    elif split_count < MIN_PAIRS:
        blockers.append(VerdictBlocker(Flaw.FEW_SPLITS))
    if is_improving:  # unnamed, so that the summary states it once for all such contrasts
        blockers.append(VerdictBlocker(Flaw.STILL_IMPROVING, "a setting"))
    return blockers


def _find_unscored_splits(setting: SweepSetting) -> set[tuple[int | None, int | None]]:
    return {row.split for row in setting.rows} - {row.split for row in setting.scored_rows}


def _build_design(job: StoredJob, setting: SweepSetting) -> SplitDesign:
    """Describe the splits on which the runs of `setting` were scored."""
    if not setting.scored_rows:
        return SplitDesign()
    tags = job.get_tags(setting.scored_rows[0])
    sample_counts = {
        name.removeprefix(SAMPLES_TAG_PREFIX): int(text.split()[0])
        for name, text in tags.items()
        if name.startswith(SAMPLES_TAG_PREFIX)
    }
    scored_count = sample_counts[get_stage(job.metric)]
    used_count = sample_counts["train"] + scored_count
    seed_count = len({row.repeat for row in setting.scored_rows})
    split_count = len(set(setting.test_set_ids.values()))
    has_new_splits = split_count == len(setting.scored_rows)
    evidence = Evidence(used_count, used_count, used_count)
    if EVIDENCE_TAG in tags:
        evidence = Evidence.from_json(tags[EVIDENCE_TAG])
    scored_fraction = min(scored_count * split_count, used_count) / evidence.row_count
    metric_name = job.metric.rpartition("/")[2]
    resolution = 0.0
    if has_direction(job.metric) and job.direction == "maximize":
        resolution = evidence.compute_resolution(metric_name) / scored_fraction
    return SplitDesign(
        row_count=sum(sample_counts.values()),
        fold_count=used_count / scored_count,
        splits_per_repeat=split_count // seed_count if has_new_splits else 0,
        unit_count=evidence.count_units(metric_name) * scored_fraction,
        resolution=resolution,
    )


def _select_option_params(
    params: Overrides, option: str, varied_options: Sequence[str]
) -> Overrides:
    """Return the value of `option` and, for a class, its options that do not vary separately."""
    separate_prefixes = tuple(
        f"{name}."
        for name in (*varied_options, *REPEAT_OPTIONS, "data.seed")
        if name.startswith(f"{option}.")
    )
    return {
        name: value
        for name, value in params.items()
        if f"{name}.".startswith(f"{option}.") and not f"{name}.".startswith(separate_prefixes)
    }


def _abbreviate_values(option: str, option_params: Sequence[Overrides]) -> list[OptionValue | None]:
    """Return a number, a short text or None for each of `option_params`.

    A class is named with those of its options that distinguish it from others of its name.
    """
    names = [
        _format_value(params.get(f"{option}.network", params.get(option)))
        for params in option_params
    ]
    variants_by_name: dict[str, list[Overrides]] = {}
    for name, params in zip(names, option_params, strict=True):
        if params not in variants_by_name.setdefault(name, []):
            variants_by_name[name].append(params)
    values: list[OptionValue | None] = []
    for name, params in zip(names, option_params, strict=True):
        arguments = ", ".join(
            f"{key.rpartition('.')[2]}={_format_value(value)}"
            for key, value in params.items()
            if any(variant.get(key) != value for variant in variants_by_name[name])
        )
        if not params:
            values.append(None)
        elif is_number(params.get(option)):
            values.append(params[option])
        else:
            values.append(f"{name}({arguments})" if arguments else name)
    return values


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
