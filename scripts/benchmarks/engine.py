"""Changed options and user-defined layers against the built-in glia: 20 MLPs on MNIST."""

from functools import partial

from tabulate import tabulate

from benchmarks.harness import time_benchmarks, time_command
from benchmarks.user_layers import LAYERS

_SWEEP = "sweep --data=MNIST --sweep.seeds=20 --trainer.max_epochs=10"
_GLIA = "--model=GliaMLP --model.hidden=[18] --model.activation=sigmoid"
_GLIA_WITH_ADAM = f"{_GLIA} --model.lr=0.001"
_USER_NETWORK = "--model=Classifier --model.network=benchmarks.user_layers.UserNetwork"
_EARLY_STOPPING = "--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val/loss"
VARIANTS = {
    "GliaMLP": _GLIA_WITH_ADAM,
    "dropout": f"{_GLIA_WITH_ADAM} --model.dropout=0.2",
    "early stopping": f"{_GLIA_WITH_ADAM} {_EARLY_STOPPING} --trainer.callbacks.patience=99",
    "SGD": f"{_GLIA} --optimizer=SGD --optimizer.lr=0.1 --optimizer.momentum=0.9",
    "a split for each": f"{_GLIA_WITH_ADAM} --sweep.vary_data=true",
    **{name: f"{_USER_NETWORK} --model.network.layer={name}" for name in LAYERS},
}


def run_suite(repeat_count: int) -> None:
    benchmarks = {
        name: partial(time_command, f"{_SWEEP} {options}".split(), "val/accuracy")
        for name, options in VARIANTS.items()
    }
    timings = time_benchmarks(benchmarks, repeat_count)
    rows = []
    for name, timing in timings.items():
        ratio = timing.seconds / timings["GliaMLP"].seconds
        rows.append([name, timing.seconds, ratio, 100 * timing.score, timing.peak_gb])
    print(tabulate(rows, ["", "seconds", "multiple", "accuracy, %", "peak GB"], floatfmt=".2f"))
