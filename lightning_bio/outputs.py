"""Output for the user: `--output` directories, CSV cells, and the colours of figures.

A file in an `--output` directory is replaced only if a command wrote it and it is unmodified. Each
directory has a manifest with one JSON line for each version of a file that was written there. Lines
are only appended, and before the file is written, so neither concurrent commands nor a kill can
leave a written file unlisted.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lightning_bio.errors import InputError
from lightning_bio.files import open_atomically

MANIFEST_NAME = ".lightning-bio-outputs"
_FORMAT = 1
_FORMULA_PATTERN = re.compile(r"(?![-+]?[\d.]*$)\s*[-+=@].", re.DOTALL)

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
"""Okabe and Ito's colours, which colour-blind readers can distinguish."""

OutputKind = Literal["report", "predictions", "export", "reproduction"]


def escape_csv_formula[Cell](cell: Cell) -> Cell | str:
    """Prefix `cell` with an apostrophe if it is text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and _FORMULA_PATTERN.match(cell):
        return f"'{cell}"
    return cell


@dataclass(frozen=True)
class OutputDirectory:
    """The outputs of one `kind` in the directory `path`. Each is a file or a subdirectory."""

    path: Path
    kind: OutputKind

    def check_writable(self, names: Iterable[str] = ()) -> None:
        """Raise `InputError` if writing `names` would replace anything but unmodified output."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise InputError(f"--output needs the directory {self.path}, but {nearest} is a file")
        manifest = self._read_manifest()
        for name in names:
            path = self.path / name
            if path.exists(follow_symlinks=False) and not _matches_manifest(path, manifest):
                cause = "was modified" if name in manifest else "is not recorded"
                raise InputError(
                    f"{path} exists and {cause} as earlier output ({self.kind});"
                    " remove it, or choose another --output"
                )

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files`, which maps names to contents, or none of them if one is refused."""
        self.check_writable(files)
        self._append_to_manifest(
            {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        )
        for name, data in files.items():
            with open_atomically(self.path / name) as file:
                file.write(data)

    def move_entries(self, staging_directory: Path) -> None:
        """Move all entries of `staging_directory` here, or none if one fails.

        `staging_directory` must be on the same file system. The replaced entries are deleted.
        """
        sources = sorted(staging_directory.iterdir())
        self.check_writable(source.name for source in sources)
        self._append_to_manifest({source.name: _compute_digest(source) for source in sources})
        backup_directory = staging_directory / ".replaced"
        backup_directory.mkdir()
        completed_moves = []
        try:
            for source in sources:
                target = self.path / source.name
                if target.exists():
                    completed_moves.append((target.rename(backup_directory / source.name), target))
                completed_moves.append((source.rename(target), source))
        except BaseException:
            for current_path, original_path in reversed(completed_moves):
                current_path.rename(original_path)
            raise
        shutil.rmtree(backup_directory)

    def remove_other_files(self, current_names: Iterable[str]) -> None:
        """Delete the recorded, unmodified files of this kind that are not in `current_names`."""
        manifest = self._read_manifest()
        for name in manifest.keys() - set(current_names):
            path = self.path / name
            if path.is_file() and _matches_manifest(path, manifest):
                path.unlink()

    def _append_to_manifest(self, digests: Mapping[str, str]) -> None:
        manifest = self._read_manifest()
        entries = [
            {"format": _FORMAT, "kind": self.kind, "name": name, "sha256": digest}
            for name, digest in digests.items()
            if digest not in manifest.get(name, ())
        ]
        self.path.mkdir(parents=True, exist_ok=True)
        # The newline comes first, so that a line which a full disk truncated stays separate.
        text = "".join(f"\n{json.dumps(entry)}" for entry in entries)
        with (self.path / MANIFEST_NAME).open("ab") as file:
            file.write(text.encode())

    def _read_manifest(self) -> dict[str, set[str]]:
        """Return the recorded digests of this kind by name."""
        manifest_path = self.path / MANIFEST_NAME
        lines = manifest_path.read_bytes().splitlines() if manifest_path.exists() else []
        digests: dict[str, set[str]] = {}
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # an empty or truncated line
                entry = json.loads(line)
                if entry["kind"] == self.kind and Path(entry["name"]).name == entry["name"]:
                    digests.setdefault(entry["name"], set()).add(entry["sha256"])
        return digests


def _matches_manifest(path: Path, manifest: Mapping[str, set[str]]) -> bool:
    if path.is_symlink() or path.name not in manifest:
        return False
    return _compute_digest(path) in manifest[path.name]


def _compute_digest(path: Path) -> str:
    """Hash the file `path`, or a directory's names and contents without bytecode caches."""
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    children = (child for child in path.iterdir() if child.name != "__pycache__")
    entries = sorted((child.name, _compute_digest(child)) for child in children)
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
