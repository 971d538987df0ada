"""The convolutional and recurrent models with glia."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import BasicBlock

from lightning_bio.data import Dinosaurs
from lightning_bio.models import GliaCNN, GliaLSTM, GliaResNet, GliaRNN
from tests.support import create_quiet_trainer, write_imdb


def copy_weights(model, reference):
    """Load the weights of `model` into the torch module `reference`, matching them by order."""
    weights = [value for name, value in model.state_dict().items() if "level" not in name]
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))


def write_small_images(path):
    np.savez(path, x=np.random.default_rng(0).random((40, 1, 4, 4)), y=np.arange(40) % 2)


def create_convolution_stage():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU())


def create_residual_stage():
    shortcut = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4))
    return BasicBlock(3, 4, downsample=shortcut)


@pytest.mark.parametrize(
    ("model_class", "create_stage"),
    [(GliaCNN, create_convolution_stage), (GliaResNet, create_residual_stage)],
)
def test_convolutional_network_without_glia_equals_torch(model_class, create_stage):
    model = model_class([4], [5], glia=0, input_shape=(3, 8, 6), num_classes=2)
    head = nn.Flatten(), nn.Linear(48, 5), nn.ReLU(), nn.Linear(5, 2)
    reference = nn.Sequential(create_stage(), nn.MaxPool2d(2), *head)
    copy_weights(model, reference)
    x = torch.randn(7, 3, 8, 6)
    assert_close(model(x), reference(x))


def test_lstm_without_glia_equals_torch_on_image_rows():
    model = GliaLSTM(5, glia=0, input_shape=(1, 6, 4), num_classes=2)
    lstm = nn.LSTM(4, 5, batch_first=True)
    output_layer = nn.Linear(5, 2)
    copy_weights(model, nn.ModuleList([lstm, output_layer]))
    x = torch.randn(3, 1, 6, 4)
    states, _ = lstm(x[:, 0])
    assert_close(model(x), output_layer(states[:, -1]))


def test_rnn_without_glia_scores_as_torch_does_without_padding():
    vocabulary = list("_?\nab")
    model = GliaRNN(
        hidden=5, embedding=3, glia=0, vocabulary=vocabulary, input_shape=[4], num_classes=1
    )
    embedding = nn.Embedding(5, 3)
    rnn = nn.RNN(3, 5)
    output_layer = nn.Linear(5, 5)
    copy_weights(model, nn.ModuleList([embedding, rnn, output_layer]))
    states = [rnn(embedding(torch.tensor(prefix)))[0] for prefix in ([2, 3], [2, 4, 3])]
    logits = output_layer(torch.cat(states)).detach()
    next_tokens = torch.tensor([3, 2, 4, 3, 2])
    loss = nn.functional.cross_entropy(logits, next_tokens)
    accuracy = (logits.argmax(1) == next_tokens).float().mean()

    padded_lines = torch.tensor([[2, 3, 2, 0], [2, 4, 3, 2]])
    assert_close(model.training_step([padded_lines], 0), loss)
    model.train_scores.flush()
    metrics = {name: values[0] for name, values in model.train_scores.compute().items()}
    assert_close(metrics, {"loss": loss, "accuracy": accuracy, "perplexity": loss.exp()})


@pytest.mark.slow
class TestTextGeneration:
    @pytest.fixture(scope="class")
    def trainer(self, tmp_path_factory):
        path = tmp_path_factory.mktemp("lines") / "lines.txt"
        path.write_text("abcd\nabcde\nabc")
        torch.manual_seed(0)
        trainer = create_quiet_trainer(max_epochs=40)
        trainer.fit(GliaRNN(lr=0.03), Dinosaurs(path, val_size=0, test_size=0))
        return trainer

    def test_perplexity_is_the_exponential_of_the_loss(self, trainer):
        metrics = trainer.callback_metrics
        assert_close(metrics["train/perplexity"], metrics["train/loss"].exp())

    def test_samples_are_the_training_lines(self, trainer):
        lines = trainer.lightning_module.sample(30, temperature=0.7, seed=0)
        assert set(lines) == {"abc", "abcd", "abcde"}

    def test_temperature_0_is_deterministic(self, trainer):
        assert len(set(trainer.lightning_module.sample(30, temperature=0))) == 1

    def test_high_temperature_varies_the_samples(self, trainer):
        assert len(set(trainer.lightning_module.sample(30, temperature=5, seed=0))) > 10


class TestRnnRun:
    @pytest.fixture(scope="class")
    def run(self, shared_cli):
        lines = [f"xyz{index}" for index in range(50)]
        (shared_cli.directory / "lines.txt").write_text("\n".join(lines))
        options = "--data Dinosaurs --data.path=lines.txt --model.lr=0.01 --trainer.max_epochs=6"
        (run,) = shared_cli.run("fit --model GliaRNN", options)
        return run

    def test_samples_are_logged(self, shared_cli, run):
        assert len(shared_cli.get_artifact_path(run, "samples.txt").read_text().splitlines()) == 10

    def test_new_file_is_read_with_the_training_vocabulary(self, shared_cli, run):
        lines = [f"{index}é" for index in range(50)]
        (shared_cli.directory / "new.txt").write_text("\n".join(lines))
        command = "test --data.path=new.txt --model.temperature=3 --ckpt_path"
        (test_run,) = shared_cli.run(command, run["run_id"])
        assert test_run["metrics"]["test/loss"] > run["metrics"]["val/loss"]
        assert "é" not in shared_cli.get_artifact_path(test_run, "samples.txt").read_text()

    def test_checkpoint_generates_without_its_data(self, shared_cli, run):
        model = GliaRNN.load_from_checkpoint(shared_cli.get_artifact_path(run), weights_only=True)
        (line,) = model.sample(1, temperature=0)
        assert line.startswith("xyz")


def test_bag_and_token_models_learn_imdb_in_one_sweep(cli):
    write_imdb("aclImdb_v1.tar.gz")
    grid = [{"model": ["GliaMLP"]}, {"model": ["GliaLSTM"], "data.representation": ["tokens"]}]
    runs = cli.run(
        "sweep --model MLP --model.lr=0.03 --trainer.max_epochs=3",
        "--data IMDB --data.root=. --data.batch_size=8",
        sweep={"grid": grid, "seeds": 2, "test": True},
    )
    assert [run["metrics"]["test/accuracy"] for run in runs] == [1] * 4


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--model GliaLSTM", ["GliaLSTM", "representation=tokens"]),
        ("--model MLP --data.representation=tokens", ["MLP", "values", "tokens"]),
    ],
)
def test_model_for_another_text_representation_is_rejected(cli, options, names):
    write_imdb("aclImdb_v1.tar.gz")
    error = cli.expect_error("fit --data IMDB --data.root=.", options)
    for name in names:
        assert name in error


class TestConvolutionalSearch:
    @pytest.fixture(scope="class")
    def trial_params(self, shared_cli):
        write_small_images(shared_cli.directory / "images.npz")
        runs = shared_cli.run(
            "search --config configs/glia/search_conv_fashion.yaml",
            "--search.population=3 --search.generations=2 --trainer.max_steps=1",
            "--data Arrays --data.path=images.npz",
        )
        return [run["params"] for run in runs]

    def test_model_class_and_depth_vary(self, trial_params):
        assert {params["model"] for params in trial_params} == {"GliaCNN", "GliaResNet"}
        assert len({len(params["model.channels"]) for params in trial_params}) > 1

    def test_each_channel_and_hidden_unit_has_a_glia_count(self, trial_params):
        for params in trial_params:
            layer_sizes = [len(counts) for counts in params["model.glia"]]
            assert layer_sizes == [*params["model.channels"], 128]


def test_recurrent_search_gives_each_unit_a_glia_count(cli):
    write_small_images("images.npz")
    space = {
        "model.hidden": {"low": 3, "high": 9},
        "model.glia": {"low": 0, "high": 3, "per_neuron": True},
        "model.tau": {"low": 0, "high": 4},
    }
    runs = cli.run(
        "search --model GliaLSTM --data Arrays --data.path=images.npz --trainer.max_epochs=1",
        search={"space": space, "population": 3, "generations": 1},
    )
    for run in runs:
        (counts,) = run["params"]["model.glia"]
        assert len(counts) == run["params"]["model.hidden"]
