"""`TrainingLoop` computes what a Trainer does, and each resumes the other's checkpoints."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.testing import assert_close

from lightning_bio.data import Digits
from lightning_bio.errors import InputError
from lightning_bio.models import MLP, GliaMLP, Population
from lightning_bio.train.base_population import SingleNetwork
from lightning_bio.train.engines.selection import EngineKind
from lightning_bio.train.loop_checkpoints import build_final_checkpoint, load_checkpoint
from lightning_bio.train.stopping import MemberStopping
from tests.support import create_quiet_trainer
from tests.train.loops import build_loop, fit_in_loop

SIZES = {"input_shape": [64], "num_classes": 10}
STEPS_PER_EPOCH = 7


@pytest.fixture(scope="module")
def data():
    """`STEPS_PER_EPOCH` batches, of which the last is smaller."""
    return Digits(train_size=210)


def build_model(rates=(0.01,), **options):
    """Return one model, or a population if there are several `rates`."""
    torch.manual_seed(0)
    members = [GliaMLP([16], lr=lr, theta=1, weight_decay=0.1, **SIZES, **options) for lr in rates]
    return members[0] if len(rates) == 1 else Population(members)


def assert_loop_equals_trainer(data, trainer_options, tolerance, **model_options):
    """Train equal models in a Trainer and in the loop, compare them, and return the loop's plan.

    Both are built with `model_options` and trained on `data` with `trainer_options`. Their weights
    may differ by at most `tolerance`.
    """
    expected = build_model(lr_decay=0.1, **model_options)
    trainer = create_quiet_trainer(**trainer_options)
    trainer.fit(expected, data)
    model = build_model(lr_decay=0.1, **model_options)
    loop = fit_in_loop(model, data, **trainer_options)

    assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
    for member, metrics in enumerate(loop.population.metrics):
        prefix = f"{member}/" if isinstance(model, Population) else ""
        for name, value in metrics.items():
            expected_value = float(trainer.callback_metrics[prefix + name])
            assert value == pytest.approx(expected_value, abs=max(tolerance, 1e-6))
    assert loop.population.ended_members[0]["loops"]["fit_loop"] == trainer.fit_loop.state_dict()
    return loop.plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "activation", "torch_layers"),
    [
        pytest.param([0.01], nn.Tanh(), (), id="single"),
        pytest.param([0.01, 0.002], nn.Tanh(), (), id="population"),
        pytest.param([0.01, 0.002], nn.ELU(), ("layer 2 (Glia)",), id="torch layer"),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2},
        {"max_steps": 10},
        {"max_epochs": 2, "limit_train_batches": 3},
        {"max_epochs": 1, "val_check_interval": 3},
        {"max_epochs": 3, "limit_train_batches": 0.5, "check_val_every_n_epoch": 2},
    ],
    ids="-".join,
)
def test_kernel_engine_equals_a_trainer(data, options, rates, activation, torch_layers):
    plan = assert_loop_equals_trainer(data, options, 2e-4, rates=rates, activation=activation)
    assert plan.engine is EngineKind.KERNEL
    assert plan.torch_layers == torch_layers


@pytest.mark.slow
@pytest.mark.parametrize("rates", [[0.01], [0.01, 0.002]], ids=["single", "population"])
@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 4, "precision": "bf16-mixed"},
        {"max_steps": 4, "precision": "64-true"},
        {"max_epochs": 1, "accumulate_grad_batches": 3},
        {"max_steps": 4, "gradient_clip_val": 0.1},
        {"max_steps": 4, "gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    ],
    ids="-".join,
)
def test_torch_engine_equals_a_trainer_exactly(data, options, rates):
    plan = assert_loop_equals_trainer(data, options, 0, rates=rates, activation=nn.Tanh())
    assert plan.engine is EngineKind.TORCH
    assert plan.torch_layers == ()


@pytest.mark.slow
def test_trainer_and_loop_resume_each_others_checkpoints(data):
    expected = build_model()
    create_quiet_trainer(max_epochs=3).fit(expected, data)

    first_loop = fit_in_loop(build_model(), data, max_epochs=1)
    torch.save(build_final_checkpoint(first_loop, 0), "1.ckpt")
    trainer = create_quiet_trainer(max_epochs=2)
    trainer.fit(GliaMLP.load_from_checkpoint("1.ckpt"), data, ckpt_path="1.ckpt")
    trainer.save_checkpoint("2.ckpt")
    model = build_model()
    loop = build_loop(model, data, max_epochs=3)
    load_checkpoint(loop, torch.load("2.ckpt"))
    loop.fit()

    assert loop.counters.step_count == 3 * STEPS_PER_EPOCH
    assert_close(model.state_dict(), expected.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_resumption_continues_an_epoch_that_max_steps_ended(data):
    expected = build_model()
    fit_in_loop(expected, data, max_steps=17)
    checkpoint = build_final_checkpoint(fit_in_loop(build_model(), data, max_steps=10), 0)
    model = build_model()
    loop = build_loop(model, data, max_steps=17)
    load_checkpoint(loop, checkpoint)
    loop.fit()
    assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_best_weights_do_not_depend_on_min_delta(data):
    # No gain reaches `min_delta`, so training stops after 4 epochs, of which the last is best.
    stopping = EarlyStopping("val/loss", min_delta=10, patience=3)
    model = build_model([0.001])
    loop = fit_in_loop(SingleNetwork(model, stopping), data, max_epochs=10)
    expected = build_model([0.001])
    fit_in_loop(expected, data, max_epochs=4)
    assert loop.counters.epoch_count == 4
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({"patience": 2}, [3, 4, 2, 2, 2.5, 1]),
        ({"patience": 2, "min_delta": 0.1}, [0.7, 0.6, 0.5, 0.45, 0.42, 0.1]),
        (
            {"patience": 2, "min_delta": 0.1, "mode": "max"},
            [0.1, 0.2, 0.3, 0.4, 0.45, 0.47, 0.48, 1],
        ),
        ({"stopping_threshold": 0.3}, [0.5, 0.3, 0.2, 0.1]),
        ({"divergence_threshold": 0.3, "mode": "max"}, [0.5, 0.3, 0.2, 0.1]),
        ({}, [2, 1, math.nan, 0]),
        ({"check_finite": False, "patience": 2}, [2, math.nan, math.inf, 0]),
    ],
)
def test_member_stopping_equals_early_stopping(data, options, scores):
    scores = torch.tensor(scores, dtype=torch.float32).tolist()

    class ScriptedMLP(MLP):
        def on_train_epoch_end(self):
            self.log("score", scores[self.current_epoch])

    callback = EarlyStopping("score", check_on_train_epoch_end=True, **options)
    trainer = create_quiet_trainer(
        max_epochs=len(scores), limit_train_batches=1, limit_val_batches=0, callbacks=callback
    )
    trainer.fit(ScriptedMLP([2]), data)
    stopping = MemberStopping(EarlyStopping("score", **options))
    for epoch in range(trainer.current_epoch):
        assert not stopping.should_stop
        stopping.update(scores[epoch], epoch, dict)
    assert stopping.should_stop
    state = stopping.get_callback_states()[callback.state_key]
    for name in ("wait_count", "stopped_epoch", "best_score"):
        assert state[name] == getattr(callback, name)


def test_validation_restores_each_modules_training_mode(data):
    model = MLP([4], "relu", "batch", **SIZES)
    (norm,) = (module for module in model.modules() if isinstance(module, nn.BatchNorm1d))
    frozen = nn.Dropout().eval()
    model.network.append(frozen)
    fit_in_loop(model, data, max_epochs=2, limit_train_batches=2, gradient_clip_val=1)
    assert norm.training
    assert not frozen.training


@pytest.mark.parametrize(
    ("option", "value"),
    [("limit_train_batches", 0.01), ("val_check_interval", STEPS_PER_EPOCH + 1)],
)
def test_option_that_does_not_fit_the_batch_count_is_rejected(data, option, value):
    with pytest.raises(InputError, match=f"trainer.{option}={value}"):
        build_loop(build_model(), data, max_epochs=1, **{option: value})
