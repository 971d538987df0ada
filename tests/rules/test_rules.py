import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_bio import charts
from lightning_bio.batches import Feature
from lightning_bio.nn import ClassicalNeuron, SingleBranchNeuron
from lightning_bio.nn.neurons import predict_classes
from lightning_bio.rules import BoxFitter, NeuronDescriber, Rule, prune

GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 11)] * 2)
SAMPLES = GRID.double().numpy().round(1) * 100


@pytest.fixture
def neuron():
    """For the inputs a and b, its branches fire for 0.25 < a < 0.65, never, and for b > 0.85."""
    neuron = SingleBranchNeuron(2, 3).requires_grad_(False)
    constant = (0.01, 0.0)
    weights_and_thresholds = [
        [[(20, 5.2), (-20, -12.8)], [constant, constant]],
        [[(1, 9), constant], [constant, constant]],
        [[constant, constant], [(20, 17), constant]],
    ]
    neuron.weight.data, neuron.threshold.data = torch.tensor([weights_and_thresholds]).unbind(-1)
    return neuron


@pytest.fixture
def region_chart_arguments(monkeypatch):
    """A list that receives the arguments of `draw_regions`, in place of the chart."""
    arguments = []
    monkeypatch.setattr(charts, "draw_regions", lambda *args: arguments.extend(args))
    return arguments


@pytest.fixture
def artifacts(neuron, region_chart_arguments):
    """The description of `neuron`, for features that are 100 times its inputs."""
    features = [Feature("age"), Feature("cost $")]
    describer = NeuronDescriber(
        neuron, lambda x: torch.from_numpy(x).float() / 100, features, ["no", "yes"]
    )
    train = (SAMPLES, (SAMPLES[:, 0] > 45).astype(int))
    val = (np.array([[24.95, 0], [50, 0]]), np.array([1, 1]))
    return describer.create_artifacts(train, val)


def test_pruning_removes_only_ineffective_branches_and_synapses(neuron):
    pruned = prune(neuron, GRID)
    assert pruned.branches.tolist() == [[True, False, True]]
    assert pruned.synapses.flatten(2).sum(2).tolist() == [[2, 0, 1]]
    assert torch.equal(pruned.neuron(GRID), neuron(GRID))


@pytest.mark.parametrize(("branch", "expected"), [(0, "closed on a"), (2, "open above on b")])
def test_region_shape_follows_the_signs_of_the_weights(neuron, branch, expected):
    assert prune(neuron, GRID).describe_shape(0, branch, "ab") == expected


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([SingleBranchNeuron, ClassicalNeuron]))
def test_pruning_preserves_multiclass_predictions(seed, neuron_type):
    torch.manual_seed(seed)
    neuron = neuron_type(2, 3, 4).requires_grad_(False)
    neuron.weight *= 4
    expected = predict_classes(neuron.margin(GRID).t())
    assert torch.equal(predict_classes(prune(neuron, GRID).neuron.margin(GRID).t()), expected)


@pytest.mark.slow
def test_rules_use_the_names_and_units_of_the_features(artifacts):
    assert artifacts["rules.txt"].splitlines()[:9:3] == [
        "if 25 < age < 65: class yes",
        "if cost $ > 85: class yes",
        "otherwise: class no",
    ]


@pytest.mark.slow
def test_rule_is_followed_by_its_support_and_precision(artifacts):
    # The first rule covers the ages 30 to 60, half of which are above 45.
    assert artifacts["rules.txt"].splitlines()[1:3] == [
        "    training: support 44 of 121, precision 50%",
        "    validation: support 1 of 2, precision 100%",
    ]


@pytest.mark.slow
def test_agreement_compares_the_rules_with_the_neuron(artifacts):
    assert artifacts["rules/train_agreement"] == 1
    # The branch fires from 24.9, so one validation sample is just outside its rule.
    assert artifacts["rules/val_agreement"] == 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("artifacts")
def test_chart_has_the_region_of_each_remaining_branch(region_chart_arguments):
    regions, bounds, *_ = region_chart_arguments
    assert list(regions) == ["branch 1 of class yes", "branch 3 of class yes"]
    first_region, third_region = regions.values()
    ages, costs = np.linspace(*bounds, 200).T
    assert ages[first_region.all(0)][[0, -1]] == pytest.approx([25, 65], abs=1)
    assert costs[third_region.all(1)][0] == pytest.approx(85, abs=1)


def fit_random_box(seed, trim_fraction):
    """Return samples, their gains, and a box that is fitted to two of their three features.

    The samples are drawn from `seed`, and `trim_fraction` is passed to `BoxFitter.fit_box`.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 3)).round(1)
    gains = np.where(np.abs(x + rng.normal(0, 0.3, x.shape))[:, :2].max(1) < 1, 1, -1)
    return x, gains, BoxFitter(x).fit_box(gains, [0, 1], trim_fraction)


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([0, 0.25]))
def test_box_mask_agrees_with_its_bounds(seed, trim_fraction):
    x, _, box = fit_random_box(seed, trim_fraction)
    assert np.array_equal(box.is_inside, ((x > box.low) & (x < box.high)).all(1))
    assert np.array_equal(box.is_inside, Rule(0, box.low, box.high).matches(x))
    assert (box.low[2], box.high[2]) == (-np.inf, np.inf)


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([0, 0.25]))
def test_moving_one_side_of_a_box_cannot_increase_its_gain(seed, trim_fraction):
    x, gains, box = fit_random_box(seed, trim_fraction)
    for side, feature in np.ndindex(2, 2):
        for value in np.unique(x):
            bounds = np.stack([box.low, box.high])
            bounds[side, feature] = value
            is_inside = Rule(0, *bounds).matches(x)
            if is_inside.any():
                assert gains[is_inside].sum() <= gains[box.is_inside].sum()
