"""Each member of a population equals the same network trained alone."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

from lightning_bio.data import Digits
from lightning_bio.errors import InputError
from lightning_bio.models import DENN, MLP, GliaMLP, Population
from tests.support import FailingMLP, create_quiet_trainer

MEMBER_OPTIONS = [
    {"hidden": [5], "glia": 0, "lr": 1e-2},
    {"hidden": [12, 4], "glia": [3, [0, 1, 2, 9]], "theta": 0.4, "lr": 1e-3},
    {"hidden": [9], "glia": 13, "alpha": 0.2, "gamma": 0.9, "lr": 3e-2},
    {"hidden": [3, 8, 6], "lr": 1e-2},
    {"hidden": [], "lr": 1e-4},
]
EPOCH_COUNT = 2

create_data = partial(Digits, train_size=180)


def build_members(**shared_options):
    members = []
    for seed, options in enumerate(MEMBER_OPTIONS):
        torch.manual_seed(seed)
        sizes = {"input_shape": (1, 8, 8), "num_classes": 10}
        members.append(GliaMLP(activation="sigmoid", **sizes, **options, **shared_options))
    return members


def train_reference(model, max_norm):
    """Train a copy of `model` by the equations in plain torch, from its weights and our batches.

    Returns:
        The weights, the glia levels, and the last epoch's metrics.
    """
    options = model.hparams
    data = create_data()
    weights = [parameter.detach().double().requires_grad_() for parameter in model.parameters()]
    glia_counts = options.glia
    if not isinstance(glia_counts, list):
        glia_counts = [glia_counts] * len(options.hidden)
    levels = [torch.zeros(width, dtype=torch.float64) for width in options.hidden]

    def forward(x, is_training):
        x = x.flatten(1).double()
        for depth, count in enumerate(glia_counts):
            y = linear(x, *weights[2 * depth : 2 * depth + 2]).sigmoid()
            g = torch.where(y > options.theta, 1, options.gamma * levels[depth])
            x = y + options.alpha * torch.tensor(count).double() * g
            if is_training:
                levels[depth] = g.mean(0)
        return linear(x, *weights[-2:])

    batches = data.train_dataloader()
    optimizer = torch.optim.AdamW(weights, options.lr, weight_decay=options.weight_decay)
    decay_per_step = options.lr_decay ** (1 / (EPOCH_COUNT * len(batches)))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay_per_step)
    for _ in range(EPOCH_COUNT):
        loss_sum = 0
        for x, labels in batches:
            optimizer.zero_grad()
            loss = cross_entropy(forward(x, is_training=True), labels)
            loss.backward()
            if max_norm:
                torch.nn.utils.clip_grad_norm_(weights, max_norm)
            optimizer.step()
            scheduler.step()
            loss_sum += loss.item() * len(labels)
    ((x, labels),) = data.val_dataloader()
    accuracy = (forward(x, is_training=False).argmax(1) == labels).double().mean().item()
    metrics = {"train/loss": loss_sum / len(data.samples["train"]), "val/accuracy": accuracy}
    return weights, levels, metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared_options", "max_norm"),
    [({}, None), ({"lr_decay": 0.1, "weight_decay": 0.5}, None), ({}, 0.2)],
)
def test_each_member_equals_the_equations_in_plain_torch(shared_options, max_norm):
    members = build_members(**shared_options)
    references = [train_reference(member, max_norm) for member in members]
    population = Population(members)
    trainer = create_quiet_trainer(
        max_epochs=EPOCH_COUNT, precision="64-true", gradient_clip_val=max_norm
    )
    trainer.fit(population, create_data())
    for member, metrics, reference in zip(members, population.metrics, references, strict=True):
        expected_weights, expected_levels, expected_metrics = reference
        levels = [tensor for name, tensor in member.state_dict().items() if "level" in name]
        assert_close(list(member.parameters()), expected_weights, atol=1e-6, rtol=0)
        assert_close(levels, expected_levels)
        assert {name: metrics[name] for name in expected_metrics} == pytest.approx(expected_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("max_norm", [None, 0.2])
def test_nan_in_one_member_does_not_affect_the_others(max_norm):
    def train_members(members):
        population = Population(members)
        trainer = create_quiet_trainer(max_epochs=1, gradient_clip_val=max_norm)
        trainer.fit(population, create_data())
        states = [member.state_dict() for member in members]
        return dict(enumerate(zip(states, population.metrics, strict=True)))

    expected = train_members(build_members())
    for nan_member in (0, 1, 3):
        members = build_members()
        members[nan_member].network[1].weight.data[0] = torch.nan
        results = train_members(members)
        _, nan_metrics = results.pop(nan_member)
        assert nan_metrics["val/accuracy"] == 0
        assert_close(results, {member: expected[member] for member in results}, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_model",
    [
        lambda width, **options: DENN([width, 6], branches=width // 2, glia=2, **options),
        lambda width, **options: MLP([width, 6], "relu", "layer", **options),
        lambda width, **options: MLP([width, 6], "relu", "batch", gain=2, **options),
    ],
    ids=["dendrites", "layer norm", "batch norm"],
)
def test_dendritic_and_normalised_members_equal_single_networks(build_model):
    sizes = {"input_shape": [64], "num_classes": 10}
    members = [build_model(width, lr=width / 1000, **sizes) for width in (4, 9)]
    references = copy.deepcopy(members)
    for model in (Population(members), *references):
        create_quiet_trainer(max_epochs=1, precision="64-true").fit(model, create_data())
    for member, reference in zip(members, references, strict=True):
        assert_close(member.state_dict(), reference.state_dict(), atol=1e-6, rtol=0)


def test_model_with_its_own_training_step_is_rejected():
    with pytest.raises(InputError, match=r"FailingMLP.*training_step"):
        Population([FailingMLP(input_shape=[4], num_classes=2)])
