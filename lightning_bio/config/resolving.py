"""Checking a config, applying overrides to it, filling in its defaults and creating its objects.

jsonargparse takes milliseconds for each section, and a job's members mostly differ in numbers. So a
section is parsed without its numbers, once, and these are checked against the class's annotations.
A number that does not clearly fit its annotation is left to the parser, as are all errors.
"""

import copy
import inspect
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib import import_module
from types import NoneType
from typing import Any, get_args, get_origin

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping

from lightning_bio.config.imports import ImportPolicy, check_import, enforce_policy
from lightning_bio.config.parser import (
    TRAINER_DEFAULTS,
    ConfigParser,
    get_union_members,
    is_data_option,
)
from lightning_bio.errors import InputError, check_range
from lightning_bio.models import Supervised
from lightning_bio.plain_config import (
    SECTIONS,
    Config,
    Overrides,
    StoredSection,
    flatten_config,
    list_differences,
)
from lightning_bio.redaction import redact_secrets, register_secrets
from lightning_bio.train.supervised import DATA_ARGUMENTS

DEFAULT_EPOCHS = 10
"""The limit for a user's model, which has no known metric for early stopping."""
MAX_SEED = 2**32 - 1
TRAINER_LIMITS = frozenset({"max_epochs", "max_steps", "max_time"})
_OPTIONS_IGNORED_IN_COMPARISON = ("data.root", "model.patience")
_BUILT_IN_PREFIXES = ("lightning_bio.models.", "lightning_bio.data.")
_STORED_CONFIG_POLICY = ImportPolicy(
    "a stored job's config names {name}, which this command has not imported",
    allow_imported=True,
)


class _NeedsParserError(Exception):
    """A value needs the parser, to interpret it or to produce the error message."""


def resolve_config(config: Config, overrides: Overrides | None = None) -> Config:
    """Check `config`, apply `overrides` such as `{"model.alpha": 0.5}`, and fill in the defaults.

    Raises:
        InputError: If an option is invalid, or a stored config would import a new module.
    """
    overrides = overrides or {}
    for name in overrides:
        if name.partition(".")[0] not in SECTIONS:
            raise InputError(
                f"{name} is not an option of fit; options begin with {', '.join(SECTIONS)}"
            )
        if name == "trainer.devices":
            raise InputError("trainer.devices names the whole job's devices, and cannot be varied")
    is_stored = any(isinstance(section, StoredSection) for section in config.values())
    resolved: Config = {}
    with enforce_policy(_STORED_CONFIG_POLICY if is_stored else None):
        for section in SECTIONS:
            section_overrides = {
                name: value
                for name, value in overrides.items()
                if name.partition(".")[0] == section
            }
            if section in config or section_overrides:
                resolved[section] = _resolve_section(
                    section, config.get(section), section_overrides
                )
    return {section: value for section, value in resolved.items() if value is not None}


def complete_config(config: Config) -> Config:
    """Give a resolved `config` a seed and, if nothing else would stop its training, a limit."""
    if "model" not in config:
        raise InputError("--model is required, such as --model GliaMLP")
    trainer = config.get("trainer", {})
    can_stop = (
        issubclass(import_class(config["model"]), Supervised)
        or list_callbacks(config, EarlyStopping)
        or trainer.keys() & TRAINER_LIMITS
    )
    if not can_stop:
        trainer = {**trainer, "max_epochs": DEFAULT_EPOCHS}
    return {**add_seed(config), "trainer": trainer}


def add_seed(config: Config) -> Config:
    """Return `config` with an integer `seed_everything`, which is drawn if it is a boolean."""
    seed = config.get("seed_everything", 0)
    if isinstance(seed, bool):
        seed = secrets.randbelow(2**31)
    check_range("seed_everything", seed, 0, MAX_SEED)
    return {**config, "seed_everything": seed}


def list_callbacks(config: Config, base: type = object) -> list[Config]:
    """Return the specs of the callbacks in `config` that are subclasses of `base`."""
    callbacks = config.get("trainer", {}).get("callbacks") or []
    specs = callbacks if isinstance(callbacks, list) else [callbacks]
    return [spec for spec in specs if issubclass(import_class(spec), base)]


def list_changed_options(old: Config, new: Config) -> list[str]:
    """Describe the differences in what is computed, within the sections that `old` stores."""

    def select_options(config: Config) -> Config:
        sections = {
            section: value
            for section, value in config.items()
            if section != "trainer" and (section in old or "trainer" in old)
        }
        options = flatten_config(redact_secrets(sections)).items()
        return {
            name: value for name, value in options if name not in _OPTIONS_IGNORED_IN_COMPARISON
        }

    return list_differences(select_options(resolve_config(old)), select_options(new))


def instantiate_section(config: Config, section: str) -> Any:
    """Return the model or DataModule of a resolved `config`, or its Trainer's arguments."""
    spec = copy.deepcopy(config[section])  # a class may edit its options
    register_secrets(spec)
    try:
        if _is_plain_built_in(spec):
            return import_class(spec)(**spec.get("init_args", {}))
        if section == "trainer":
            with suppress(_NeedsParserError):
                return Namespace(**(_get_trainer_defaults() | _convert_options(Trainer, spec)))
        parsed = _parse_with_defaults(section, json.dumps(spec)).clone()
        return _get_parser(section).instantiate(parsed)[section]
    except (ValueError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, InputError):
            cause = cause.__cause__
        raise InputError(str(cause)) from error


def import_class(spec: Config) -> Any:
    """Return the class that `spec` names, if the active import policies allow it."""
    check_import(spec["class_path"])
    module_name, _, name = spec["class_path"].rpartition(".")
    return getattr(import_module(module_name), name)


def clear_class_caches() -> None:
    """Clear the parses of users' classes, since a notebook may have redefined them."""
    for function in (_parse_with_defaults, _parse_without_defaults, _parse_any_section):
        function.cache_clear()


def _resolve_section(section: str, spec: object, overrides: Overrides) -> object:
    """Resolve the `spec` of `section` with `overrides`, without the parser if possible."""
    with suppress(_NeedsParserError, InputError):
        if section == "seed_everything":
            return _resolve_seed(spec, overrides)
        if section == "trainer":
            return _resolve_trainer(spec or {}, overrides)
        if section in ("model", "data"):
            return _resolve_class(section, spec, overrides)
    return _parse_section(section, spec, overrides)


def _resolve_seed(seed: object, overrides: Overrides) -> object:
    if overrides.keys() - {"seed_everything"}:
        raise _NeedsParserError
    return _convert_value(overrides.get("seed_everything", seed), int | bool)


def _resolve_trainer(options: object, overrides: Overrides) -> Config | None:
    """Return the trainer `options`, with `overrides` applied, that differ from the defaults."""
    if not isinstance(options, dict):
        raise _NeedsParserError
    numbers, other_overrides = _split_numbers(overrides, "trainer.")
    option_numbers, other_options = _split_numbers(options)
    if other_overrides:  # one of them may replace a number of `options`
        other_options = options
    else:
        numbers = option_numbers | numbers
    resolved = _convert_options(Trainer, numbers)
    if other_options or other_overrides:
        resolved = (_parse_section("trainer", other_options, other_overrides) or {}) | resolved
    defaults = _get_trainer_defaults()
    changed_names = (
        name for name, default in defaults.items() if resolved.get(name, default) != default
    )
    return {name: resolved[name] for name in changed_names} or None


def _resolve_class(section: str, spec: object, overrides: Overrides) -> Config:
    """Return the class path and arguments of `spec` in `section`, with `overrides` applied."""
    numbers, other_overrides = _split_numbers(overrides, f"{section}.")
    # Another override may replace a number of `spec`, or name a class that discards it.
    if not other_overrides and isinstance(spec, dict) and isinstance(spec.get("init_args"), dict):
        spec_numbers, other_options = _split_numbers(spec["init_args"])
        spec = {**spec, "init_args": other_options}
        numbers = spec_numbers | numbers
    resolved = _parse_section(section, spec, other_overrides)
    if not resolved or not numbers.keys() <= resolved.get("init_args", {}).keys():
        raise _NeedsParserError
    if numbers:
        resolved["init_args"] |= _convert_options(import_class(resolved), numbers)
    return resolved


def _split_numbers(options: Overrides, prefix: str = "") -> tuple[Config, Config]:
    """Return the numeric `options` directly under `prefix`, by name without it, and the others."""
    numbers = {}
    others = {}
    for key, value in options.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and name.isidentifier() and _is_numeric(value):
            numbers[name] = value
        else:
            others[key] = value
    return numbers, others


def _is_numeric(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_numeric, value))
    return type(value) in (bool, int, float)


def _convert_options(cls: type, options: Config) -> Config:
    """Convert the numeric `options` to the types of the constructor parameters of `cls`."""
    annotations = _get_annotations(cls)
    if not (options.keys() <= annotations.keys() and all(map(_is_numeric, options.values()))):
        raise _NeedsParserError
    return {name: _convert_value(value, annotations[name]) for name, value in options.items()}


def _convert_value(value: object, annotation: object) -> object:
    """Return the numeric `value` as the first member of `annotation` that accepts it."""
    for member in get_union_members(annotation):
        if member is float and type(value) is int:
            return float(value)
        if member is type(value) and _is_numeric(value):
            return copy.deepcopy(value)
        if get_origin(member) in (list, Sequence) and isinstance(value, list):
            return [_convert_value(item, get_args(member)[0]) for item in value]
        if (get_origin(member) or member) not in (bool, int, float, list, Sequence, NoneType):
            break
    raise _NeedsParserError


@lru_cache(maxsize=64)
def _get_annotations(cls: type) -> dict[str, object]:
    """Return the constructor annotations of `cls`, each from the nearest class that has it."""
    constructors = (vars(base).get("__init__") for base in reversed(cls.__mro__))
    return {
        name: parameter.annotation
        for constructor in filter(inspect.isfunction, constructors)
        for name, parameter in inspect.signature(constructor).parameters.items()
    }


@cache
def _get_trainer_defaults() -> Config:
    parameters = inspect.signature(Trainer).parameters
    return {name: parameter.default for name, parameter in parameters.items()} | TRAINER_DEFAULTS


def _is_plain_built_in(spec: object) -> bool:
    """Return whether `spec` names a built-in class, which takes JSON values, and no other class."""
    return (
        isinstance(spec, dict)
        and str(spec.get("class_path")).startswith(_BUILT_IN_PREFIXES)
        and "dict_kwargs" not in spec
        and "class_path" not in str(spec.get("init_args"))
        and "network" not in (spec.get("init_args") or {})
    )


def _parse_section(section: str, spec: object, overrides: Overrides) -> Any:
    """Resolve the `spec` of `section` with `overrides` through the parser, with caching."""
    # A class comes before its own options.
    names = sorted(overrides, key=lambda name: name.count("."))
    arguments = tuple(f"--{name}={_format_argument(name, overrides[name])}" for name in names)
    is_constant = _is_plain_built_in(spec) and not arguments
    parse = _parse_built_in_section if is_constant else _parse_any_section
    return json.loads(parse(section, json.dumps(spec), arguments))


def _format_argument(name: str, value: object) -> str:
    """Format `value` for the option `name`. A DataModule's string is quoted, to remain text."""
    if isinstance(value, str) and not is_data_option(f"--{name}"):
        return value
    return json.dumps(value)


def _run_parser(section: str, spec_json: str, arguments: tuple[str, ...]) -> str:
    """Return `spec_json` resolved with `arguments`, as JSON, which a cache can safely share."""
    parser = _get_parser(section)
    if arguments:
        # Defaults come last, or those of one class would pass to another that an override names.
        namespace = _parse_without_defaults(section, spec_json).clone()
        parsed = parser.parse_args(list(arguments), namespace=namespace)
    else:
        parsed = _parse_with_defaults(section, spec_json).clone()
    # Of the Trainer's many options only the changed ones are kept, so that a stored config
    # outlives the removal of one that it never used.
    resolved = parser.dump_plain(parsed, skip_default=section == "trainer").get(section)
    if section == "model" and resolved and issubclass(import_class(resolved), Supervised):
        options = resolved["init_args"].items()  # the sizes are set after construction
        resolved["init_args"] = {
            name: value
            for name, value in options
            if name not in DATA_ARGUMENTS or value is not None
        }
    return json.dumps(resolved)


_parse_any_section = lru_cache(maxsize=256)(_run_parser)
_parse_built_in_section = lru_cache(maxsize=256)(_run_parser)


@lru_cache(maxsize=16)
def _parse_without_defaults(section: str, spec_json: str) -> Namespace:
    spec = json.loads(spec_json)
    values = {} if spec is None else {section: spec}
    return _get_parser(section).parse_object(values, defaults=False)


@lru_cache(maxsize=16)
def _parse_with_defaults(section: str, spec_json: str) -> Namespace:
    spec = json.loads(spec_json)
    return _get_parser(section).parse_object({} if spec is None else {section: spec})


@cache
def _get_parser(section: str) -> ConfigParser:
    parser = ConfigParser()
    parser.add_section(section)
    return parser
