"""The interface of an engine, and the engines that run in torch."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from itertools import islice

import torch
from lightning.pytorch.plugins import Precision
from torch import Tensor
from torch.optim import Optimizer

from lightning_bio.batches import Batches, EpochIterator
from lightning_bio.optim.stepping import MemberRates, OptimizerStep
from lightning_bio.train.steps import Batch, Scores, TaskSteps
from lightning_bio.train.swarms import SwarmSteps

StepFunction = Callable[[], None]


def convert_batch(batch: Batch, precision: Precision) -> Batch:
    """Return `batch` in the dtype of `precision`. Autocast needs no conversion."""
    return precision.convert_input(batch) if precision.precision == "64-true" else batch


class Engine(ABC):
    """Runs training steps on the tensors of `model` in place, and adds to its `train_scores`."""

    max_steps_per_call = 2000
    """The limit for `run_steps`. Between calls the loop reports progress and checks the time."""

    def __init__(self, model: TaskSteps, optimizer: Optimizer, batches: Batches) -> None:
        self.model = model
        self.batches = batches
        member_rates = getattr(model, "member_rates", MemberRates())
        self.optimizer_step = OptimizerStep(optimizer, member_rates)

    def mask_rows(self, rows: Set[int]) -> None:  # noqa: B027
        """Allow the engine to skip `rows` of the population, whose members have ended."""

    @abstractmethod
    def run_steps(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        """Take a step on the next batches of `epoch` for each learning rate in `rates`."""


class TorchEngine(Engine):
    """Runs the model's loss under autograd, without a Trainer's overhead.

    Args:
        precision: A Trainer's precision plugin.
        batches_per_step: The number of batches whose gradients are accumulated.
        clip_gradients: Is called before each optimizer step.
    """

    max_steps_per_call = 50

    def __init__(
        self,
        model: TaskSteps,
        optimizer: Optimizer,
        batches: Batches,
        precision: Precision,
        batches_per_step: int = 1,
        clip_gradients: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(model, optimizer, batches)
        self.precision = precision
        self._batches_per_step = batches_per_step
        self._clip_gradients = clip_gradients

    def run_steps(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        for rate in rates:
            self._run_step(islice(epoch, self._batches_per_step), self.model.train_scores, rate)

    def _run_step(self, batches: Iterable[Batch], scores: Scores, rate: float | Tensor) -> None:
        """Take one optimizer step on `batches` at the learning rate `rate`, and add to `scores`."""
        for index, batch in enumerate(batches):
            with self.precision.forward_context():
                converted_batch = convert_batch(batch, self.precision)
                loss = self.model.compute_training_loss(converted_batch, scores)
            if index == 0:
                self.optimizer_step.zero_grad()  # after the forward pass, as in Lightning
            if self._batches_per_step > 1:
                loss = loss / self._batches_per_step
            loss.backward()
        if self._clip_gradients:
            self._clip_gradients()
        self.optimizer_step(rate)


class SwarmEngine(Engine):
    """Steps a `ParticleSwarm`, whose one step per epoch reads all training samples."""

    model: SwarmSteps

    def __init__(self, model: SwarmSteps, swarm: Optimizer) -> None:
        self.model = model
        self._swarm = swarm

    def run_steps(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        self._swarm.step()
        self.model.score_training_samples()


def capture_cuda_graph(step: StepFunction) -> StepFunction:
    """Run `step` once, capture it as a CUDA graph, and return the function that replays it."""
    # Libraries initialize at their first call in a stream, and that must not be captured.
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with _disable_garbage_collection(), torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collect garbage now, and not during the block.

    An earlier Trainer's graph is cyclic garbage, and freeing it would invalidate a capture.
    """
    was_enabled = gc.isenabled()
    gc.collect()  # this also frees that graph's memory for the new one
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphEngine(TorchEngine):
    """Replays the training step as a CUDA graph, with one launch per step.

    A replay runs no Python, so whatever differs between steps is copied into static tensors.

    Args:
        capture: A function like `capture_cuda_graph`.
    """

    max_steps_per_call = Engine.max_steps_per_call

    def __init__(
        self,
        model: TaskSteps,
        optimizer: Optimizer,
        batches: Batches,
        precision: Precision,
        capture: Callable[[StepFunction], StepFunction] = capture_cuda_graph,
    ) -> None:
        super().__init__(model, optimizer, batches, precision)
        device = batches.samples.y.device
        self._scores = Scores(model.task, len(model.train_scores.totals))
        self._scores.move_totals(device)
        self._indices = torch.zeros(1, batches.sizes[0], dtype=torch.long, device=device)
        self._rate = torch.empty((), device=device)
        self._capture = capture
        self._replay: StepFunction | None = None

    def run_steps(self, epoch: EpochIterator, rates: Sequence[float]) -> None:
        """Train a batch of `epoch` at each learning rate in `rates`, by replaying the graph."""
        self._scores.totals.zero_()
        sample_indices, _ = epoch.take_batches(len(rates))
        for indices, rate in zip(sample_indices.unbind(1), rates, strict=True):
            self._indices.copy_(indices)
            self._rate.fill_(rate)
            if self._replay is None:
                self._replay = self._capture(self._run_static_step)
            else:
                self._replay()
        self.model.train_scores.update(self._scores.totals)

    def _run_static_step(self) -> None:
        """Train on the batch in the static index buffer; this is the step that is captured."""
        labels = self.batches.samples.y.index_select(0, self._indices[0])
        batch = self.batches.gather_batch(self._indices, labels[None])
        self._run_step([batch], self._scores, self._rate)
        self._scores.flush()
