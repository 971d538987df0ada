"""Recurrent networks with glia."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_bio.errors import InputError, check_range
from lightning_bio.models.mlp import GliaCounts, split_glia_counts
from lightning_bio.nn import GliaLSTMLayer, GliaRNNLayer
from lightning_bio.nn.glia import ALPHA, GAMMA, THETA
from lightning_bio.nn.recurrent import TAU
from lightning_bio.train.supervised import Supervised
from lightning_bio.train.tasks import PADDING, NextToken

MAX_UNITS = 8192
_SPECIAL_TOKEN_COUNT = 2  # padding and the unknown character, which are never generated
_LINE_BREAK = "\n"


class Recurrent(Supervised):
    """One recurrent layer with glia, and a dense output. With glia=0 it is plain.

    Args:
        hidden: The recurrent layer's width, as a number or, like the other models', in a list.
        embedding: The size of a token's embedding.
        glia: Glia per neuron: one count for all, or a list with a count for each neuron.
        alpha: The strength of one glial cell, in [0, 1]. Only the product of alpha and glia
            matters.
        gamma: The decay factor: the fraction of its activity that a cell keeps at each step in
            which it does not fire, in [0, 1].
        theta: The threshold: a neuron's glia fire when its output is above this, in [0, 1].
        tau: The refractory period: the steps after firing in which a cell cannot fire again.
    """

    def __init__(
        self,
        hidden: int | list[int] = 64,
        embedding: int = 32,
        glia: GliaCounts = 1,
        alpha: float = ALPHA,
        gamma: float = GAMMA,
        theta: float = THETA,
        tau: int = TAU,
        **kwargs: Any,
    ) -> None:
        widths = [hidden] if isinstance(hidden, int) else hidden
        if len(widths) != 1:
            raise InputError(f"there is one recurrent layer, so hidden cannot be {hidden}")
        check_range("hidden", widths[0], 1, MAX_UNITS)
        check_range("embedding", embedding, 1, MAX_UNITS)
        self.units = widths[0]
        super().__init__(**kwargs)

    def get_layer_options(self) -> dict[str, Any]:
        """Return the keyword arguments of the recurrent layer."""
        glia_options = {name: self.hparams[name] for name in ("alpha", "gamma", "theta", "tau")}
        (count,) = split_glia_counts(self.hparams["glia"], [self.units])
        return {"hidden_size": self.units, "batch_first": True, "count": count, **glia_options}

    def compute_input_size(self, input_shape: Sequence[int]) -> int:
        """Return the number of values per time step of `input_shape`. An image's steps are rows."""
        if len(input_shape) not in (2, 3):
            raise InputError(
                f"{type(self).__name__} takes sequences, not samples of shape {tuple(input_shape)};"
                " use --data Series for a table, and --data.representation=tokens for text"
            )
        return math.prod(input_shape) // input_shape[-2]


def convert_to_sequence(x: Tensor) -> Tensor:
    """Return `x` as (batch, steps, values). Each pixel row of an image is a step."""
    return x.transpose(1, 2).flatten(2) if x.ndim == 4 else x


class GliaLSTM(Recurrent):
    """Reads tokens, an image row by row, or (steps, values), and predicts from its last state."""

    input_kinds = ("values", "tokens")

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build an embedding if there is a vocabulary, an LSTM with glia, and a linear readout."""
        vocabulary = self.hparams["vocabulary"]
        if vocabulary is None:
            input_size = self.compute_input_size(input_shape)
            embedding = None
        else:
            input_size = self.hparams["embedding"]
            embedding = nn.Embedding(len(vocabulary), input_size, PADDING)
            # At torch's scale, a rare word's few updates would never outweigh its initial values.
            embedding.weight.data.mul_(0.1)
        lstm = GliaLSTMLayer(input_size, **self.get_layer_options())
        # A positive forget-gate bias lets early steps affect the output from the start of training.
        lstm.get_parameter("bias_hh_l0").data[self.units : 2 * self.units] += 1
        return _LSTMReadout(embedding, lstm, nn.Linear(self.units, num_classes))


class _LSTMReadout(nn.Module):
    """Maps a batch of sequences to (batch, outputs), from the LSTM's last hidden state."""

    def __init__(self, embedding: nn.Embedding | None, lstm: nn.Module, output: nn.Linear) -> None:
        super().__init__()
        self.embedding = embedding
        self.lstm = lstm
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding is None:
            _, (h, _) = self.lstm(convert_to_sequence(x))
        else:
            _, (h, _) = self.lstm(self.embedding(x), lengths=torch.sum(x != PADDING, 1))
        return self.output(h[0])


class GliaRNN(Recurrent):
    """Predicts each next character of a line. Loss and accuracy are means over characters.

    Given (steps, values), or an image row by row, it predicts from its last state.

    Args:
        samples: The number of lines to generate for the run's samples.txt.
        temperature: The sampling temperature for those lines; 0 takes the likeliest character.
    """

    input_kinds = ("lines", "values")

    def __init__(self, *, samples: int = 10, temperature: float = 0.8, **kwargs: Any) -> None:
        check_range("samples", samples, 0, 100_000)
        check_range("temperature", temperature, 0)
        super().__init__(**kwargs)

    def make_network(self, input_shape: Sequence[int], num_classes: int) -> nn.Module:
        """Build an RNN with glia: a next-token model if there is a vocabulary, else a readout."""
        if self.hparams["vocabulary"] is None:
            rnn = GliaRNNLayer(self.compute_input_size(input_shape), **self.get_layer_options())
            return _RNNReadout(rnn, nn.Linear(self.units, num_classes))
        self.task = NextToken()
        self.reset_scores(1)
        vocabulary_size = len(self.hparams["vocabulary"])
        embedding = nn.Embedding(vocabulary_size, self.hparams["embedding"])
        rnn = GliaRNNLayer(self.hparams["embedding"], **self.get_layer_options())
        return _NextToken(embedding, rnn, nn.Linear(self.units, vocabulary_size))

    @torch.no_grad()
    def sample(
        self,
        count: int = 10,
        temperature: float = 1.0,
        seed: int | None = None,
        max_length: int = 200,
    ) -> list[str]:
        """Generate `count` lines of up to `max_length` characters. `temperature` 0 is greedy."""
        check_range("temperature", temperature, 0)
        if not isinstance(self.network, _NextToken):
            raise InputError("only a GliaRNN that was trained on lines can generate text")
        vocabulary = self.hparams["vocabulary"]
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        line_break = vocabulary.index(_LINE_BREAK)
        tokens = torch.full((count, 1), line_break)
        state = None
        for step in range(max_length):
            if (tokens[:, 1:] == line_break).any(1).all():
                break
            logits, state = self.network.predict_next(tokens[:, -1:].to(self.device), state)
            logits = logits[:, 0, _SPECIAL_TOKEN_COUNT:].cpu().double()
            if step == 0:
                logits[:, line_break - _SPECIAL_TOKEN_COUNT] = -torch.inf  # no line is empty
            probabilities = (logits / max(temperature, 1e-9)).softmax(1)
            indices = torch.multinomial(probabilities, 1, generator=generator)
            tokens = torch.cat([tokens, indices + _SPECIAL_TOKEN_COUNT], 1)
        texts = ("".join(vocabulary[token] for token in row) for row in tokens.tolist())
        return [text.split(_LINE_BREAK)[1] for text in texts]

    def build_artifacts(self, data: object) -> dict[str, Any]:
        if self.hparams["vocabulary"] is None:
            return {}
        lines = self.sample(self.hparams["samples"], self.hparams["temperature"], seed=0)
        return {"samples.txt": "\n".join(lines) + "\n"} if lines else {}


class _RNNReadout(nn.Module):
    """Maps a batch of sequences to (batch, outputs), from the RNN's last hidden state."""

    def __init__(self, rnn: GliaRNNLayer, output: nn.Linear) -> None:
        super().__init__()
        self.rnn = rnn
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(convert_to_sequence(x))
        return self.output(states[:, -1])


class _NextToken(nn.Module):
    """Maps tokens (batch, steps) to the logits of each next token, (batch, steps, vocabulary)."""

    def __init__(self, embedding: nn.Embedding, rnn: GliaRNNLayer, output: nn.Linear) -> None:
        super().__init__()
        self.embedding = embedding
        self.rnn = rnn
        self.output = output

    def forward(self, tokens: Tensor) -> Tensor:
        return self.predict_next(tokens, None)[0]

    def predict_next(self, tokens: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the RNN over `tokens` from `state`, and return the logits and its final state."""
        lengths = (tokens != PADDING).sum(1)
        states, final_state = self.rnn(self.embedding(tokens), state, lengths)
        return self.output(states), final_state
