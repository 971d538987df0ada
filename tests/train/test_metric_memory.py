"""The metrics of many classes are computed in chunks."""

import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch.profiler import ProfilerActivity, profile

from lightning_bio.train.tasks import Classification

CLASS_COUNT = 60
SAMPLE_COUNT = 1003


@pytest.fixture
def predictions(monkeypatch):
    """(classes, samples) outputs and their labels, which span 26 chunks."""
    monkeypatch.setattr("lightning_bio.train.tasks._VALUES_PER_CHUNK", 2400)
    labels = torch.arange(SAMPLE_COUNT) % CLASS_COUNT
    outputs = torch.randn(CLASS_COUNT, SAMPLE_COUNT) + torch.nn.functional.one_hot(labels).t()
    return outputs, labels


@pytest.mark.slow
def test_metrics_allocate_less_memory_than_the_outputs(predictions):
    outputs, labels = predictions
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        Classification().compute_all_metrics(outputs, labels)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    allocated_bytes = torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0)
    assert 0 < allocated_bytes.max() < outputs.nbytes


@pytest.mark.slow
def test_chunked_metrics_equal_scikit_learn(predictions):
    outputs, labels = predictions
    metrics = Classification().compute_all_metrics(outputs, labels)
    probabilities = outputs.double().softmax(0).t()
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert metrics["loss"] == pytest.approx(log_loss(labels, probabilities))
