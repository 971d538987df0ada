"""The dense models and `Classifier`, under a plain Lightning Trainer."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from lightning_bio.data import Digits
from lightning_bio.errors import InputError
from lightning_bio.models import DENN, MLP, Classifier, GliaMLP
from lightning_bio.train.steps import Scores
from lightning_bio.train.tasks import Classification
from tests.support import create_quiet_trainer


@pytest.mark.parametrize(("model_class", "options"), [(MLP, {}), (GliaMLP, {"glia": 0})])
def test_perceptron_without_glia_equals_the_torch_network(model_class, options):
    torch.manual_seed(1)
    reference = nn.Sequential(nn.Flatten(), nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4))
    torch.manual_seed(1)
    model = model_class([5], input_shape=[2, 3], num_classes=4, **options)
    x = torch.randn(7, 2, 3)
    assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize("glia", [[1, 1, 4], [1, [4]], [1, 4], np.array([1, 1, 4])], ids=repr)
def test_glia_counts_are_given_by_layer_or_by_neuron(glia):
    model = GliaMLP([2, 1], glia=glia, alpha=1, input_shape=[3], num_classes=2)
    strengths = [layer.strength.tolist() for layer in model.modules() if hasattr(layer, "strength")]
    assert strengths == [[1, 1], [4]]


def test_denn_initialization_has_the_authors_bounds():
    model = DENN([64, 32], branches=4, init="denn", input_shape=[500], num_classes=10)
    _, first_layer, _, output_layer = model.network
    for layer, fan in ((first_layer, 64 * 4), (output_layer, 32)):
        assert layer.weight.abs().max().item() == pytest.approx(0.1 * (3 / fan) ** 0.5, rel=0.02)
        assert not layer.bias.any()


@pytest.mark.slow
class TestPlainTrainer:
    @pytest.fixture(scope="class")
    def trainer(self):
        """A Trainer that has fitted a model whose sizes were left to the data."""
        torch.manual_seed(0)
        trainer = create_quiet_trainer(max_epochs=5)
        trainer.fit(GliaMLP([16], glia=2, lr=0.03), Digits(batch_size=64))
        return trainer

    def test_model_learns(self, trainer):
        assert trainer.callback_metrics["val/accuracy"] > 0.9

    def test_checkpoint_loads_with_weights_only(self, trainer):
        trainer.save_checkpoint("model.ckpt")
        model = GliaMLP.load_from_checkpoint("model.ckpt", weights_only=True)
        x = trainer.datamodule.splits.test_x
        assert torch.equal(model.eval()(x), trainer.lightning_module.eval()(x))


@pytest.mark.slow
def test_sanity_validation_changes_no_weights_or_metrics():
    def train_model(sanity_steps):
        torch.manual_seed(0)
        model = GliaMLP([16], theta=0.5)
        trainer = create_quiet_trainer(max_epochs=1, num_sanity_val_steps=sanity_steps)
        trainer.fit(model, Digits(train_size=100))
        return model.state_dict(), dict(trainer.callback_metrics)

    assert_close(train_model(2), train_model(0), atol=0, rtol=0)


@pytest.mark.slow
def test_batch_norm_trains_with_a_last_batch_of_one():
    data = Digits(batch_size=1149)
    assert len(data.samples["train"]) == 1150
    trainer = create_quiet_trainer(max_epochs=1)
    trainer.fit(MLP(norm="batch"), data)
    assert trainer.callback_metrics["train/loss"].isfinite()


def test_accuracy_is_micro_averaged():
    scores = Scores(Classification(), 1)
    labels = torch.tensor([[0] * 9 + [1]])
    outputs = torch.tensor([[[1.0] * 10, [0.0] * 10]])  # always class 0
    losses = labels.float()
    for batch in (slice(0, 9), slice(9, 10)):
        scores.add(outputs[..., batch], labels[:, batch], losses[:, batch])
        scores.flush()
    assert scores.compute() == pytest.approx({"accuracy": 0.9, "loss": 0.1})


def test_classifier_rejects_a_network_for_another_input_shape():
    with pytest.raises(InputError, match=r"shape \(1, 8, 8\)"):
        Classifier(nn.Linear(64, 10)).adapt_to(Digits())


def test_classifier_rejects_a_network_for_another_class_count():
    with pytest.raises(InputError, match="10 classes"):
        Classifier([nn.Flatten(), nn.Linear(64, 3)]).adapt_to(Digits())


@pytest.mark.slow
def test_checkpoints_saved_by_step_are_named_by_the_global_step(tmp_path):
    callback = ModelCheckpoint(tmp_path / "saved", every_n_train_steps=2, save_top_k=-1)
    trainer = create_quiet_trainer(
        max_epochs=3, limit_train_batches=4, callbacks=[callback], enable_checkpointing=True
    )
    trainer.fit(MLP(hidden=[4]), Digits())
    names = {path.stem for path in (tmp_path / "saved").iterdir()}
    assert names == {f"epoch={(step - 1) // 4}-step={step}" for step in range(2, 13, 2)}
