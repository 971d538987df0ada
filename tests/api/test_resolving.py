"""Numbers are resolved without the parser, and a Python call means what its command line does."""

import json
import os
import random
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything

from lightning_bio.api.options import parse_call, parse_command
from lightning_bio.api.specs import convert_arguments
from lightning_bio.config import builders, resolving
from lightning_bio.config.resolving import instantiate_section, resolve_config
from lightning_bio.errors import InputError

VALUES = [0, 3, 3.0, 0.5, True, [], [2, 3], [0.5], [[1, 0], [2]]]
TABLE = {"class_path": "lightning_bio.data.Table", "init_args": {"path": "t.csv", "target": "y"}}
CASES = {
    "model": (
        {"class_path": "lightning_bio.models.GliaMLP", "init_args": {"lr": 1}},
        ["hidden", "glia", "lr", "learn", "patience", "activation", "num_classes", "unknown"],
    ),
    "data": (TABLE, ["target", "val_size", "random_labels", "positive", "header", "na_values"]),
    "trainer": ({"max_epochs": 2}, ["max_steps", "precision", "val_check_interval", "benchmark"]),
}


def get_outcome(function, *args):
    """Return the result of `function` as JSON, or the message of its `InputError`."""
    try:
        return json.dumps(function(*args))
    except InputError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.parametrize("section", CASES)
def test_numeric_fast_path_equals_the_parser(section):
    spec, names = CASES[section]
    for name, value in product(names, VALUES):
        arguments = section, spec, {f"{section}.{name}": value}
        expected = get_outcome(resolving._parse_section, *arguments)
        assert get_outcome(resolving._resolve_section, *arguments) == expected, (name, value)


def test_members_that_differ_in_numbers_share_one_parse(monkeypatch):
    config = {"model": CASES["model"][0], "data": TABLE, "trainer": {"max_epochs": 2}}
    resolve_config(resolve_config(config))
    resolving.clear_class_caches()
    monkeypatch.setattr(resolving, "_get_parser", None)
    overrides = {"seed_everything": 4, "model.hidden": [7], "data.seed": 4, "trainer.max_steps": 9}
    resolved = resolve_config(config, overrides)
    assert resolved["model"]["init_args"]["hidden"] == [7]
    assert resolved["trainer"] == {"max_epochs": 2, "max_steps": 9}
    assert resolve_config(resolved) == resolved


def test_trainer_fast_path_equals_the_parser():
    numeric = vars(instantiate_section({"trainer": {"max_epochs": 2}}, "trainer"))
    parsed = instantiate_section({"trainer": {"max_epochs": 2, "accelerator": "auto"}}, "trainer")
    assert numeric == vars(parsed)


def test_class_override_keeps_only_the_options_that_it_accepts():
    config = {"model": {"class_path": "GliaMLP", "init_args": {"spread": 0.1, "lr": 0.5}}}
    options = resolve_config(config, {"model": "DENN", "model.branches": 2})["model"]["init_args"]
    assert options["lr"] == 0.5
    assert options["branches"] == 2
    assert "spread" not in options


@pytest.mark.parametrize(
    ("model", "data", "config", "keywords"),
    [
        (
            {"class_path": "GliaMLP", "init_args": {"hidden": [5]}},
            TABLE,
            None,
            {"trainer": {"max_epochs": 2}},
        ),
        ("GliaMLP", "Table", {"trainer": {"max_epochs": 2}}, {"model.hidden": [5]}),
        (None, None, {"model": "GliaMLP", "data": "Table"}, {"model.hidden": [5]}),
    ],
)
def test_python_call_equals_its_command_line(model, data, config, keywords):
    keywords |= {"data.path": "t.csv", "data.target": "y", "trainer.max_epochs": 2}
    options = convert_arguments("sweep", model, data, {**keywords, "seeds": 3, "fresh": True})
    arguments = (
        "--model GliaMLP --model.hidden=[5] --data Table --data.path=t.csv --data.target=y"
        " --trainer.max_epochs=2 --sweep.seeds=3 --fresh"
    )
    job = parse_call("sweep", config, options)
    assert job == parse_command("sweep", arguments.split())
    assert (job.job_options, job.fresh, job.resume) == ({"seeds": 3}, True, False)


def test_set_seed_equals_seed_everything(monkeypatch):
    def draw_after_seeding(set_seed):
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            monkeypatch.setenv(name, "0")
        set_seed(7)
        variables = {name: value for name, value in os.environ.items() if name.startswith("PL_")}
        return random.random(), np.random.get_state()[1].tolist(), torch.rand(1).item(), variables

    assert draw_after_seeding(builders._set_seed) == draw_after_seeding(
        partial(seed_everything, workers=True)
    )
