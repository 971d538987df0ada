"""Glia MLPs on IMDB's bags of words, against plain loops with a dense layer or an EmbeddingBag."""

import multiprocessing
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from benchmarks.harness import (
    GLIA_MLP_OPTIONS,
    Benchmark,
    Timing,
    count_cores,
    run_isolated,
    time_benchmarks,
    time_call,
    time_command,
)
from benchmarks.plain_torch import Glia, GliaMLP, train_network
from benchmarks.stock_lightning import fit_network

NETWORK_COUNT = 10
WIDTH = 18
EPOCH_COUNT = 5
BATCH_SIZE = 128
VAL_SIZE = 2500
_OPTIONS = f"""{GLIA_MLP_OPTIONS} --model.hidden=[{WIDTH}] --data IMDB --data.val_size={VAL_SIZE}
    --trainer.max_epochs={EPOCH_COUNT}"""


class _EmbeddingBagNetwork(nn.Module):
    """A glia MLP whose inputs are the indices of texts, whose tokens it looks up."""

    def __init__(self, bags: Tensor) -> None:
        super().__init__()
        self.texts = bags.nonzero()[:, 1].split(bags.sum(1).tolist())
        self.embedding = nn.EmbeddingBag(bags.shape[1], WIDTH, mode="sum")
        self.glia = Glia(WIDTH)
        self.bias = nn.Parameter(torch.zeros(WIDTH))
        self.output = nn.Linear(WIDTH, 2)

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.embedding.weight, -0.01, 0.01)
        self.output.reset_parameters()

    def forward(self, text_indices: Tensor) -> Tensor:
        texts = [self.texts[index] for index in text_indices.tolist()]
        offsets = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
        preactivations = self.embedding(torch.cat(texts), offsets) + self.bias
        return self.output(self.glia(preactivations.sigmoid()))


@dataclass(frozen=True)
class _RivalInputs:
    x: Tensor
    y: Tensor
    sparse_network: _EmbeddingBagNetwork | None = None


_rival_inputs: _RivalInputs  # a global, so that forked workers inherit it without pickling


def run_suite(repeat_count: int) -> None:
    sweep_args = f"sweep {_OPTIONS} --sweep.seeds={NETWORK_COUNT}".split()
    benchmarks: dict[str, Benchmark] = {
        "sweep": partial(time_command, sweep_args, "val/accuracy"),
        "fit": partial(time_command, f"fit {_OPTIONS}".split(), "val/accuracy"),
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "bags.pt")
        run_isolated(partial(_save_bags, path))
        for layer_name, is_sparse in (("dense", False), ("EmbeddingBag", True)):
            time_rival = partial(_time_plain_torch, path, is_sparse)
            benchmarks[f"sweep: tuned, {layer_name}"] = partial(time_rival, NETWORK_COUNT, 1)
            for thread_count in {1, count_cores()}:
                name = f"fit: plain, {layer_name}, {thread_count} threads"
                benchmarks[name] = partial(time_rival, 1, thread_count)
        benchmarks["fit: stock"] = partial(_time_stock_lightning, path)
        timings = time_benchmarks(benchmarks, repeat_count)
    rows = []
    for name, timing in sorted(timings.items()):
        command, _, _ = name.partition(":")
        ratio = timing.seconds / timings[command].seconds
        rows.append([name, timing.seconds, ratio, 100 * timing.score])
    print(tabulate(rows, ["", "seconds", "ratio", "accuracy, %"], floatfmt=".2f"))


def _time_plain_torch(path: Path, is_sparse: bool, network_count: int, thread_count: int) -> Timing:
    global _rival_inputs
    torch.set_num_threads(thread_count)
    bags, y = torch.load(path)
    if is_sparse:
        _rival_inputs = _RivalInputs(torch.arange(len(y)), y, _EmbeddingBagNetwork(bags))
    else:
        _rival_inputs = _RivalInputs(bags.float(), y)
    torch.optim.Adam([torch.zeros(1)])  # triggers a lazy import before the timing starts
    start_time = time.perf_counter()
    if network_count == 1:
        accuracies = [_train_rival(0)]
    else:
        with multiprocessing.get_context("fork").Pool(count_cores()) as pool:
            accuracies = pool.map(_train_rival, range(network_count), chunksize=1)
    return Timing(time.perf_counter() - start_time, statistics.fmean(accuracies))


def _train_rival(seed: int) -> float:
    torch.manual_seed(seed)
    inputs = _rival_inputs
    network: nn.Module
    if inputs.sparse_network is None:
        network = GliaMLP(inputs.x.shape[1], [WIDTH], 2)
    else:
        inputs.sparse_network.reset_parameters()
        network = inputs.sparse_network
    return train_network(network, inputs.x, inputs.y, BATCH_SIZE, EPOCH_COUNT, VAL_SIZE)


def _time_stock_lightning(path: Path) -> Timing:
    bags, y = torch.load(path)
    dataset = TensorDataset(bags.float(), y)
    network = GliaMLP(bags.shape[1], [WIDTH], 2)
    fit_network(network, Subset(dataset, [0, 1]), 1, BATCH_SIZE, 1)  # creates the database
    train_size = len(y) - VAL_SIZE
    return Timing(time_call(fit_network, network, dataset, train_size, BATCH_SIZE, EPOCH_COUNT))


def _save_bags(path: Path) -> Timing:
    """Save the shuffled reviews to `path`, since the rivals must not import Lightning."""
    from lightning_bio.data import IMDB

    data = IMDB()
    data.setup("fit")
    samples = data.samples["train"]
    rows = torch.randperm(len(samples.y))
    bags = torch.cat([samples.x.index_select(0, chunk).bool() for chunk in rows.split(1000)])
    torch.save([bags, samples.y[rows]], path)
    return Timing(0)
