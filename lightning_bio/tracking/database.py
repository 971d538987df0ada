"""The database of a store or a study: its location, creation, locks and relocation.

SQLAlchemy is imported only where a URL must be parsed or written, which the default store never
needs. Its import takes 0.2 s.
"""

import gc
import getpass
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_path

from lightning_bio.files import is_writable_directory, open_atomically

DATABASE_DIRECTORY_TAG = "database_folder"
"""An experiment's tag: the directory of the database when its artifact paths were last valid."""
BUSY_TIMEOUT_SECONDS = 30

_DEFAULT_DATABASE = Path("mlflow.db")  # the file that `mlflow ui` opens without options


def get_tracking_uri() -> str:
    """Return `MLFLOW_TRACKING_URI`, or the URL of the default database."""
    return os.environ.get("MLFLOW_TRACKING_URI") or format_sqlite_url(_DEFAULT_DATABASE)


def get_database_path() -> Path | None:
    """Return the store's SQLite file, which may not exist yet, or None for any other store."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return parse_sqlite_path(uri)
    return _DEFAULT_DATABASE.absolute()


def get_experiment_name() -> str:
    """Return `MLFLOW_EXPERIMENT_NAME`, or the default name."""
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lightning-bio"


def format_sqlite_url(path: Path) -> str:
    """Return the SQLAlchemy URL of the SQLite file `path`."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path.absolute())).render_as_string()


def parse_sqlite_path(url: str) -> Path | None:
    """Return the absolute path in `url`, or None if it is not a SQLite URL."""
    if not url.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url

    return Path(make_url(url).database or "").absolute()


def get_named_lock(database: Path | str, name: str) -> BaseFileLock:
    """Return the lock `name` of `database`, which is a SQLite file or any URL.

    The operating system releases the lock when its holder dies.
    """
    if path := _get_sqlite_path(database):
        return FileLock(
            path.parent / "mlruns" / ".locks" / f"{_hash_text(f'{path.name} {name}')}.lock"
        )
    # Not TMPDIR, since a scheduler gives each job its own.
    directory = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return FileLock(
        Path(directory, f"lightning-bio-{_hash_text(f'{user} {database} {name}')}.lock")
    )


@contextmanager
def lock_for_opening(
    database: Path | str, create_tables: Callable[[str], object], cache_key: str = ""
) -> Iterator[None]:
    """Lock `database` while it is opened, since processes that create its tables together crash.

    Args:
        database: A SQLite file, which is created if it is missing, or any URL.
        create_tables: Creates the tables at a SQLite URL. It is given a temporary file, since a
            kill would leave a partial schema that cannot be completed.
        cache_key: The name under which the empty database is cached for later calls, if any.
    """
    path = _get_sqlite_path(database)
    lock = FileLock(f"{path}.lock") if path else get_named_lock(database, "creation")
    with lock:
        if path and not path.exists():
            contents = _get_empty_database(create_tables, cache_key)
            with open_atomically(path, durable=True) as file:
                file.write(contents)
        yield


def format_artifact_location(directory: Path) -> str:
    """Return `directory` as MLflow stores it.

    MLflow parses a plain path as a URI too, so a path with a URI's punctuation must be quoted.
    """
    text = str(directory)
    if text.startswith("/") and set(text).isdisjoint("%?#;"):
        return text
    return directory.as_uri()


def relocate_artifacts(database: Path) -> None:
    """Update the absolute artifact paths in `database`, if it was moved or copied with them."""
    with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection, connection:
        for experiment_id, old_prefix, new_prefix in _iterate_moves(connection, database):
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                connection.execute(
                    f"UPDATE {table} SET {column} = ? || substr({column}, ?)"
                    f" WHERE experiment_id = ? AND substr({column}, 1, ?) = ?",
                    (new_prefix, len(old_prefix) + 1, experiment_id, len(old_prefix), old_prefix),
                )
            connection.execute(
                "UPDATE experiment_tags SET value = ? WHERE experiment_id = ? AND key = ?",
                (str(database.parent), experiment_id, DATABASE_DIRECTORY_TAG),
            )


def compute_relocated_uri(artifact_uri: str, database: Path) -> str:
    """Return what `relocate_artifacts` would change `artifact_uri` to, without writing."""
    with closing(sqlite3.connect(database, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
        for experiment_id, old_prefix, new_prefix in _iterate_moves(connection, database):
            if artifact_uri.startswith(f"{old_prefix}mlruns/{experiment_id}/"):
                return new_prefix + artifact_uri.removeprefix(old_prefix)
    return artifact_uri


def _iterate_moves(
    connection: sqlite3.Connection, database: Path
) -> Iterator[tuple[int, str, str]]:
    """Yield the id of each moved experiment with an old and a new prefix of its paths."""
    new_directory = database.parent
    rows = connection.execute(
        "SELECT experiment_id, value FROM experiment_tags WHERE key = ? AND value != ?",
        (DATABASE_DIRECTORY_TAG, str(new_directory)),
    ).fetchall()
    for experiment_id, old_directory in rows:
        # If only the database was moved, the old paths are still valid.
        if (new_directory / "mlruns" / str(experiment_id)).is_dir():
            # The plain form comes last: it may become a URI, but a URI never becomes a path.
            yield experiment_id, f"{_format_file_uri(old_directory)}/", f"{new_directory.as_uri()}/"
            yield experiment_id, f"{old_directory}/", f"{format_artifact_location(new_directory)}/"


def _format_file_uri(directory: str) -> str:
    """Return the URI of `directory`, which may be a path of another operating system."""
    if directory.startswith("/"):
        return f"file://{quote(os.fsencode(directory))}"
    drive, _, path = PureWindowsPath(directory).as_posix().partition("/")
    return f"file:///{drive}/{quote(path)}" if drive else f"file:/{quote(path)}"


def _get_sqlite_path(database: Path | str) -> Path | None:
    return database if isinstance(database, Path) else parse_sqlite_path(database)


def _get_empty_database(create_tables: Callable[[str], object], cache_key: str) -> bytes:
    """Return the SQLite file that `create_tables` produces, cached under `cache_key`."""
    cache_path = user_cache_path("lightning-bio") / f"{cache_key}.db"
    if cache_key and cache_path.is_file():
        return cache_path.read_bytes()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "empty.db")
        with _disable_sync_and_gc():
            create_tables(format_sqlite_url(path))
        contents = path.read_bytes()
    if cache_key and is_writable_directory(cache_path.parent):
        with suppress(OSError), open_atomically(cache_path, durable=True) as file:
            file.write(contents)
    return contents


@contextmanager
def _disable_sync_and_gc() -> Iterator[None]:
    """Speed up the migrations of a temporary database."""
    from sqlalchemy import Engine, event

    def disable_sync(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA synchronous = OFF")

    with ExitStack() as stack:
        event.listen(Engine, "connect", disable_sync)
        stack.callback(event.remove, Engine, "connect", disable_sync)
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
