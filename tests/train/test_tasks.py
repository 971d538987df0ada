"""The tasks' metrics equal scikit-learn's, and their losses equal torch's."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping
from sklearn import metrics
from torch import nn
from torch.testing import assert_close

from lightning_bio.data import Spirals
from lightning_bio.models import DENN, DNM, MLP, GliaMLP, Population, SingleBranch, Swarms
from lightning_bio.train.engines.selection import EngineKind
from lightning_bio.train.supervised import fit_temperature
from lightning_bio.train.tasks import Classification, Regression
from tests.support import create_fixed_batches, create_quiet_trainer
from tests.train.loops import fit_in_loop

LOGIT_SCALES = st.sampled_from([1, 40])  # at 40, most probabilities round to 0 or 1


def create_tied_logits(class_count, scale, seed):
    """Return (samples, `class_count`) logits with many ties, and their labels.

    The logits are drawn from `seed`, and are integer multiples of `scale`.
    """
    torch.manual_seed(seed)
    labels = torch.arange(90) % class_count
    return (torch.randn(90, class_count) + nn.functional.one_hot(labels)).round() * scale, labels


@pytest.mark.slow
@given(st.integers(0, 1), LOGIT_SCALES, st.integers(0, 99))
def test_binary_metrics_equal_scikit_learn(positive, scale, seed):
    logits, labels = create_tied_logits(2, scale, seed)
    predicted = logits.argmax(1)
    margins = logits[:, positive] - logits[:, 1 - positive]
    expected = {
        "auc": metrics.roc_auc_score(labels == positive, margins),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "f1": metrics.f1_score(labels, predicted, pos_label=positive),
        "sensitivity": metrics.recall_score(labels, predicted, pos_label=positive),
        "specificity": metrics.recall_score(labels, predicted, pos_label=1 - positive),
    }
    details = Classification({"positive": positive}).compute_details(logits.t(), labels)
    assert details.metrics == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@given(st.integers(3, 5), LOGIT_SCALES, st.integers(0, 99))
def test_multiclass_metrics_equal_scikit_learn(class_count, scale, seed):
    logits, labels = create_tied_logits(class_count, scale, seed)
    predicted = logits.argmax(1)
    expected = {
        "auc": metrics.roc_auc_score(labels, logits.double().softmax(1), multi_class="ovr"),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "f1": metrics.f1_score(labels, predicted, average="macro"),
    }
    details = Classification().compute_details(logits.t(), labels)
    assert details.metrics == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
@given(st.integers(2, 12), st.integers(30, 400))
def test_constant_prediction_has_an_auc_of_one_half(class_count, sample_count):
    task = Classification()
    labels = torch.randint(class_count, (sample_count,))
    outputs = task.compute_constant_prediction(labels, class_count)[:, None]
    assert task.compute_all_metrics(outputs.expand(-1, sample_count), labels)["auc"] == 0.5


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("target_count", [1, 3])
def test_regression_metrics_equal_scikit_learn_in_any_unit(target_count, unit):
    targets = (torch.randn(50, target_count) * torch.arange(1, target_count + 1) + 3) * unit
    predicted = targets + torch.randn(50, target_count) * unit
    actual = Regression().compute_details(predicted.t(), targets).metrics
    expected_rmse = metrics.root_mean_squared_error(targets, predicted)
    assert actual["rmse"] == pytest.approx(expected_rmse, rel=1e-5)
    assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(targets, predicted), rel=1e-5)
    assert actual["r2"] == pytest.approx(metrics.r2_score(targets, predicted), abs=1e-5)


def build_summary(kind, output_count, member):
    """Return a target summary of the task `kind`, whose constants depend on the index `member`.

    `output_count` is the number of classes or regression targets.
    """
    if kind == "classification":
        weights = [1.0, 4.0 + member, 2.0][:output_count]
        return {"kind": kind, "weights": weights, "positive": member % 2}
    deviations = [2.0 + index for index in range(output_count)]
    return {"kind": kind, "mean": [5.0 + member] * output_count, "deviation": deviations}


def train_with_torch_loss(network, summary, lr, x, y, rows):
    """Train `network` on the batches `rows` with torch's loss, and return the epoch's mean loss."""
    if summary["kind"] == "classification":
        class_weights = torch.tensor(summary["weights"])
        criterion = nn.CrossEntropyLoss(class_weights)
        batch_weights = class_weights[y[rows]].sum(1)
    else:
        criterion = nn.MSELoss()
        batch_weights = torch.ones(len(rows))
        y = (y - torch.tensor(summary["mean"])) / torch.tensor(summary["deviation"])
    optimizer = torch.optim.Adam(network.parameters(), lr)
    losses = []
    for batch in rows:
        optimizer.zero_grad()
        loss = criterion(network(x[batch]), y[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.average(losses, weights=batch_weights.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [1, 2])
@pytest.mark.parametrize("model_type", [MLP, GliaMLP, DENN, DNM])
@pytest.mark.parametrize(
    ("kind", "output_count"),
    [
        *(("regression", output_count) for output_count in (1, 2, 3)),
        *(("classification", output_count) for output_count in (2, 3)),
    ],
)
def test_kernel_loss_equals_torch_loss(kind, output_count, model_type, member_count):
    x = torch.rand(140, 6)
    rows = torch.arange(140).view(7, 20)
    if kind == "classification":
        y = torch.randint(output_count, (140,))
    else:
        y = torch.randn(140, output_count) * 3 + 5
    options = {"input_shape": [6], "num_classes": output_count}
    if model_type is not DNM:
        options["hidden"] = [9]
    summaries = [build_summary(kind, output_count, member) for member in range(member_count)]
    models = [model_type(target_summary=summary, **options) for summary in summaries]
    references = [copy.deepcopy(model.network) for model in models]

    population = Population(models) if member_count > 1 else models[0]
    loop = fit_in_loop(population, create_fixed_batches(x, y, rows), max_epochs=1)

    has_two_neurons = (model_type, kind, output_count) == (DNM, "regression", 2)
    assert loop.plan.engine is (EngineKind.TORCH if has_two_neurons else EngineKind.KERNEL)
    for member, (model, reference) in enumerate(zip(models, references, strict=True)):
        summary = summaries[member]
        if model_type is DNM:
            reference.fit_range(x)
        mean_loss = train_with_torch_loss(reference, summary, model.lr, x, y, rows)
        assert_close(model.network.state_dict(), reference.state_dict(), atol=2e-4, rtol=0)
        assert loop.population.metrics[member]["train/loss"] == pytest.approx(mean_loss, rel=1e-4)
        if kind == "regression":
            expected = reference.eval()(x) * torch.tensor(summary["deviation"])
            expected += torch.tensor(summary["mean"])
            assert_close(model.eval()(x), expected, atol=0.01, rtol=0)


def test_temperature_recovers_the_scale_of_logits():
    logits = torch.randn(20_000, 3) * 2
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits * 7, labels, torch.ones(20_000)) == pytest.approx(7, rel=0.03)


@pytest.mark.slow
def test_swarms_stop_separately_and_equal_single_swarms():
    def build_models():
        torch.manual_seed(0)
        sizes = {"input_shape": [2], "num_classes": 2}
        return [SingleBranch(particles=8, iterations=4, **sizes) for _ in range(4)]

    def fit_and_count_epochs(members):
        population = Swarms(members, EarlyStopping("val/accuracy", patience=2, mode="max"))
        create_quiet_trainer(max_epochs=40).fit(population, Spirals(points=20))
        return [population.get_epoch_count(member) for member in range(len(members))]

    members = build_models()
    references = build_models()
    epoch_counts = fit_and_count_epochs(members)
    assert epoch_counts == [fit_and_count_epochs([model])[0] for model in references]
    assert len(set(epoch_counts)) > 1
    x = torch.rand(9, 2)
    for member, reference in zip(members, references, strict=True):
        assert_close(member(x), reference(x))
