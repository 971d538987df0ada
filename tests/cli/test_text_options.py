"""A column name stays text on the command line, in Python and in a stored config."""

import json

import numpy as np
import pandas as pd
import pytest

import lightning_bio
from lightning_bio.api.options import parse_command
from lightning_bio.config.resolving import instantiate_section, resolve_config
from lightning_bio.data import Table
from lightning_bio.plain_config import dump_config, load_stored_config

YAML_LIKE_NAMES = ["Outcome: 30 days", "# of relapses", "- x", "*p", "{a: b}", "~", "007", "1.5"]


def parse_data_options(*args):
    job = parse_command("fit", ["--data=Table", "--data.path=t.csv", "--data.target=y", *args])
    return resolve_config(job.fit)["data"]["init_args"]


@pytest.mark.parametrize("name", YAML_LIKE_NAMES)
def test_argument_stays_text(name):
    options = parse_data_options(f"--data.target={name}", f"--data.init_args.ignore={name}")
    assert (options["target"], options["ignore"]) == (name, name)


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("target", "-1", -1),
        ("target", '"3"', "3"),
        ("target", "'[Na]'", "[Na]"),
        ("target", "[Na] mmol/L", "[Na] mmol/L"),
        ("target", "[Na]: day 1", "[Na]: day 1"),
        ("group", "[Na]", "[Na]"),
        ("group", "null", None),
        ("ignore", '[a, 2, "2", no, "b: c"]', ["a", 2, "2", "no", "b: c"]),
        ("ignore", "[]", []),
        ("test_size", "0.3", 0.3),
        ("header", "false", False),
        ("separator", '"', '"'),
    ],
)
def test_argument_is_parsed_for_its_type(option, text, expected):
    assert parse_data_options(f"--data.{option}={text}")[option] == expected


def test_plus_equals_appends_to_a_list():
    assert parse_data_options("--data.ignore=[a]", "--data.ignore+=b")["ignore"] == ["a", "b"]


@pytest.mark.parametrize("name", ["[Na]", "3", "null", "# of relapses"])
def test_string_survives_overrides_and_storage(name):
    options = {"path": "t.csv", "target": name, "ignore": [name, 3]}
    config = {"data": {"class_path": "Table", "init_args": options}}
    stored_config = load_stored_config(dump_config(resolve_config(config, {"data.group": name})))
    table = instantiate_section(resolve_config(stored_config), "data")
    assert (table.targets, table.group, table.ignore) == ([name], [name], [name, 3])


@pytest.mark.parametrize("option", ["sweep.grid", "search.space", "compare.space", "compare.data"])
def test_column_name_in_a_job_section_stays_text(option):
    command, name = option.split(".")
    value = {"data.ignore": ["# of", "a: b", ["[Na]", "3"]], "model.lr": [0.1]}
    if name == "data":
        value = [{"class_path": "Table", "init_args": {"path": "t.csv", "target": "# of"}}]
    for args in (
        [f"--{option}={json.dumps(value)}"],
        ["--config", json.dumps({command: {name: value}})],
    ):
        assert parse_command(command, args).job_options[name] == value


def test_python_call_trains_on_the_named_column(cli):
    rng = np.random.default_rng(0)
    columns = {"Na": rng.normal(size=60), "# id": rng.normal(size=60), "[Na]": ["low", "high"] * 30}
    table = Table(pd.DataFrame(columns), "[Na]", ignore="# id")
    result = lightning_bio.fit("MLP", table, trainer={"max_epochs": 1})
    assert result.model.classes == ["high", "low"]
    assert result.model.data.feature_names == ["Na"]
    assert "val/loss" in cli.run("validate --ckpt_path", result.run_id)[0]["metrics"]
