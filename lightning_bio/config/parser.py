"""`fit`'s options on LightningCLI's parser, with errors of one line.

jsonargparse parses every string again at each level, so the column name `"# of relapses"` would
become None, and `"3"` an integer. Here a DataModule's string from a config or from Python stays a
string, and a command-line argument is parsed once, when the type of its option is known.
"""

import copy
import json
import operator
import re
from argparse import Action
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin

import yaml
from jsonargparse import Namespace, get_loader
from jsonargparse._typehints import ActionTypeHint
from jsonargparse._util import parse_value_or_config
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lightning_bio.errors import InputError
from lightning_bio.migrations import migrate_config
from lightning_bio.plain_config import Config
from lightning_bio.redaction import redact_secrets
from lightning_bio.train.supervised import DATA_ARGUMENTS

TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
_RUN_CONFIG_PATH = ("artifacts", "config.yaml")
_UNSERIALIZABLE_PREFIX = "Unable to serialize instance"
_DATA_OPTION = re.compile(r"--data\.(?:init_args\.)?(?:data\.)*(\w+)")
_SPEC_KEYS = ("class_path", "init_args", "dict_kwargs", "prior_init_args")
_JOB_OPTIONS = ("sweep.grid", "search.space", "compare.space", "compare.data")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_PARSER_KEY = r'Parser key "([^"]+)":'
_BARE_TYPE_LINE = re.compile(r"Expected a <class '[\w.]+'>")
_REDUNDANT_LINE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>"
    r"|Expected a path but"
)


class ConfigParser(LightningArgumentParser):
    """Raises `InputError`, migrates config files, and keeps text options as text."""

    _is_reading_run_config = False

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(redact_secrets(_shorten_message(message))) from ex

    def add_class_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        """Add a class's arguments. Those that the data can supply are optional and nullable."""
        added = super().add_class_arguments(*args, **kwargs)
        for action in self._actions:
            if action.dest in DATA_ARGUMENTS and action.required:
                action.required = False
                action.default = None
                vars(action)["_typehint"] |= None
        component = args[0] if args else None
        if isinstance(component, type) and issubclass(component, LightningDataModule):
            _convert_text_actions(self._actions)
        _convert_job_actions(self._actions)
        return added

    def parse_object(self, values: Namespace | Config, *args: Any, **kwargs: Any) -> Namespace:
        values = _parse_raw_arguments(values, self._actions)
        return super().parse_object(values, *args, **kwargs)

    def parse_path(self, path: str | PathLike[str], *args: Any, **kwargs: Any) -> Namespace:
        self._is_reading_run_config = Path(path).parts[-2:] == _RUN_CONFIG_PATH
        try:
            return super().parse_path(path, *args, **kwargs)
        finally:
            self._is_reading_run_config = False

    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:
        """Parse `content`, the text of a `--config`, which may be in an earlier format."""
        with suppress(yaml.YAMLError):  # the base class reports it
            if isinstance(config := get_loader("yaml")(content), dict):
                migrated = migrate_config(config, self._is_reading_run_config)
                if migrated != config:
                    content = json.dumps(migrated, default=str)
        return super().parse_string(content, *args, **kwargs)

    def dump_plain(self, parsed: Namespace, skip_default: bool = False) -> Config:
        """Return `parsed` as JSON values, without unserializable defaults such as a device."""
        text = self.dump(
            parsed, format="json", skip_unset=False, skip_default=skip_default, skip_validation=True
        )
        return json.loads(text, object_pairs_hook=_drop_unserializable)

    def add_section(self, section: str) -> None:
        """Add the options of `section`, one of `SECTIONS`."""
        class_options: Config = {"fail_untyped": False, "required": False}
        match section:
            case "seed_everything":
                self.add_argument(
                    "--seed_everything",
                    type=int | bool,
                    default=0,
                    help="Seeds the initial weights and anything else random; true draws a seed.",
                )
            case "start_from":
                self.add_argument(
                    "--start_from",
                    type=str | None,
                    help="Fine-tune: begin with the weights of this checkpoint, or of this run.",
                )
            case "model":
                self.add_subclass_arguments(LightningModule, section, **class_options)
            case "data":
                self.add_subclass_arguments(LightningDataModule, section, **class_options)
                _convert_data_action(self._actions)
            case "trainer":
                self.add_lightning_class_args(Trainer, section)
                self.set_defaults(
                    {f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()}
                )
            case "optimizer":
                self.add_optimizer_args()
            case "lr_scheduler":
                self.add_lr_scheduler_args()


class _RawArgument(str):
    """Command-line text. jsonargparse parses only values whose type is exactly `str`."""


class _DataAction(ActionTypeHint):
    """The action of `--data`, which passes each `--data.NAME` on to its class unparsed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parser, config, value, option = args
        if isinstance(value, str) and is_data_option(option):
            value = _RawArgument(value)
        return super().__call__(parser, config, value, option)


class _TextAction(ActionTypeHint):
    """An option that takes a string, and perhaps integers, lists of both, or None."""

    def _check_type(
        self,
        value: object,
        append: bool = False,
        cfg: object = None,
        mode: object = None,
        prior_init_args: object = None,
    ) -> object:
        """Return a string `value` unparsed; otherwise parse it as jsonargparse does."""
        if isinstance(value, str) and not append:
            return value
        return super()._check_type(value, append, cfg, mode, prior_init_args)

    def parse_argument(self, text: str) -> object:
        """Convert the command-line `text` to None, an integer, a list or a string."""
        types = get_union_members(self._typehint)
        if text == "null":
            return None
        if int in types and _INTEGER.fullmatch(text):
            return int(text)
        if text.startswith("[") and any(get_origin(member) is list for member in types):
            with suppress(yaml.YAMLError):
                return self._parse_list(text)
        return _remove_quotes(text)

    def _parse_list(self, text: str) -> list[int | str]:
        """Parse the YAML list `text`. Only unquoted integers convert: `no` and `007` are text."""
        sequence = yaml.compose(text, yaml.BaseLoader)
        if not isinstance(sequence, yaml.SequenceNode):  # such as `[Na]: day 1`
            raise yaml.YAMLError(text)
        items = sequence.value
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise yaml.YAMLError(text)
        return [
            int(item.value) if not item.style and _INTEGER.fullmatch(item.value) else item.value
            for item in items
        ]


class _JobAction(ActionTypeHint):
    """One of `_JOB_OPTIONS`. Its data options are kept as given, for resolving to parse."""

    def _check_type(
        self,
        value: object,
        append: bool = False,
        cfg: object = None,
        mode: object = None,
        prior_init_args: object = None,
    ) -> object:
        """Parse `value` as jsonargparse does, then restore the data options that it gave."""
        parsed = super()._check_type(copy.deepcopy(value), append, cfg, mode, prior_init_args)
        if append or not isinstance(parsed, dict | list):
            return parsed
        original, _ = parse_value_or_config(value, enable_path=False)
        return self._restore_data_options(original, parsed)

    def serialize(self, value: object, *args: Any, **kwargs: Any) -> object:
        serialized = super().serialize(copy.deepcopy(value), *args, **kwargs)
        return self._restore_data_options(value, serialized)

    def _restore_data_options(self, original: object, parsed: object) -> object:
        """Return `parsed` with its data options replaced by their values in `original`."""
        if not isinstance(original, dict | list) or type(original) is not type(parsed):
            return parsed
        if self.dest == "compare.data":
            return original
        if isinstance(original, list):
            return list(map(self._restore_data_options, original, parsed))
        data_keys = (key for key in original if str(key).partition(".")[0] == "data")
        return dict(parsed) | {key: original[key] for key in data_keys}


def is_data_option(option: str) -> bool:
    """Return whether `option`, such as "--data.target", is an argument of the DataModule."""
    match = _DATA_OPTION.fullmatch(option)
    return match is not None and match[1] not in _SPEC_KEYS


def _drop_unserializable(items: list[tuple[str, object]]) -> Config:
    return {
        name: value
        for name, value in items
        if not (isinstance(value, str) and value.startswith(_UNSERIALIZABLE_PREFIX))
    }


def _convert_data_action(actions: Iterable[Action]) -> None:
    for action in actions:
        if action.dest == "data" and isinstance(action, ActionTypeHint):
            action.__class__ = _DataAction


def _convert_job_actions(actions: Iterable[Action]) -> None:
    for action in actions:
        if action.dest in _JOB_OPTIONS and isinstance(action, ActionTypeHint):
            action.__class__ = _JobAction


def _convert_text_actions(actions: Iterable[Action]) -> None:
    """Convert those of a DataModule's `actions` whose type is that of a text option."""
    for action in actions:
        if type(action) is ActionTypeHint and _is_text_type(vars(action)["_typehint"]):
            action.__class__ = _TextAction
            vars(action)["_typehint"] = _move_str_first(vars(action)["_typehint"])


def _parse_raw_arguments(
    values: Namespace | Config, actions: Iterable[Action]
) -> Namespace | Config:
    """Return a class's options `values` with each command-line argument parsed for its action."""
    if not isinstance(values, Namespace):
        return values
    for name, value in list(vars(values).items()):
        if isinstance(value, _RawArgument):
            action = next((action for action in actions if action.dest == name), None)
            values = values.clone()
            if isinstance(action, _TextAction):
                values[name] = action.parse_argument(str(value))
            else:
                values[name] = _remove_quotes(str(value))
    return values


def _remove_quotes(text: str) -> str:
    if text.startswith(("'", '"')):
        with suppress(yaml.YAMLError):
            if isinstance(value := yaml.safe_load(text), str):
                return value
    return text


def _is_text_type(typehint: object) -> bool:
    members = get_union_members(typehint)
    return str in members and all(
        member in (str, int, Path, NoneType)
        or (get_origin(member) is list and _is_text_type(get_args(member)[0]))
        for member in members
    )


def _move_str_first(typehint: object) -> object:
    """Reorder the union `typehint`. The parser takes the first match, and "3" matches `int`."""
    other_members = (
        list[_move_str_first(get_args(member)[0])] if get_origin(member) is list else member  # type: ignore[misc]
        for member in get_union_members(typehint)
    )
    return reduce(operator.or_, other_members, str)


def get_union_members(typehint: object) -> tuple[object, ...]:
    """Return the members of `typehint` if it is a union, or else `typehint` alone."""
    return get_args(typehint) if get_origin(typehint) in (Union, UnionType) else (typehint,)


def _shorten_message(message: str) -> str:
    """Return the option and cause of `message`, which has a paragraph for each type tried."""
    option = ".".join(re.findall(_PARSER_KEY, message))
    lines = [
        line.strip().removeprefix("- ") for line in re.sub(_PARSER_KEY, "", message).splitlines()
    ]
    causes = [line.strip() for line in lines if line and not _REDUNDANT_LINE.match(line.strip())]
    if not all(map(_BARE_TYPE_LINE.fullmatch, causes)):  # a specific cause says more
        causes = [cause for cause in causes if not _BARE_TYPE_LINE.fullmatch(cause)]
    text = " ".join(dict.fromkeys(causes)).strip()
    # A class's options have a parser of their own, whose error comes here already shortened.
    if inner := re.match(r"([\w.]+): (.*)", text):
        option = f"{option}.{inner[1]}".lstrip(".")
        text = inner[2]
    if unknown := re.search(r"(?:Option '|unknown option )([^'\s;]+)", text):
        name = ".".join(filter(None, (option, unknown[1])))
        section = name.partition(".")[0]
        if section in ("sweep", "search") and not option and name.count(".") > 1:
            return f"unknown option {name}; a `{section}` section is for `lightning-bio {section}`"
        hint = f"; --{section}.help CLASS lists them" if option in ("model", "data") else ""
        return f"unknown option {name}{hint}"
    if unknown := re.search(r"Expected a dot import path string: (\S+)", text):
        return f"{option}: there is no class {unknown[1]}; --help lists the built-in classes"
    # jsonargparse reads the value as a config if it is a file's path, and quotes its contents.
    if option == "data" and "Unexpected import path format" in text:
        return (
            "data must be a DataModule, not a file; for a table, use --data Table --data.path=FILE"
        )
    if "subclass of" in text and "LightningModule" in text:
        return (
            f"{option}: {text}; for a plain network, use --model Classifier --model.network CLASS"
        )
    value_match = re.search(r"Given value: (?!NestedArg)(.*)", message)
    if value_match and "Got value" not in text and text.startswith("Expected"):
        text += f". Got value: {value_match[1]}"
    text = re.sub(r"<class '(?:[\w.]+\.)?(\w+)'>", r"\1", text).replace("typing.", "")
    text = text.replace(" Expected a ", " or ").replace("Expected a ", "expected ")
    text = text.replace("Sequence", "list").replace(". Got value:", ", not")
    return f"{option}: {text}" if option else text
