"""A command's typed config: parsing it, and running the job that it describes."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from os import PathLike, fspath
from pathlib import Path
from typing import Literal

from jsonargparse import ActionConfigFile, Namespace
from lightning.pytorch import __version__ as lightning_version

from lightning_bio.biophysics import Tripartite
from lightning_bio.config.builders import silence_optuna
from lightning_bio.config.imports import ImportPolicy, enforce_policy
from lightning_bio.config.parser import ConfigParser
from lightning_bio.config.trust import OpenedCheckpoint, open_checkpoint
from lightning_bio.errors import InputError
from lightning_bio.files import resolve_config_path
from lightning_bio.inference.export import ExportFormat
from lightning_bio.jobs.compare.candidates import Compare
from lightning_bio.jobs.compare.job import CompareJob
from lightning_bio.jobs.evaluation import evaluate
from lightning_bio.jobs.fit import run_fit
from lightning_bio.jobs.leakage import follow_moved_data
from lightning_bio.jobs.reuse import ReusePolicy, apply_stored_defaults
from lightning_bio.jobs.runner import JobResult, ParentJob, run_job
from lightning_bio.jobs.sweep import Sweep, SweepJob
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.migrations import METADATA_KEY
from lightning_bio.plain_config import (
    JOB_SECTIONS,
    SECTIONS,
    Config,
    Overrides,
    remove_hardware_options,
)
from lightning_bio.redaction import MASK, find_secret_options, register_secrets

FRESH_HELP = "Train from scratch, without reusing an earlier run."
RESUME_HELP = "Resume the job with these options, even if the code has changed since."
_INFERENCE_COMMANDS = ("predict", "export")
_COMMANDS_REQUIRING_CHECKPOINT = ("validate", "test", *_INFERENCE_COMMANDS)
_CHECKPOINT_COMMANDS = ("fit", *_COMMANDS_REQUIRING_CHECKPOINT)
_CONFIG_OPTIONS = ("--config", "-c")


@dataclass(frozen=True, kw_only=True)
class JobConfig:
    """The parsed options of one command. Objects are built later, each from its own seed.

    Attributes:
        command: The command's name, such as "sweep".
        fit: The options of `fit` that were given, or that the checkpoint has, with no defaults.
        job_options: Likewise, those of the section `sweep`, `search` or `compare`. Under `resume`,
            the stored job supplies the others.
        synapse: The section of `simulate`.
        checkpoint: The checkpoint that `--ckpt_path` names.
        input: The file or directory that `predict` labels.
        export_format: What `export` writes.
        include: The files that `export` copies into an MLflow model.
    """

    command: str
    fit: Config
    job_options: Config
    synapse: Tripartite | None = None
    checkpoint: OpenedCheckpoint | None = None
    workers: int | None = None
    ray: str | None = None
    fresh: bool = False
    resume: bool = False
    as_json: bool = False
    output: Path | None = None
    input: str | None = None
    export_format: ExportFormat = "both"
    include: tuple[Path, ...] = ()

    @property
    def import_policy(self) -> ImportPolicy | None:
        """The policy to enforce while the command runs, if the checkpoint is untrusted."""
        return self.checkpoint.import_policy if self.checkpoint else None


def parse_command(command: str, args: Sequence[str], description: str = "") -> JobConfig:
    """Parse the command-line arguments `args` that follow the name `command`."""
    args = _normalize_arguments(args)
    should_print_config = any(argument.startswith("--print_config") for argument in args)
    # A parser retains `--print_config` as state, so that one must not be cached.
    parser = (_create_parser if should_print_config else _get_parser)(command, description)

    def parse_options(stored: Namespace | None) -> Namespace:
        return parser.parse_args(args, namespace=stored, defaults=should_print_config)

    checkpoint_name = _find_last_value("--ckpt_path", args)
    return _create_job_config(
        command, parser, parse_options, checkpoint_name, "--trust" in args, args
    )


def parse_call(
    command: str, config: str | PathLike[str] | Config | None, options: Overrides
) -> JobConfig:
    """Parse the arguments of a Python call.

    Args:
        command: The function's name.
        config: A config file or its contents, which `options` override.
        options: JSON values by option name, such as `{"model": "MLP", "model.lr": 0.1}`.
    """
    parser = _get_parser(command, "")
    config_args = []
    if config is not None:
        text = (
            json.dumps(config) if isinstance(config, dict) else resolve_config_path(fspath(config))
        )
        config_args = ["--config", text]

    def parse_options(stored: Namespace | None) -> Namespace:
        if config_args:
            # A required option may be among `options`, so the whole is validated below.
            stored = parser.parse_args(config_args, stored, defaults=False, _skip_validation=True)
            stored.pop("config")  # or the file would be applied again
        return parser.parse_object(_nest_options(options), namespace=stored, defaults=False)

    user_texts = [
        *config_args,
        *(value if isinstance(value, str) else json.dumps(value) for value in options.values()),
    ]
    trust = bool(options.get("trust"))
    return _create_job_config(
        command, parser, parse_options, options.get("ckpt_path"), trust, user_texts
    )


def _create_job_config(
    command: str,
    parser: ConfigParser,
    parse_options: Callable[[Namespace | None], Namespace],
    checkpoint_name: str | None,
    trust: bool,
    user_texts: list[str],
) -> JobConfig:
    """Parse the user's options, on top of those of the checkpoint if they name one.

    Args:
        command: The command's name.
        parser: Its parser.
        parse_options: Parses the user's options on top of its argument.
        checkpoint_name: `ckpt_path`, if it was given outside a config file.
        trust: Whether the checkpoint may import any name.
        user_texts: The user's options. A checkpoint may import the names in them.
    """
    if command not in _CHECKPOINT_COMMANDS:
        checkpoint_name = None
    if not checkpoint_name:
        parsed = parse_options(None)
        checkpoint_name = parsed.get("ckpt_path")
    checkpoint = None
    if checkpoint_name:
        user_texts = [*user_texts, *_read_config_files(user_texts)]
        checkpoint = open_checkpoint(checkpoint_name, trust, "--trust", user_texts)
        with enforce_policy(checkpoint.import_policy):
            stored_config = _select_stored_options(command, checkpoint)
            parsed = parse_options(parser.parse_object(stored_config, defaults=False))
    elif command in _COMMANDS_REQUIRING_CHECKPOINT:
        raise InputError(f"{command} needs --ckpt_path, with a checkpoint file or a run id")
    values = parser.dump_plain(parsed)
    register_secrets(values)
    return _convert_values(command, values, checkpoint)


def _select_stored_options(command: str, checkpoint: OpenedCheckpoint) -> Config:
    """Return the sections of the config in `checkpoint` that are defaults for `command`."""
    config = copy.deepcopy(checkpoint.contents[METADATA_KEY]["config"])
    if command != "fit":
        config = remove_hardware_options(config)
    if command in _INFERENCE_COMMANDS:
        del config["trainer"]
    return config


def _convert_values(command: str, values: Config, checkpoint: OpenedCheckpoint | None) -> JobConfig:
    """Return the `JobConfig` for `values`, the parsed options of `command`."""
    fit = {section: values[section] for section in SECTIONS if section in values}
    if command not in _INFERENCE_COMMANDS:
        _check_secrets_are_given(fit)
    if command == "search":
        silence_optuna()
    return JobConfig(
        command=command,
        fit=fit,
        job_options=values.get(command, {}),
        synapse=Tripartite(**values.get("synapse", {})) if command == "simulate" else None,
        checkpoint=checkpoint,
        workers=values.get("workers"),
        ray=values.get("ray"),
        fresh=bool(values.get("fresh")),
        resume=bool(values.get("resume")),
        as_json=bool(values.get("json")),
        output=Path(values["output"]) if values.get("output") else None,
        input=values.get("input"),
        export_format=values.get("format", "both"),
        include=tuple(Path(name).expanduser() for name in values.get("include") or ()),
    )


def _check_secrets_are_given(config: Config) -> None:
    for name, value in find_secret_options(config):
        if value == MASK:
            raise InputError(f"{name} is a secret and was not stored; pass --{name} again")


def _normalize_arguments(args: Sequence[str]) -> list[str]:
    """Split `--ckpt_path=` and `--config=` in `args` in two, and resolve packaged configs."""
    normalized: list[str] = []
    for argument in args:
        is_joined = argument.startswith(("--config=", "-c=", "--ckpt_path="))
        for word in argument.split("=", 1) if is_joined else [argument]:
            is_config = bool(normalized) and normalized[-1] in _CONFIG_OPTIONS
            normalized.append(resolve_config_path(word) if is_config else word)
    return normalized


def _find_last_value(option: str, args: list[str]) -> str | None:
    values = [value for name, value in pairwise(args) if name == option]
    return values[-1] if values else None


def _read_config_files(args: list[str]) -> Iterator[str]:
    """Yield the text of each YAML or JSON file that `args` name."""
    for argument in args:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if value.endswith((".yaml", ".yml", ".json")) and Path(value).is_file():
            yield Path(value).read_text(encoding="utf-8", errors="replace")


def _nest_options(options: Overrides) -> Config:
    """Return `options` as a config, in which `model.lr` is among the `init_args` of `model`."""
    config: Config = {}
    for option in sorted(options, key=lambda option: option.count(".")):
        *parents, name = option.split(".")
        node = config
        for parent, child in zip(parents, [*parents[1:], name], strict=False):
            if isinstance(node.get(parent), str):
                node[parent] = {"class_path": node[parent]}
            node = node.setdefault(parent, {})
            if not isinstance(node, dict):
                raise InputError(f"unknown option {option}")
            if "class_path" in node and child not in ("init_args", "dict_kwargs"):
                node = node.setdefault("init_args", {})
        node[name] = copy.deepcopy(options[option])
    return config


def _create_parser(command: str, description: str) -> ConfigParser:
    """Return a parser with the options and config sections that `command` accepts."""
    parser = ConfigParser(
        prog=f"lightning-bio {command}",
        description=description,
        dump_header=[f"lightning.pytorch=={lightning_version}"],
    )
    parser.add_argument(
        "-c", "--config", action=ActionConfigFile, help="A config file, in YAML or JSON."
    )
    parser.add_argument("--json", action="store_true", help="Print only the results, as JSON.")
    if command == "simulate":
        parser.add_class_arguments(Tripartite, "synapse")
        return parser
    if command in ("fit", *JOB_SECTIONS):
        parser.add_argument("--fresh", action="store_true", help=FRESH_HELP)
    if command in JOB_SECTIONS:
        _add_job_arguments(parser, command)
    else:
        _add_checkpoint_arguments(parser, command)
    for section in SECTIONS:
        parser.add_section(section)
    return parser


_get_parser = cache(_create_parser)


def _add_job_arguments(parser: ConfigParser, command: str) -> None:
    """Add to `parser` the worker options and the options specific to `command`."""
    parser.add_argument(
        "--workers",
        type=int | None,
        help="Local worker processes; by default one per GPU, or per core if that is faster.",
    )
    parser.add_argument("--ray", type=str | None, help="The address of a Ray cluster, or auto.")
    parser.add_argument("--resume", action="store_true", help=RESUME_HELP)
    if command == "sweep":
        parser.add_class_arguments(Sweep, "sweep")
    elif command == "compare":
        parser.add_class_arguments(Compare, "compare")
        parser.add_argument("--output", type=str | None, help="A directory to copy the report to.")
    else:
        # Optuna is slow to import, and only this command needs it.
        from optuna.pruners import BasePruner
        from optuna.samplers import BaseSampler

        from lightning_bio.search.settings import Search

        parser.add_class_arguments(Search, "search")
        parser.add_argument(
            "--search.sampler",
            type=BaseSampler | None,
            help="An Optuna sampler; by default GeneticSampler.",
        )
        parser.add_argument(
            "--search.pruner",
            type=BasePruner | None,
            help="An Optuna pruner; by default LeadersPruner. NopPruner disables pruning.",
        )


def _add_checkpoint_arguments(parser: ConfigParser, command: str) -> None:
    """Add to `parser` the checkpoint options, and the input and output options of `command`."""
    parser.add_argument(
        "--ckpt_path",
        type=str | None,
        help="A checkpoint file or a run id. Its config supplies the omitted options.",
    )
    parser.add_argument(
        "--trust",
        action="store_true",
        help="Import and run the classes that an untrusted checkpoint names.",
    )
    if command == "predict":
        parser.add_argument(
            "--input",
            type=str | None,
            help="The file or directory to label; by default data.path, else the test data.",
        )
        parser.add_argument(
            "--output", type=str | None, help="A .csv or .tsv file; by default standard output."
        )
    elif command == "export":
        parser.add_argument("--output", type=str, default="export", help="The output directory.")
        parser.add_argument(
            "--format", type=ExportFormat, default="both", help="The formats to write."
        )
        parser.add_argument(
            "--include",
            type=list[str],
            default=[],
            help="Files that your own code reads, to copy into the MLflow model.",
        )


@contextmanager
def run_command_job(job_config: JobConfig) -> Iterator[JobResult]:
    """Run the job of `job_config`, yield its result, and then mark it as reported."""
    command = job_config.command
    config = job_config.fit
    checkpoint = job_config.checkpoint
    reuse = ReusePolicy(job_config.fresh, job_config.resume)
    with enforce_policy(job_config.import_policy):
        if checkpoint:
            follow_moved_data(config, checkpoint.contents[METADATA_KEY])
        if command in ("validate", "test"):
            assert checkpoint
            stage: Literal["validate", "test"] = "test" if command == "test" else "validate"
            evaluation = evaluate(config, checkpoint.path, checkpoint.contents, stage)
            yield JobResult(command, [evaluation] if evaluation else [])
        elif command == "fit":
            checkpoint_path = checkpoint.path if checkpoint else None
            contents = checkpoint.contents if checkpoint else {}
            with run_fit(config, checkpoint_path, contents, reuse) as result:
                yield result
        else:
            config = {**config, command: job_config.job_options}
            with closing(Placement(config, job_config.workers, job_config.ray)) as placement:
                job = _create_job(command, config, placement, reuse, job_config.output)
                with run_job(job, reuse) as result:
                    yield result


def _create_job(
    command: str,
    config: Config,
    placement: Placement,
    reuse: ReusePolicy,
    output_directory: Path | None,
) -> ParentJob:
    """Return the sweep, search or comparison that `command` names, for `config`."""
    job_class: type[ParentJob] = SweepJob
    if command == "search":
        from lightning_bio.jobs.search import SearchJob  # it imports Optuna

        job_class = SearchJob
    elif command == "compare":
        job_class = CompareJob
    if reuse.resume:
        config = apply_stored_defaults(command, config, job_class.select_settings)
    if job_class is CompareJob:
        return CompareJob(config, placement, output_directory)
    return job_class(config, placement)
