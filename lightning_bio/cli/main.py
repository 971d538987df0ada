"""The entry point. It imports Lightning only once a command needs it, so `--help` is quick."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lightning_bio import __version__
from lightning_bio.cli.startup import (
    StopSignal,
    prepare_imports,
    register_quick_exit,
    stop_on_signals,
)
from lightning_bio.errors import InputError, StorageError
from lightning_bio.files import list_packaged_configs
from lightning_bio.redaction import redact_secrets
from lightning_bio.slurm import check_single_task

COMMANDS = {
    "compare": "Test whether biological models outperform a baseline on your data.",
    "fit": "Train one network.",
    "validate": "Score a checkpoint on the validation data.",
    "test": "Score a checkpoint on the test data.",
    "predict": "Predict for new data with a trained model.",
    "sweep": "Train a grid of hyperparameters, with several seeds.",
    "search": "Optimize hyperparameters with an Optuna study.",
    "reproduce": "Run a paper's experiments, and test its claims.",
    "report": "Plot and compare the results of a sweep or a search.",
    "runs": "List past jobs and runs, with their settings and scores.",
    "export": "Save a trained model as ONNX and as an MLflow model.",
    "simulate": "Simulate the tripartite synapse.",
    "ui": "Browse the runs in the MLflow UI.",
}


def main() -> NoReturn:
    sys.path.append(str(Path.cwd()))  # so that a config can name a user's modules
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows would otherwise be cp1252
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    stop_on_signals()
    exit_with_status = register_quick_exit()
    exit_with_status(run_cli(sys.argv[1:]))


def run_cli(args: Sequence[str]) -> int:
    """Run the command line `args`. Return 0, 2 for invalid input, or 1 for a failed run."""
    command = _create_parser().parse_args(args[:1]).command
    without_fresh = ", without --fresh," if "--fresh" in args else ""
    advice = f"Completed work is saved; run the same command{without_fresh} to resume."
    try:
        return _dispatch_command(command, list(args[1:]))
    except InputError as error:
        message = f"error: {error}"
        status = 2
    except (StorageError, OSError) as error:
        message = f"error: {error}\n{advice}"
        status = 1
    except StopSignal as stop:
        message = f"Stopped. {advice}"
        status = 128 + stop.args[0]
    print(redact_secrets(message), file=sys.stderr)
    return status


def _dispatch_command(command: str, args: list[str]) -> int:
    """Import only what `command` needs, run it with `args`, and return its exit status."""
    description = COMMANDS[command]
    if command not in ("fit", "validate", "test"):
        check_single_task(command)
    if command == "ui":
        _serve_ui(args)
    if command == "report":
        with prepare_imports(uses_lightning=False):
            from lightning_bio.cli.listing import run_report
        return run_report(description, args)
    if command == "runs":
        with prepare_imports(uses_lightning=False):
            from lightning_bio.cli.listing import run_listing
        return run_listing(description, args)
    if command == "reproduce":
        with prepare_imports():
            from lightning_bio.cli.reproduce import run_reproduce
        return run_reproduce(description, args)
    with prepare_imports():
        from lightning_bio.cli.commands import run_command
    return run_command(command, description, args)


def _create_parser() -> argparse.ArgumentParser:
    """Return the top-level parser, whose help lists the commands and packaged configs."""
    commands = "\n".join(f"  {name:<10} {description}" for name, description in COMMANDS.items())
    configs = "\n".join(f"  {name}" for name in list_packaged_configs())
    parser = argparse.ArgumentParser(
        prog="lightning-bio",
        usage="lightning-bio COMMAND [--config FILE] [options]",
        description=f"Brain-inspired networks, a population at a time.\n\ncommands:\n{commands}",
        epilog=f"packaged configs, for --config:\n{configs}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has a --help")
    parser.add_argument("--version", action="version", version=f"lightning-bio {__version__}")
    return parser


def _serve_ui(args: Sequence[str]) -> NoReturn:
    from lightning_bio.tracking.store import serve_ui

    parser = argparse.ArgumentParser(prog="lightning-bio ui", description=COMMANDS["ui"])
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    serve_ui(**vars(parser.parse_args(args)))
