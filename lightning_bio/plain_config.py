"""A config as plain data: its option names, class names and YAML form.

This module imports neither torch nor Lightning, so that listing and reporting start quickly.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from lightning_bio.migrations import FORMAT_KEY, FORMAT_VERSION, migrate_config
from lightning_bio.redaction import redact_secrets

Config = dict[str, Any]
"""JSON values by option name: a whole config, a section, or a class's *spec*.

A spec has a `class_path`, and may have `init_args` and `dict_kwargs`.
"""
Overrides = Mapping[str, Any]
"""JSON values by dotted option name, such as `{"model.alpha": 0.5}`."""

CLASS_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler")
SECTIONS = ("seed_everything", *CLASS_SECTIONS, "start_from")
"""The top-level options of `fit`."""
JOB_SECTIONS = ("sweep", "search", "compare")
OBJECTS_MODULE = "lightning_bio.config.objects"
_HARDWARE_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "sync_batchnorm")


class StoredSection(Config):
    """A section of a config that was read from the store, which may be someone else's."""


def dump_config(config: Config) -> str:
    """Serialize `config` for storage, with its format number and with its secrets masked."""
    return yaml.dump(
        {FORMAT_KEY: FORMAT_VERSION, **redact_secrets(config)},
        Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper),
        sort_keys=False,
        default_flow_style=None,
        allow_unicode=True,
    )


def load_stored_config(text: str) -> Config:
    """Parse and migrate `text`, and mark its sections as untrusted for `resolve_config`."""
    config = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    config = migrate_config(config, is_stored=True)
    for section in CLASS_SECTIONS:
        if spec := config.get(section):
            is_mapping = isinstance(spec, dict)
            config[section] = StoredSection(spec if is_mapping else {"class_path": spec})
    return config


def flatten_config(config: Config) -> Config:
    """Return the values of `config` by option name: `model`, `model.alpha`, `trainer.devices`."""
    return dict(
        option for section, value in config.items() for option in _iterate_options(section, value)
    )


def list_differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Describe each option whose value differs between the flattened configs `old` and `new`."""
    return [
        f"{name} was {json.dumps(old.get(name))} and is now {json.dumps(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def list_varied_options(job_config: Config) -> list[str]:
    """Return the options in the grid or the search space of `job_config`."""
    section: Config = next((job_config[kind] for kind in JOB_SECTIONS if kind in job_config), {})
    grids = section.get("grid") or section.get("space") or []
    if not isinstance(grids, list):
        grids = [grids]
    names = (name.replace(".init_args.", ".") for grid in grids for name in grid)
    return list(dict.fromkeys(names))


def remove_hardware_options(config: Config) -> Config:
    """Return `config` without the devices that it was trained on, which scoring does not need."""
    trainer = config.get("trainer", {})
    options = {name: value for name, value in trainer.items() if name not in _HARDWARE_OPTIONS}
    return {**config, "trainer": options}


def format_job_title(config: Config) -> str:
    """Return a title for `config`, such as "GliaMLP on Digits"."""
    names = (get_class_name(config, section) for section in ("model", "data"))
    return " on ".join(filter(None, names))


def get_class_name(config: Config, section: str) -> str:
    """Return the name of the class in `section`, or for a user's network that of the network."""
    spec = config.get(section) or {"class_path": ""}
    network = spec.get("init_args", {}).get("network") if section == "model" else None
    return get_spec_name(network if isinstance(network, dict) else spec).rpartition(".")[2]


def get_spec_name(spec: Config) -> str:
    """Return the import path in `spec`, or just the name of a built-in class or stored object."""
    class_path = spec["class_path"]
    if class_path.startswith(f"{OBJECTS_MODULE}."):
        return spec["init_args"]["name"]
    return class_path.rpartition(".")[2] if class_path.startswith("lightning_bio.") else class_path


def _iterate_options(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield the dotted name and value of each option in `value`, the option `name`."""
    if isinstance(value, dict) and "class_path" in value:
        yield name, get_spec_name(value)
        value = {**value.get("init_args", {}), **value.get("dict_kwargs", {})}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iterate_options(f"{name}.{key}", item)
    else:
        yield name, value
