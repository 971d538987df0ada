"""MLflow's model format, for exports. MLflow is imported on first use, since that takes 2 s."""

import re
import shutil
import warnings
from importlib.metadata import requires, version
from pathlib import Path

import numpy as np


def save_model(
    path: Path,
    checkpoint: Path,
    loader: str,
    inputs: dict[str, bool] | tuple[int, ...] | None,
    outputs: dict[str, str],
    code: list[str],
    aliases: dict[str, str],
    extra_requirements: dict[str, str],
) -> None:
    """Save `checkpoint` and `code` as an MLflow model in the directory `path`.

    Args:
        loader: The module that loads the model.
        inputs: A sample's shape; or the column names, each with whether it must be sent as text;
            or None, to accept any input.
        outputs: The names of the output columns, with MLflow's names of their types.
        aliases: An alternative name under which each of these columns may be sent.
        extra_requirements: The versions of the required distributions beyond our dependencies.
    """
    from mlflow import pyfunc
    from mlflow.exceptions import MlflowException
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema, TensorSpec
    from mlflow.types.schema import AnyType

    # MLflow would reject integers in a float column, and missing values in an integer column. The
    # model validates the values itself, as it does those of a file.
    input_schema = None
    if isinstance(inputs, dict):
        input_schema = Schema(
            [
                ColSpec("string" if is_text else AnyType(), alias, required=name not in aliases)
                for name, is_text in inputs.items()
                for alias in dict.fromkeys([name, aliases.get(name, name)])
            ]
        )
    elif inputs is not None:
        input_schema = Schema([TensorSpec(np.dtype(np.float32), (-1, *inputs))])
    output_schema = Schema([ColSpec(kind, name) for name, kind in outputs.items()])
    try:
        with warnings.catch_warnings(action="ignore"):
            pyfunc.save_model(
                str(path),
                loader_module=loader,
                data_path=str(checkpoint),
                code_paths=code,
                signature=ModelSignature(input_schema, output_schema),
                pip_requirements=_list_requirements(extra_requirements),
            )
    except MlflowException as error:
        if isinstance(error.__cause__, OSError):  # MLflow reports it as a fault of the copied code
            raise error.__cause__ from None
        raise
    for cache_directory in list(path.rglob("__pycache__")):
        shutil.rmtree(cache_directory)


def create_client_error(message: str) -> Exception:
    """Return the only kind of exception whose `message` MLflow's server sends to its client."""
    from mlflow.exceptions import MlflowException

    return MlflowException.invalid_parameter_value(message)


def _list_requirements(extra_requirements: dict[str, str]) -> list[str]:
    """Pin our dependencies as installed, and `extra_requirements`. This package is copied."""
    dependencies = [line for line in requires("lightning-bio") or [] if "extra" not in line]
    names = [re.split(r"[^\w-]", line)[0] for line in dependencies]
    versions = {name: version(name) for name in names}
    for name, installed_version in extra_requirements.items():
        versions[re.sub(r"[-_.]+", "-", name).lower()] = installed_version
    extras = {"jsonargparse": "[signatures]"}
    return [
        f"{name}{extras.get(name, '')}=={installed_version.partition('+')[0]}"
        for name, installed_version in versions.items()
    ]
