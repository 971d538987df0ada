"""Exporting a trained model as an ONNX file, and as an MLflow model with its code."""

import io
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from importlib.metadata import distribution, packages_distributions
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_bio.config.objects import StoredData
from lightning_bio.config.resolving import import_class
from lightning_bio.data import IMDB, Arrays, Dinosaurs, Series, Table
from lightning_bio.data.tables.cells import parse_value
from lightning_bio.errors import InputError, StorageError
from lightning_bio.inference import serving
from lightning_bio.inference.predictor import Predictor
from lightning_bio.migrations import MigratingUnpickler
from lightning_bio.outputs import OutputDirectory
from lightning_bio.plain_config import Config, get_spec_name
from lightning_bio.provenance import PACKAGE_DIRECTORY, find_modules, is_library
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.checkpoints import Checkpoint, serialize_checkpoint
from lightning_bio.tracking.model_format import save_model
from lightning_bio.train.supervised import METADATA_KEY

ExportFormat = Literal["both", "onnx", "mlflow"]
ONNX_FORMAT = 4
_CLASSIFIER_OUTPUTS = ["logits", "probabilities", "class_index"]
_LABEL_TYPES = {str: "string", int: "long", float: "double", bool: "boolean"}
_LOAD_SCRIPT = "import sys, mlflow.pyfunc; mlflow.pyfunc.load_model(sys.argv[1])"
# In an export's `code` directory. The name cannot be imported, so it shadows no module.
_OBJECTS_DIRECTORY = "lightning-bio-objects"


def check_export_directory(output_directory: Path, export_format: ExportFormat) -> None:
    """Raise `InputError` unless an export can be written to `output_directory`.

    It may replace only an earlier export that is unmodified.
    """
    names = _select_file_names(export_format).values()
    OutputDirectory(output_directory, "export").check_writable(names)


def export_model(
    predictor: Predictor,
    checkpoint: Checkpoint,
    output_directory: Path,
    export_format: ExportFormat,
    include: Sequence[Path] = (),
) -> dict[str, Path]:
    """Write all requested formats or none, and return their paths by format.

    Args:
        predictor: The trained model.
        checkpoint: The checkpoint that `predictor` was built from.
        output_directory: The directory for `model.onnx` and `mlflow_model`.
        export_format: Which of the two to write.
        include: Files that the user's code reads, to copy into the MLflow model.
    """
    names = _select_file_names(export_format)
    # On the same file system, so that the results can be renamed.
    parent = output_directory if output_directory.exists() else output_directory.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".export-", parent) as temporary_directory:
            staging_directory = Path(temporary_directory)
            if "onnx" in names:
                _write_onnx(predictor, staging_directory / names["onnx"])
            if "mlflow" in names:
                _write_mlflow(predictor, checkpoint, staging_directory / names["mlflow"], include)
            OutputDirectory(output_directory, "export").move_entries(staging_directory)
    except OSError as error:
        # Copying a directory gives one error that lists those of all its files.
        cause = error.args[0][0][2] if isinstance(error, shutil.Error) else error
        raise StorageError(f"writing {output_directory}", cause) from error
    return {name: output_directory / file_name for name, file_name in names.items()}


def _select_file_names(export_format: ExportFormat) -> dict[str, str]:
    names = {"onnx": "model.onnx", "mlflow": "mlflow_model"}
    return names if export_format == "both" else {export_format: names[export_format]}


class _OnnxModule(nn.Module):
    """Gives a `Predictor` the outputs of the ONNX graph."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if self.predictor.targets:
            return (self.predictor(inputs),)
        logits, class_indices = self.predictor.classify(inputs)
        return logits, logits.softmax(1), class_indices


def _write_onnx(predictor: Predictor, path: Path) -> None:
    """Export `predictor` to `path` with a dynamic batch size and its encoding as metadata."""
    dynamic_dimensions = {0: torch.export.Dim("batch")}
    if predictor.sizes.input_kind == "values":
        example = torch.zeros(3, *predictor.sizes.input_shape)
    else:
        example = torch.ones(3, 5, dtype=torch.long)
        dynamic_dimensions[1] = torch.export.Dim("steps")
    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                _OnnxModule(predictor).eval().requires_grad_(False),
                (example,),
                input_names=["inputs"],
                output_names=["predictions"] if predictor.targets else _CLASSIFIER_OUTPUTS,
                dynamic_shapes=(dynamic_dimensions,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot export this network to ONNX ({cause}); try --format=mlflow"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    metadata = {
        "format": ONNX_FORMAT,
        "classes": predictor.classes,
        "targets": predictor.targets,
        "features": getattr(predictor.data, "feature_names", None),
        "encoding": predictor.data.encoding if predictor.data else None,
    }
    program.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    program.save(path)


def _write_mlflow(
    predictor: Predictor, checkpoint: Checkpoint, path: Path, include: Sequence[Path]
) -> None:
    """Write the model to the directory `path`. `include` lists files that the user's code reads."""
    outputs = dict.fromkeys(predictor.predict_inputs(torch.empty(0), []).columns, "float")
    if isinstance(predictor.data, Series):
        outputs = {"sample": "long", **outputs}
    if predictor.classes:
        outputs["label"] = _LABEL_TYPES[type(predictor.classes[0])]
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        code_directory = Path(temporary_directory, "code")
        code_directory.mkdir()
        config, pickled_names = _copy_pickles(_build_inference_config(predictor), code_directory)
        modules = _find_required_modules([config, pickled_names])
        _copy_user_modules(modules, include, code_directory)
        user_code = sorted(code_directory.iterdir())
        checkpoint = _build_inference_checkpoint(predictor, checkpoint, config)
        checkpoint_path = Path(temporary_directory, "model.ckpt")
        checkpoint_path.write_bytes(serialize_checkpoint(checkpoint))
        save_model(
            path,
            checkpoint_path,
            serving.__name__,
            inputs=_describe_inputs(predictor),
            outputs=outputs,
            code=[str(entry) for entry in (PACKAGE_DIRECTORY, *user_code)],
            aliases=_get_header_spellings(predictor),
            extra_requirements=_find_requirements(modules),
        )
    if user_code:
        _check_loads_in_isolation(path)


def _build_inference_config(predictor: Predictor) -> Config:
    """Return the config of `predictor`, with `data` only if that prepares the model's inputs."""
    config = {section: predictor.config[section] for section in ("seed_everything", "model")}
    if predictor.data is not None:
        config["data"] = predictor.config["data"]
        if import_class(config["data"]) is StoredData:
            name = type(predictor.data).__name__
            raise InputError(
                f"data was an instance of {name}, whose pickle holds the training data; train with"
                f" functools.partial({name}, ...) instead, or export with --format=onnx"
            )
    return redact_secrets(config)


def _build_inference_checkpoint(
    predictor: Predictor, checkpoint: Checkpoint, config: Config
) -> Checkpoint:
    """Return `checkpoint` without training state or anything derived from single samples."""
    # The samples' fingerprints would let a recipient confirm that a row was trained on.
    metadata = {**checkpoint[METADATA_KEY], "config": config, "samples": None}
    exported = {**checkpoint, "optimizer_states": [], "lr_schedulers": [], "callbacks": {}}
    exported[METADATA_KEY] = metadata
    exported.pop("datamodule_hyper_parameters", None)
    if "hyper_parameters" in exported:  # an earlier release did not mask them
        exported["hyper_parameters"] = redact_secrets(exported["hyper_parameters"])
    if predictor.data is not None:
        state_key = type(predictor.data).__qualname__
        if state_key in exported:
            exported[state_key] = {**exported[state_key], "earlier": None}
    elif data_spec := predictor.config.get("data"):
        exported.pop(get_spec_name(data_spec).rpartition(".")[2], None)
    return exported


def _check_loads_in_isolation(path: Path) -> None:
    """Load the export at `path` in a new process, with only libraries on its import path.

    Its working directory is empty, so that a file which the export lacks is detected.
    """
    library_paths = [entry for entry in sys.path if is_library(Path(entry, "module.py"))]
    with tempfile.TemporaryDirectory() as working_directory:
        process = subprocess.run(
            [sys.executable, "-B", "-c", _LOAD_SCRIPT, str(path.absolute())],
            cwd=working_directory,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(library_paths)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise InputError(
            f"the MLflow model does not load outside this directory ({cause}). If your code reads"
            " a file, open it relative to __file__ and add --include=[FILE]"
        )


def _get_header_spellings(predictor: Predictor) -> dict[str, str]:
    """Return the column names of `predictor` with their original spaces, which MLflow matches."""
    data = predictor.data
    return data.encoding.get("spellings", {}) if isinstance(data, Table) else {}


def _describe_inputs(predictor: Predictor) -> dict[str, bool] | tuple[int, ...] | None:
    """Describe the inputs of `predictor` for MLflow's signature.

    Returns:
        A sample's shape, or whether each column must be sent as text, or None for no signature.
    """
    data = predictor.data
    if isinstance(data, IMDB | Dinosaurs):
        return {"text": True}
    if isinstance(data, Table) and data.encoding["has_header"]:
        # A signature would drop these columns, or demand them.
        if data.encoding.get("time") or data.encoding.get("series_id"):
            return None
        return {
            column["name"]: _has_equal_parsed_values(column.get("categories", []))
            for column in data.encoding["columns"]
        }
    # No signature describes a choice of layouts and types, so the model checks these itself.
    return None if isinstance(data, Table | Arrays) else tuple(predictor.sizes.input_shape)


def _has_equal_parsed_values(categories: list[str]) -> bool:
    """Return whether pandas would parse two of `categories`, such as 1.1 and 1.10, as equal."""
    return len(set(map(parse_value, categories))) < len(categories)


def _copy_pickles(config: Config, code_directory: Path) -> tuple[Config, list[str]]:
    """Return `config` with paths relative to `code_directory`, and the names in its pickles."""
    pickled_names: list[str] = []

    def copy_pickle(file: str) -> str:
        unpickler = _RecordingUnpickler(io.BytesIO(Path(file).read_bytes()))
        unpickler.load()
        pickled_names.extend(f"{name}.__name__" for name in unpickler.module_names)
        relative_path = "/".join([_OBJECTS_DIRECTORY, *Path(file).parts[-2:]])
        _copy_file(Path(file), code_directory / relative_path)
        return relative_path

    return serving.map_pickle_paths(config, copy_pickle), pickled_names


class _RecordingUnpickler(MigratingUnpickler):
    """Collects the `module_names` that a trusted pickle imports."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()

    def find_class(self, module: str, name: str) -> object:
        self.module_names.add(module)
        return super().find_class(module, name)

    def import_module(self, module_name: str) -> ModuleType:
        self.module_names.add(module_name)
        return super().import_module(module_name)


def _copy_user_modules(
    modules: dict[str, Path], include: Sequence[Path], code_directory: Path
) -> None:
    """Copy the user's `modules` and the files `include` to `code_directory`.

    Each module's file is copied alone, since its directory may hold private files.
    """
    import_roots = set()
    for name, path in modules.items():
        if not is_library(path):
            packages = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
            import_roots.add(path.absolute().parents[len(packages)])
            _copy_file(path, code_directory.joinpath(*packages, path.name))
    for path in include:
        _copy_file(path, code_directory / _get_relative_path(path, import_roots))


def _find_required_modules(config: object) -> dict[str, Path]:
    """Return the modules that `config` needs, also those that a user's package has loaded."""
    modules = {name: path for name, path in find_modules(config).items() if path}
    packages = {name.partition(".")[0] for name, path in modules.items() if not is_library(path)}
    imported = [f"{name}.__name__" for name in sys.modules if name.partition(".")[0] in packages]
    return {name: path for name, path in find_modules([config, imported]).items() if path}


def _find_requirements(modules: dict[str, Path]) -> dict[str, str]:
    """Return the versions of the distributions that provide the libraries among `modules`."""
    library_modules = {name: path for name, path in modules.items() if is_library(path)}
    providers = packages_distributions() if library_modules else {}
    requirements: dict[str, str] = {}
    for module_name, path in library_modules.items():
        candidates = list(map(distribution, providers.get(module_name.partition(".")[0], [])))
        if len(candidates) > 1:  # they share a namespace package
            candidates = [
                candidate
                for candidate in candidates
                if any(file.locate() == path for file in candidate.files or ())
            ]
        if not candidates:
            raise InputError(
                f"the model imports {module_name} from {path}, which belongs to no installed"
                " distribution; install it with pip, or move it beside your own modules"
            )
        requirements |= {candidate.name: candidate.version for candidate in candidates}
    return requirements


def _get_relative_path(path: Path, import_roots: Iterable[Path]) -> Path:
    """Return `path` relative to the innermost of `import_roots` that contains it."""
    for root in sorted((root.resolve() for root in import_roots), reverse=True):
        absolute_path = path.parent.resolve() / path.name
        if absolute_path.is_relative_to(root):
            return absolute_path.relative_to(root)
    raise InputError(f"--include: {path} is outside the directories of the model's own modules")


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
