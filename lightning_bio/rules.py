"""Interpreting a trained branched neuron: pruning it, and stating it as if-then rules.

1. `prune` removes the branches and synapses that affect no sample's predicted class.
2. `fit_rules` approximates the rounded region of each remaining branch by boxes, which are ranges
   of the features.
3. `NeuronDescriber` formats the rules, measures their agreement with the neuron, and draws its
   regions.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio import charts
from lightning_bio.batches import Feature
from lightning_bio.kernels.launch import compile_cached
from lightning_bio.nn.neurons import BranchedNeuron, compute_log_synapses, predict_classes

__all__ = ["Pruned", "Rule", "RuleList", "fit_rules", "prune"]

Values = NDArray[np.float64]
Integers = NDArray[np.integer]
LabelledSamples = tuple[Values, NDArray[np.int64]]

# A threshold this far above any input keeps its branch from firing.
_SILENCING_THRESHOLD = 1e4
_SCREENING_BATCH_SIZE = 16
_BOUNDARY_SAMPLE_COUNT = 32

# A slanted region gets a second rule, if that corrects this fraction of the samples.
_MAX_RULES_PER_BRANCH = 2
_MIN_EXTRA_RULE_GAIN = 0.02
# The initial box encloses all of a branch's samples, or their middle half along each feature.
_TRIM_FRACTIONS = (0, 0.25)
_MAX_ROUNDS = 10

_GRID_SIZE = 200
_STAGE_NAMES = {"train": "training", "val": "validation"}


@dataclass(frozen=True)
class Pruned:
    """A neuron whose removed synapses are constants and whose removed branches never fire.

    Attributes:
        branches: Whether each branch is kept, shaped (neurons, branches).
    """

    neuron: BranchedNeuron
    branches: Tensor

    @property
    def synapses(self) -> Tensor:
        """Whether each synapse is kept, shaped like the weights."""
        return self.neuron.weight != 0

    def describe_shape(self, output: int, branch: int, feature_names: Sequence[str]) -> str:
        """Describe the region in which `branch` of the neuron `output` fires.

        Synapses of both signs bound it on both sides of a feature; one sign leaves it open.
        """
        names_by_shape: dict[str, list[str]] = {"closed": [], "open above": [], "open below": []}
        weights_by_feature = self.neuron.weight[output, branch].tolist()
        for name, weights in zip(feature_names, weights_by_feature, strict=True):
            if min(weights) < 0 < max(weights):
                names_by_shape["closed"].append(name)
            elif max(weights) > 0:
                names_by_shape["open above"].append(name)
            elif min(weights) < 0:
                names_by_shape["open below"].append(name)
        parts = [
            f"{shape} on {', '.join(names)}" for shape, names in names_by_shape.items() if names
        ]
        return "; ".join(parts) or "constant"


@torch.no_grad()
def prune(neuron: BranchedNeuron, x: Tensor) -> Pruned:
    """Return a copy of `neuron` without the parts that decide the class of no sample in `x`."""
    neuron = copy.deepcopy(neuron).requires_grad_(False)
    state = _PruningState(neuron, x)
    is_kept = torch.ones(state.log_products.shape[:2], dtype=torch.bool)
    for output, branch in is_kept.nonzero().tolist():
        if state.try_update(output, branch, torch.tensor(-_SILENCING_THRESHOLD)):
            is_kept[output, branch] = False
            neuron.weight[output, branch] = 0
            neuron.threshold[output, branch] = _SILENCING_THRESHOLD
    for output, branch in is_kept.nonzero().tolist():
        weight = neuron.weight[output, branch]
        threshold = neuron.threshold[output, branch]
        terms = compute_log_synapses(weight, threshold, neuron.steepness, x).flatten(0, 1)
        for synapse, constant in _replace_synapses(state, output, branch, terms):
            weight.view(-1)[synapse] = 0
            threshold.view(-1)[synapse] = _compute_threshold(constant, neuron.steepness)
    return Pruned(neuron, is_kept)


class _PruningState:
    """The neurons' log-products and margins on the samples, with the changes accepted so far."""

    def __init__(self, neuron: BranchedNeuron, x: Tensor) -> None:
        self.log_products = neuron.compute_log_products(x)
        self._combine_branches = neuron.combine_branches
        self._margins = neuron.combine_branches(self.log_products)
        self._classes = predict_classes(self._margins)
        self._output = -1

    def try_update(self, output: int, branch: int, log_products: Tensor) -> bool:
        """Give `branch` these `log_products` if no class changes, and return whether none does."""
        self._select_output(output)
        candidate = self.log_products[output].clone()
        candidate[branch] = log_products
        margin = self._combine_branches(candidate)
        if not torch.equal(margin > self._decision_threshold, self._is_predicted):
            return False
        self.log_products[output] = candidate
        self._margins[output] = margin
        return True

    def screen_constants(
        self, output: int, branch: int, terms: Tensor, constants: Tensor
    ) -> list[list[bool]]:
        """Return whether each constant, in place of its term, keeps the boundary samples' classes.

        `terms` is (synapses, samples), and `constants` is (synapses, candidates). Most
        replacements that fail do so on one of these few samples.
        """
        self._select_output(output)
        rows = self._boundary_rows
        candidates = self.log_products[output][:, rows].repeat(*constants.shape, 1, 1)
        remainder = candidates[:, :, branch] - terms[:, None, rows]
        candidates[:, :, branch] = remainder + constants[..., None]
        is_predicted = self._combine_branches(candidates) > self._decision_threshold[rows]
        return (is_predicted == self._is_predicted[rows]).all(2).tolist()

    def _select_output(self, output: int) -> None:
        """Compute the margin above which the class of the neuron `output` is predicted."""
        if output == self._output:
            return
        self._output = output
        margins = self._margins.clone()
        if len(margins) == 1:
            self._decision_threshold = torch.zeros_like(margins[0])
            self._is_predicted = self._classes == 1
        else:
            margins[output] = -torch.inf
            margins[output + 1 :].nextafter_(margins[output])  # the lower index wins a tie
            self._decision_threshold = margins.amax(0)
            self._is_predicted = self._classes == output
        distances = (self._margins[output] - self._decision_threshold).abs()
        sides = torch.stack([self._is_predicted, ~self._is_predicted])
        count = min(_BOUNDARY_SAMPLE_COUNT, len(distances))
        nearest = distances.masked_fill(sides, torch.inf).topk(count, largest=False)
        self._boundary_rows = nearest.indices.flatten()


def _replace_synapses(
    state: _PruningState, output: int, branch: int, terms: Tensor
) -> Iterator[tuple[int, float]]:
    """Replace the `terms` of `branch` by constants where possible, the least variable first.

    Yields the index and the constant of each replaced synapse.
    """
    # The candidates are a term's mean, and its value where the synapse is open.
    constants = torch.stack([terms.mean(1), terms.amax(1)], 1)
    order = (terms - constants[:, :1]).norm(dim=1).argsort()
    for batch in order.split(_SCREENING_BATCH_SIZE):
        arguments = (output, branch, terms[batch], constants[batch])
        passes = state.screen_constants(*arguments)
        is_stale = False
        for index, synapse in enumerate(batch.tolist()):
            for candidate in range(constants.shape[1]):
                if is_stale and not passes[index][candidate]:
                    passes = state.screen_constants(*arguments)
                    is_stale = False
                if not passes[index][candidate]:
                    continue
                constant = constants[synapse, candidate]
                log_products = state.log_products[output, branch] - terms[synapse] + constant
                if state.try_update(output, branch, log_products):
                    yield synapse, constant.item()
                    is_stale = True
                    break


def _compute_threshold(log_term: float, steepness: float) -> float:
    """Return the threshold at which a synapse with zero weight outputs exp(`log_term`) / 2."""
    log_output = min(log_term - math.log(2), -1e-12)
    return (math.log(-math.expm1(log_output)) - log_output) / steepness


@dataclass(frozen=True)
class Rule:
    """The class is `label` if low < x < high for every feature."""

    label: int
    low: Values
    high: Values

    @property
    def bounded_features(self) -> list[int]:
        """The indices of the features that have a finite bound."""
        return np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high)).tolist()

    def matches(self, x: Values) -> NDArray[np.bool_]:
        """Return whether each row of `x` is inside the box."""
        features = self.bounded_features
        values = x[:, features]
        return np.all((values > self.low[features]) & (values < self.high[features]), axis=1)


@dataclass(frozen=True)
class RuleList:
    """The first of `rules` that matches gives the class. If none does, it is `otherwise`."""

    rules: list[Rule]
    otherwise: int

    def classify(self, x: Values) -> NDArray[np.int64]:
        """Return the class of each row of `x`."""
        classes = np.full(len(x), self.otherwise)
        for rule in reversed(self.rules):
            classes[rule.matches(x)] = rule.label
        return classes


def fit_rules(pruned: Pruned, scaled: Tensor, x: Values) -> RuleList:
    """Fit rules on `x` to the neuron's predictions for `scaled`, the same samples as its inputs."""
    log_products = pruned.neuron.compute_log_products(scaled)
    is_multiclass = len(log_products) > 1
    classes = predict_classes(pruned.neuron.combine_branches(log_products)).numpy()
    strongest_branches = log_products.max(1).indices.numpy()
    fitter = BoxFitter(x)
    candidates: list[tuple[Rule, float]] = []  # with their precision
    for output, branch in pruned.branches.nonzero().tolist():
        label = output if is_multiclass else 1
        # A sample that another branch assigns to the same class has a gain of 0.
        gains = np.where(classes == label, strongest_branches[output] == branch, -1)
        features = torch.any(pruned.synapses[output, branch], 1).nonzero().flatten().tolist()
        min_gain = 0.0
        for _ in range(_MAX_RULES_PER_BRANCH):
            if not (gains > 0).any():
                break
            boxes = [fitter.fit_box(gains, features, fraction) for fraction in _TRIM_FRACTIONS]
            box = max(boxes, key=lambda box: gains[box.is_inside].sum())
            if gains[box.is_inside].sum() <= min_gain:
                break
            precision = (classes[box.is_inside] == label).mean()
            candidates.append((Rule(label, box.low, box.high), precision))
            gains[box.is_inside] = 0
            min_gain = _MIN_EXTRA_RULE_GAIN * len(x)
    rules = []
    is_unmatched = np.ones(len(x), bool)
    for rule, _ in sorted(candidates, key=lambda candidate: -candidate[1]):
        matches = rule.matches(x)
        if (is_unmatched & matches).any():  # otherwise the earlier rules make it redundant
            rules.append(rule)
            is_unmatched &= ~matches
    # A single neuron's rules say where it fires, even if that is nearly everywhere.
    otherwise = 0
    if is_multiclass:
        otherwise = int(np.bincount(classes[is_unmatched], minlength=1).argmax())
    while rules and rules[-1].label == otherwise:
        rules.pop()
    return RuleList(rules, otherwise)


class Box(NamedTuple):
    """The bounds for each feature, and whether each sample is within them."""

    low: Values
    high: Values
    is_inside: NDArray[np.bool_]


class BoxFitter:
    """Finds a box with a high total gain over the samples `x`, by moving one side at a time.

    An upper bound on a feature is a lower bound on its negative. So side `i` is the lower side of
    feature `i`, and side `i + feature_count` its upper side, with the samples in reverse order.
    """

    def __init__(self, x: Values) -> None:
        order = x.T.argsort(1).astype(np.uint32)
        values = np.take_along_axis(x.T, order, 1)
        self._order = np.ascontiguousarray(np.concatenate([order, order[:, ::-1]]))
        self._values = np.ascontiguousarray(np.concatenate([values, -values[:, ::-1]]))

    def fit_box(self, gains: Integers, features: list[int], trim_fraction: float) -> Box:
        """Return a box on `features` that no move of a single side improves.

        The initial box encloses the samples with positive `gains`, less `trim_fraction` of them on
        each side.
        """
        feature_count = len(self._order) // 2
        sides = np.array([*features, *(index + feature_count for index in features)], np.int64)
        bounds = np.full(2 * feature_count, -np.inf)
        exclusions = np.zeros(len(gains), np.int32)
        trim_count = int(trim_fraction * np.count_nonzero(gains > 0))
        _optimize_bounds(
            self._values, self._order, sides, gains.astype(np.int8), trim_count, bounds, exclusions
        )
        # Unlike a negation, the subtraction never gives -0.0.
        return Box(bounds[:feature_count], 0.0 - bounds[feature_count:], exclusions == 0)


@compile_cached
def _optimize_bounds(
    values: Values,
    order: Integers,
    sides: Integers,
    gains: Integers,
    trim_count: int,
    bounds: Values,
    exclusions: Integers,
) -> None:
    """Fill `bounds`, and `exclusions` with the number of sides that exclude each sample."""
    excluded_counts = np.zeros(len(order), np.int64)  # by side
    indices = np.empty(len(gains) + 1, np.uint32)

    def move_side(side: int, bound: float) -> bool:
        old_count = excluded_counts[side]
        new_count = np.searchsorted(values[side], bound, "right")
        for sample in order[side, min(old_count, new_count) : max(old_count, new_count)]:
            exclusions[sample] += 1 if new_count > old_count else -1
        bounds[side] = bound
        excluded_counts[side] = new_count
        return bool(new_count != old_count)

    for side in sides:
        index = -1
        positive_count = 0
        while positive_count <= trim_count:
            index += 1
            positive_count += gains[order[side, index]] > 0
        move_side(side, np.nextafter(values[side, index], -np.inf))
    unmoved_count = 0
    for iteration in range(_MAX_ROUNDS * len(sides)):
        side = sides[iteration % len(sides)]
        samples = order[side]
        excluded_count = excluded_counts[side]
        count = np.uint64(0)
        for index in range(len(samples)):  # select, without branching, what no other side excludes
            indices[count] = index
            count += np.uint64(exclusions[samples[index]] == (index < excluded_count))
        if move_side(side, _find_best_bound(values[side], samples, indices[:count], gains)):
            unmoved_count = 0
        else:
            unmoved_count += 1
        if unmoved_count == len(sides):
            break


@compile_cached
def _find_best_bound(
    values: Values, samples: Integers, indices: Integers, gains: Integers
) -> float:
    """Return the roundest number in the best gap of `values`, or -inf if no bound gains."""
    excluded_gain = 0
    min_excluded_gain = 0
    below = 0.0
    above = 0.0
    for position in range(len(indices) - 1):
        excluded_gain += gains[samples[indices[position]]]
        value = values[indices[position]]
        next_value = values[indices[position + 1]]
        if excluded_gain < min_excluded_gain and value < next_value:
            min_excluded_gain = excluded_gain
            below = value
            above = next_value
    if not min_excluded_gain:
        return -math.inf
    middle = (below + above) / 2
    tolerance = (above - below) / 4
    exponent = math.floor(math.log10(abs(middle))) if middle else 0
    for decimals in range(-exponent, 15 - exponent):
        if abs(round(middle, decimals) - middle) <= tolerance:
            return round(middle, decimals)
    return middle


@dataclass(frozen=True)
class NeuronDescriber:
    """A neuron with the names of its inputs and classes.

    Attributes:
        scale: Maps features in their own units to the neuron's inputs.
    """

    neuron: BranchedNeuron
    scale: Callable[[Values], Tensor]
    features: Sequence[Feature]
    classes: Sequence[str]

    @torch.no_grad()
    def create_artifacts(
        self, train: LabelledSamples, val: LabelledSamples
    ) -> dict[str, str | bytes | float]:
        """Return the run's files and metrics by name. The rules are fitted to `train`."""
        x = train[0]
        scaled = self.scale(x)
        pruned = prune(self.neuron, scaled)
        rules = fit_rules(pruned, scaled, x)
        stages = {"train": train, "val": val} if len(val[0]) else {"train": train}
        agreements = {
            stage: float((rules.classify(samples) == self._predict_classes(samples)).mean())
            for stage, (samples, _) in stages.items()
        }
        masks = {"branches": pruned.branches, "synapses": pruned.synapses}
        agreement_text = " and ".join(
            f"{agreement:.1%} of {stage} samples" for stage, agreement in agreements.items()
        )
        pruning_text = " and ".join(
            f"{int(mask.sum())} of {mask.numel()} {name}" for name, mask in masks.items()
        )
        lines = [
            *self._format_rules(rules, stages),
            "",
            f"These rules agree with the model on {agreement_text}.",
            f"Pruning keeps {pruning_text}.",
        ]
        for name, (output, branch) in self._list_named_branches(pruned).items():
            lines.append(f"{name}: {pruned.describe_shape(output, branch, self._feature_names)}")
        artifacts: dict[str, str | bytes | float] = {"rules.txt": "\n".join(lines) + "\n"}
        for stage, agreement in agreements.items():
            artifacts[f"rules/{stage}_agreement"] = agreement
        for name, mask in masks.items():
            artifacts[f"rules/{name}"] = float(mask.sum())
        if len(self.features) == 2:
            artifacts["regions.png"] = self._draw_regions(pruned, train)
        return artifacts

    @property
    def _feature_names(self) -> list[str]:
        return [
            feature.column
            if feature.category is None
            else f"{feature.column} ({feature.category or 'missing'})"
            for feature in self.features
        ]

    def _predict_classes(self, x: Values) -> NDArray[np.int64]:
        return predict_classes(self.neuron.margin(self.scale(x)).t()).numpy()

    def _list_named_branches(self, pruned: Pruned) -> dict[str, tuple[int, int]]:
        """Return the neuron index and the branch index of each kept branch, by its name."""
        branches = {}
        for output, branch in pruned.branches.nonzero().tolist():
            class_name = self.classes[output if len(self.classes) > 2 else 1]
            branches[f"branch {branch + 1} of class {class_name}"] = (output, branch)
        return branches

    def _draw_regions(self, pruned: Pruned, train: LabelledSamples) -> bytes:
        """Draw where each kept branch alone would make its neuron fire."""
        x, labels = train
        ranges = np.ptp(x, 0)
        padding = np.where(ranges > 0, ranges, 1) / 15
        bounds = (x.min(0) - padding, x.max(0) + padding)
        grid = np.stack(np.meshgrid(*np.linspace(*bounds, _GRID_SIZE).T), -1)
        log_products = self.neuron.compute_log_products(self.scale(grid.reshape(-1, 2)))
        fires = (self.neuron.combine_branches(log_products.unsqueeze(2)) > 0).numpy()
        regions = {
            name: fires[index].reshape(_GRID_SIZE, _GRID_SIZE)
            for name, index in self._list_named_branches(pruned).items()
        }
        return charts.draw_regions(regions, bounds, x, labels, self._feature_names, self.classes)

    def _format_rules(
        self, rules: RuleList, stages: Mapping[str, LabelledSamples]
    ) -> Iterator[str]:
        """Yield each rule, followed by its support and its precision in each of `stages`."""
        is_binary = len(self.classes) == 2
        is_unmatched = {stage: np.ones(len(x), bool) for stage, (x, _) in stages.items()}
        for index, rule in enumerate(rules.rules):
            keyword = "if" if is_binary or index == 0 else "else if"
            condition = self._format_condition(rule, stages["train"][0])
            yield f"{keyword} {condition}: class {self.classes[rule.label]}"
            for stage, (x, labels) in stages.items():
                matches = rule.matches(x)
                # Rules for a single class apply in any order, so each is scored on its own.
                is_covered = matches if is_binary else matches & is_unmatched[stage]
                is_unmatched[stage] &= ~matches
                yield _format_support(stage, is_covered, labels == rule.label)
        yield f"otherwise: class {self.classes[rules.otherwise]}"
        for stage, (_, labels) in stages.items():
            yield _format_support(stage, is_unmatched[stage], labels == rules.otherwise)

    def _format_condition(self, rule: Rule, x: Values) -> str:
        """Return the bounds of `rule` as text, joined by "and"."""
        parts = []
        for index in rule.bounded_features:
            feature = self.features[index]
            if feature.category is None:
                parts.append(_format_range(feature, rule.low[index], rule.high[index], x[:, index]))
            else:
                parts += self._format_categories(rule, feature.column)
        return " and ".join(dict.fromkeys(parts)) or "always"

    def _format_categories(self, rule: Rule, column: str) -> list[str]:
        """Return conditions on the categories that `rule` allows or, if fewer, that it excludes."""
        categories = {
            index: feature.category or "missing"
            for index, feature in enumerate(self.features)
            if feature.column == column and feature.category is not None
        }
        required = [name for index, name in categories.items() if rule.low[index] > 0]
        allowed = required or [name for index, name in categories.items() if rule.high[index] >= 1]
        if allowed and 2 * len(allowed) <= len(categories):
            text = f"{column} is {' or '.join(allowed)}"
            return [f"({text})" if len(allowed) > 1 else text]
        return [f"{column} is not {name}" for name in categories.values() if name not in allowed]


def _format_support(
    stage: str, is_covered: NDArray[np.bool_], is_correct: NDArray[np.bool_]
) -> str:
    line = f"    {_STAGE_NAMES[stage]}: support {is_covered.sum():,} of {len(is_covered):,}"
    if is_covered.any():
        line += f", precision {is_correct[is_covered].mean():.0%}"
    return line


def _format_range(feature: Feature, low: float, high: float, values: Values) -> str:
    """Return low < `feature` < high in its own units, or an equality if it has two `values`."""
    if feature.gap is not None:
        values = values[~np.isclose(values, feature.gap)]
    levels = np.unique(values.round(4) + 0.0)  # the addition turns -0.0 into 0.0
    matching_levels = levels[(low < levels) & (levels < high)]
    low_text = f"{low + feature.offset:.15g}"
    high_text = f"{high + feature.offset:.15g}"
    if len(levels) == 2 and len(matching_levels) == 1:
        text = f"{feature.column} is {matching_levels[0] + feature.offset:.15g}"
    elif high == math.inf:
        text = f"{feature.column} > {low_text}"
    elif low == -math.inf:
        text = f"{feature.column} < {high_text}"
    else:
        text = f"{low_text} < {feature.column} < {high_text}"
    if feature.gap is not None and low < feature.gap < high:
        return f"({text} or missing)"
    return text
