import errno
import json
from contextlib import contextmanager

import pytest
from torch.testing import assert_close


def assert_equal_training(actual, expected, atol):
    """Assert that the `TrainedNetwork`s `actual` and `expected` have equal results.

    The absolute tolerance is `atol` for checkpoints, and 10 times that for metrics and curves.
    """
    assert actual.metrics == pytest.approx(expected.metrics, abs=10 * atol)
    for metric in ("val/loss", "train/loss"):
        expected_history = expected.get_history(metric)
        assert actual.get_history(metric) == pytest.approx(expected_history, abs=10 * atol)
    assert_equal_checkpoints(actual.load_checkpoint(), expected.load_checkpoint(), atol)


def assert_equal_checkpoints(actual, expected, atol):
    assert actual.keys() == expected.keys()
    assert_close(actual["state_dict"], expected["state_dict"], atol=atol, rtol=0)
    for key in ("epoch", "global_step", "loops", "datamodule_hyper_parameters"):
        assert json.dumps(actual[key], sort_keys=True) == json.dumps(expected[key], sort_keys=True)

    (optimizer,) = actual["optimizer_states"]
    (expected_optimizer,) = expected["optimizer_states"]
    assert_close(optimizer["state"], expected_optimizer["state"], atol=atol, rtol=1e-2)
    (group,) = optimizer["param_groups"]
    (expected_group,) = expected_optimizer["param_groups"]
    assert group == {**expected_group, "lr": pytest.approx(expected_group["lr"])}

    metadata = actual["lightning_bio"]
    expected_metadata = expected["lightning_bio"]
    for key in ("stopped", "sizes"):
        assert metadata[key] == expected_metadata[key]
    is_validated = metadata["validated_step"] == actual["global_step"]
    assert is_validated == (expected_metadata["validated_step"] == expected["global_step"])
    assert_close(metadata["streams"]["torch"], expected_metadata["streams"]["torch"])
    assert metadata["samples"]["digests"] == expected_metadata["samples"]["digests"]


@pytest.fixture
def compare_with_lightning():
    """A function like `train_sweep`, which also compares each network with a Trainer's result."""
    from lightning_bio.train.engines.selection import EngineKind
    from tests.train.sweeps import retrain_with_user_callback, train_sweep

    def train_and_compare(options, atol=2e-4, **sweep_options):
        networks = train_sweep(options, **sweep_options)
        for network in networks:
            reference = retrain_with_user_callback(network, test=sweep_options.get("test", False))
            assert reference.plan.engine is EngineKind.LIGHTNING
            assert_equal_training(network, reference, atol)
        return networks

    return train_and_compare


@pytest.fixture
def expect_interruption():
    """A context in which the loop saves each epoch, and must fail after `epoch_count` epochs."""
    from lightning_bio.tracking.checkpoints import RunCheckpoints
    from lightning_bio.train.loop import TrainingLoop

    run_epoch = TrainingLoop._run_epoch

    @contextmanager
    def interrupt_training(epoch_count):
        def run_epoch_or_fail(loop):
            if loop.counters.epoch_count == epoch_count:
                raise OSError(errno.ENOSPC, "No space left on device")
            run_epoch(loop)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunCheckpoints, "is_save_due", lambda self: True)
            patch.setattr(TrainingLoop, "_run_epoch", run_epoch_or_fail)
            with pytest.raises(OSError, match="No space"):
                yield

    return interrupt_training
