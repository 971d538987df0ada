"""`search`: from its options to its Optuna study and its ranked results."""

import json
import re
import uuid
from dataclasses import asdict, fields, replace

from optuna.pruners import NopPruner
from optuna.trial import TrialState

from lightning_bio.analysis.reports import report_job
from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.resolving import import_class, resolve_config
from lightning_bio.data import SupervisedData
from lightning_bio.errors import InputError
from lightning_bio.jobs.evolution import GenerationRunner
from lightning_bio.jobs.members import list_logged_metrics, plan_member
from lightning_bio.jobs.reuse import NO_PRUNER, JobQuery, find_job, get_job_name, open_parent_run
from lightning_bio.jobs.runner import JobContext, JobResult, ParentJob
from lightning_bio.jobs.runs import ChildRuns
from lightning_bio.jobs.scheduling import JobProgressBar, Scheduler
from lightning_bio.jobs.versions import JobVersion, compute_version, select_settings
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.metrics import get_direction
from lightning_bio.models import Supervised
from lightning_bio.plain_config import Config, format_job_title, list_varied_options
from lightning_bio.search.builders import SamplerFactory, build_pruner
from lightning_bio.search.settings import Search
from lightning_bio.search.space import SearchSpace
from lightning_bio.search.storage import StudyDatabase, translate_storage_errors
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import Outcome, compute_digest
from lightning_bio.train.supervised import METADATA_KEY

# The tag that ties a parent run to its study.
_STUDY_ID_TAG = "resume.study"
_DEFAULT_SAMPLER = {"class_path": "lightning_bio.search.GeneticSampler"}
_DEFAULT_PRUNER = {"class_path": "lightning_bio.search.LeadersPruner"}


class SearchJob(ParentJob):
    """Runs a search. Repeating the command trains only what is missing, such as more generations.

    The section `search` has the options of `Search`, and any `sampler` and `pruner`.
    """

    kind = "search"

    def __init__(self, config: Config, placement: Placement) -> None:
        super().__init__(config, placement)
        section = config["search"]
        self._search = _parse_section(section)
        pruner = build_pruner(section["pruner"]) if section.get("pruner") else None
        if self._search.replicate_count > 1 and pruner and not isinstance(pruner, NopPruner):
            raise InputError(
                "search.seeds and search.folds do not allow pruning; omit search.pruner"
            )

    @staticmethod
    def select_settings(config: Config) -> Config:
        section = {**_add_section_defaults(config["search"]), "generations": None, "name": None}
        # The round trip gives the types that the study's stored settings have.
        return json.loads(
            json.dumps(select_settings({**resolve_config(config), "search": section}))
        )

    def plan_members(self, seed: int) -> None:
        """Validate the boundaries of the space for `seed`; the trials are not yet known."""
        self._seed = seed
        search = self._search
        config = {**self.config, "seed_everything": seed}
        if search.folds:
            data_class = (
                import_class(resolve_config(config)["data"]) if "data" in config else object
            )
            if not issubclass(data_class, SupervisedData):
                raise InputError("search.folds cannot split your own DataModule; use search.seeds")
            # The last fold of a series has the most rows to train on.
            config = resolve_config(
                config, {"data.folds": search.folds, "data.fold": search.folds - 1}
            )
        self._boundary_configs = [
            plan_member(resolve_config(config, overrides), "").config
            for overrides in SearchSpace(config, search.space).iterate_boundary_overrides()
        ]
        metric = _select_metric(self._boundary_configs[0], search.metric)
        direction = search.direction or get_direction(metric, "--search.direction")
        self._search = replace(search, metric=metric, direction=direction)
        section = _add_section_defaults(self.config["search"] | asdict(self._search))
        self.config = {**self.config, "search": section}
        SamplerFactory(section["sampler"], search.population, seed)  # checks its options

    def compute_version(self) -> JobVersion:
        specs = [self.config["search"]["sampler"], self.config["search"]["pruner"]]
        return compute_version(self._boundary_configs, include_test_samples=True, extra_specs=specs)

    def lock_and_find_run(self, context: JobContext) -> Run | None:
        """Lock the study until `context` exits, and return its parent run, if any.

        A second command waits here, so any trial that is still RUNNING was interrupted.
        """
        store = context.store
        settings = self.select_settings(self.config)
        stem = format_job_title(self._boundary_configs[0]).replace(" ", "-")
        name = self._search.name or f"{stem}-{compute_digest(settings)[:6]}"
        context.exit_stack.enter_context(store.get_lock(f"study {name.partition('@')[0]}"))
        with translate_storage_errors():
            self._database = StudyDatabase(self._search.storage)
            self._study_names_by_id = self._database.get_names_by_id()
            query = self.build_query(context)
            earlier_run = find_job(store, query, context.reuse)
            if earlier_run:
                self._study_name = self._get_study_name(earlier_run)
                return earlier_run
            if not any(query.iterate_matches(store, is_exhaustive=True)):
                self._database.check_name(name, self._search, settings)
            self._study_name = self._database.choose_unused_name(name)
            return None

    def build_query(self, context: JobContext) -> JobQuery:
        query = super().build_query(context)
        return replace(query, is_eligible=lambda run: self._can_continue(context, run))

    def open_run(self, context: JobContext, earlier_run: Run | None) -> Run:
        """Open the search's parent run, with the seed and id of the stored study if any."""
        with translate_storage_errors():
            study = self._database.find_study(self._study_name)
            stored_metadata = study.user_attrs.get(METADATA_KEY) if study else None
        self._study_metadata = stored_metadata or {
            "settings": self.select_settings(self.config),
            "seed": self._seed,
            "id": earlier_run.tags[_STUDY_ID_TAG] if earlier_run else uuid.uuid4().hex,
        }
        self._seeded_config = {**self.config, "seed_everything": self._study_metadata["seed"]}
        self._resolved_config = {
            **resolve_config(self._seeded_config),
            "search": self.config["search"],
        }
        return open_parent_run(
            context.store,
            self.build_query(context),
            earlier_run,
            name=self._study_name,
            title=f"search {self._study_name}",
            config=self._resolved_config,
            member_configs=self._boundary_configs,
            tags={_STUDY_ID_TAG: self._study_metadata["id"]},
            params={},
        )

    def count_networks(self) -> int:
        return self._search.trial_count * self._search.replicate_count

    def train_members(
        self, context: JobContext, run: Run, progress: JobProgressBar
    ) -> list[RunResult]:
        """Train the study's generations, close `run`, and return the ranked results."""
        search = self._search
        config = dict(self._seeded_config)
        section = config.pop("search")
        self._child_runs = ChildRuns(context.store, run, list_varied_options(self.config))
        scheduler = Scheduler(
            self._child_runs,
            self.placement,
            context.version,
            progress,
            pruner_spec=section["pruner"],
        )
        samplers = SamplerFactory(section["sampler"], search.population, config["seed_everything"])
        pruner = build_pruner(section["pruner"])
        with translate_storage_errors():
            study = self._database.open_study(self._study_name, search, self._study_metadata)
            runner = GenerationRunner(config, search, samplers, pruner, study, scheduler)
            runner.train_generations()
            results = runner.rank_results()
        run.close(Outcome.FINISHED)
        return results

    def build_result(self, run: Run, results: list[RunResult]) -> JobResult:
        report = report_job(run, results, self._resolved_config, self._child_runs.histories)
        return JobResult(self.kind, results, run, report, self._search)

    def _get_study_name(self, parent: Run) -> str:
        """Return the name of the study of `parent` by its id, since a user may rename the run."""
        study_id = parent.tags.get(_STUDY_ID_TAG, "")
        return self._study_names_by_id.get(study_id, get_job_name(parent))

    def _can_continue(self, context: JobContext, parent: Run) -> bool:
        """Return whether `parent` has this search's name, and a study that can be continued."""
        name = self._get_study_name(parent)
        pattern = re.escape(self._search.name) if self._search.name else r".+-[0-9a-f]{6}"
        if not re.fullmatch(rf"{pattern}(@\d+)?", name):
            return False
        study = self._database.find_study(name)
        if (
            not study or METADATA_KEY not in study.user_attrs
        ):  # it may have been killed before creating it
            return not parent.is_complete and not context.store.list_children(parent)
        if study.user_attrs[METADATA_KEY]["id"] != parent.tags.get(_STUDY_ID_TAG):
            return False
        if parent.outcome is not Outcome.FAILED:
            return True
        usable_states = [TrialState.COMPLETE, TrialState.RUNNING]
        return bool(study.get_trials(deepcopy=False, states=usable_states))


def _parse_section(section: Config) -> Search:
    names = {field.name for field in fields(Search)}
    return Search(**{name: value for name, value in section.items() if name in names})


def _add_section_defaults(section: Config) -> Config:
    """Return `section` with its defaults, and without the storage, which may hold a password."""
    search = _parse_section(section)
    completed = asdict(search)
    del completed["storage"]
    completed["sampler"] = section.get("sampler") or _DEFAULT_SAMPLER
    completed["pruner"] = section.get("pruner") or _DEFAULT_PRUNER
    if search.replicate_count > 1:
        completed["pruner"] = NO_PRUNER
    return completed


def _select_metric(config: Config, metric: str) -> str:
    """Return `metric`, or the task's default if it is empty, if a search can select on it."""
    if config["trainer"].get("enable_checkpointing") is False:
        raise InputError("a search needs checkpoints; omit trainer.enable_checkpointing=false")
    model, data = build_model_and_data(config)
    if not metric:
        metric = (
            f"val/{model.task.default_metric}" if isinstance(model, Supervised) else "val/accuracy"
        )
    logged_metrics = list_logged_metrics(model)
    if logged_metrics and metric not in logged_metrics:
        raise InputError(f"search.metric must be one of {', '.join(logged_metrics)}, not {metric}")
    has_no_samples = isinstance(data, SupervisedData) and not len(data.samples["val"])
    skips_validation = has_no_samples or config["trainer"].get("limit_val_batches") == 0
    if metric.startswith("val") and skips_validation:
        raise InputError(f"search.metric is {metric}, but there are no validation data")
    return metric
