"""Finding, naming and creating a search's study in Optuna's database."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import optuna
from optuna.exceptions import StorageInternalError
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import scoped_session, sessionmaker

from lightning_bio.errors import InputError, StorageError
from lightning_bio.internals import get_rdb_storage, skip_enqueued_trial_lookup
from lightning_bio.migrations import migrate_study_settings
from lightning_bio.plain_config import Config, list_differences
from lightning_bio.search.settings import Search
from lightning_bio.tracking.database import lock_for_opening, parse_sqlite_path
from lightning_bio.train.supervised import METADATA_KEY

# The version of the study's metadata attribute, and of its trials' parameters and counts.
_STUDY_FORMAT = 1
# Another study's transaction may lock the file for longer than SQLite's default of 5 seconds.
_SQLITE_TIMEOUT_SECONDS = 120


class StudyDatabase:
    """The studies in the database at `url`. Further versions of a search are `name@2` and so on."""

    def __init__(self, url: str) -> None:
        try:
            with lock_for_opening(url, optuna.storages.RDBStorage):
                engine_options = {}
                if parse_sqlite_path(url):
                    engine_options["connect_args"] = {"timeout": _SQLITE_TIMEOUT_SECONDS}
                self._storage = optuna.storages.RDBStorage(url, engine_options)
        except ImportError as error:
            raise InputError(
                f"search.storage needs a database driver, such as that of the `postgres` extra:"
                f" {error.__cause__}"
            ) from error

    def find_study(self, name: str) -> optuna.Study | None:
        """Return the study called `name`, or None if there is none."""
        try:
            study = optuna.load_study(study_name=name, storage=self._storage)
        except KeyError:
            return None
        if study.user_attrs.get(METADATA_KEY, {}).get("format", _STUDY_FORMAT) > _STUDY_FORMAT:
            raise InputError(f"the study {name!r} needs a newer lightning-bio")
        return study

    def get_names_by_id(self) -> dict[str, str]:
        """Return the name of each search's study by its id, which the parent run has as a tag."""
        return {
            study.user_attrs[METADATA_KEY]["id"]: study.study_name
            for study in self._storage.get_all_studies()
            if "id" in study.user_attrs.get(METADATA_KEY, {})
        }

    def choose_unused_name(self, name: str) -> str:
        """Return the first of `name`, `name@2`, … that no search has used.

        A study that a user created, for example to enqueue trials, counts as unused.
        """
        candidate = name
        number = 1
        while (study := self.find_study(candidate)) and METADATA_KEY in study.user_attrs:
            number += 1
            candidate = f"{name}@{number}"
        return candidate

    def check_name(self, name: str, search: Search, settings: Config) -> None:
        """Raise `InputError` if the study `name` exists with other `settings` or direction."""
        if not (study := self.find_study(name)):
            return
        if METADATA_KEY not in study.user_attrs:
            if study.direction.name.lower() != search.direction:
                raise InputError(
                    f"the study {name!r} exists and does not {search.direction};"
                    " choose another --search.name"
                )
            return
        stored_settings = migrate_study_settings(study.user_attrs[METADATA_KEY]["settings"])
        if changes := list_differences(stored_settings, settings):
            raise InputError(
                f"the study {name!r} exists with other settings: {'; '.join(changes[:3])}."
                " Choose another --search.name"
            )

    def open_study(self, name: str, search: Search, metadata: Config) -> optuna.Study:
        """Load or create the study `name`. A new one stores `metadata`: settings, seed and id."""
        study = optuna.create_study(
            storage=self._storage, study_name=name, direction=search.direction, load_if_exists=True
        )
        if METADATA_KEY not in study.user_attrs:
            study.set_user_attr(METADATA_KEY, {"format": _STUDY_FORMAT, **metadata})
        return study


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Raise `StorageError` for a database error in the block."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError) as error:
        raise StorageError("the study's database", error.__cause__ or error) from error


@contextmanager
def use_one_transaction(study: optuna.Study) -> Iterator[None]:
    """Commit the block's writes to `study` together, if its database is SQLite.

    Optuna commits each parameter separately, and SQLite syncs the file at every commit.
    """
    storage = get_rdb_storage(study)
    if storage is None or storage.engine.name != "sqlite":
        yield
        return
    original_session = storage.scoped_session
    with storage.engine.begin() as connection:
        storage.scoped_session = scoped_session(sessionmaker(connection))
        try:
            enqueued_trials = study.get_trials(deepcopy=False, states=[TrialState.WAITING])
            with nullcontext() if enqueued_trials else skip_enqueued_trial_lookup(study):
                yield
        finally:
            storage.scoped_session = original_session
