"""Hashes of the samples that a network was trained on, which keep them out of its later scores.

A sample's fingerprint has 64 bits. The high bits are a hash of its inputs, and the low `LABEL_BITS`
come from its label, so that samples can be matched with or without their labels.
"""

import math
import random
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.seed import isolate_rng
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)
from xxhash import xxh3_64, xxh3_64_intdigest

from lightning_bio.batches import IndexableInputs
from lightning_bio.data.images import Pictures
from lightning_bio.data.text import Texts
from lightning_bio.errors import InputError
from lightning_bio.notices import print_notice

if TYPE_CHECKING:
    from lightning_bio.data.base import SupervisedData

Fingerprints = NDArray[np.uint64]
SampleRecord = dict[str, Any]
"""What a checkpoint stores of its samples. Each of these keys may be absent:

- "digests": for each stage, one hash of all its samples in order.
- "fingerprints": for each stage, an int64 tensor of fingerprints. The entry "earlier" has the
  samples of pretraining.
- "groups": for "train" and "val", the hashes of the samples' group names.
- "copies": the number of training rows that have a duplicate.
- "is_augmented": whether a user's loaders change their samples at random.
"""

LABEL_BITS = np.uint64(14)
_LABEL_MASK = np.uint64(2**14 - 1)
_ROWS_PER_CHUNK = 1024
# The time limit for hashing a user's loaders, in a job that trains on only some of their batches.
_TIMEOUT_SECONDS = 10
# The samples that are read repeatedly, to test whether a loader is deterministic.
_PROBE_SAMPLES = 16
_HASH_BATCH_SIZE = 16
# Chance exceeds the expected count by this many standard deviations once in a thousand times.
_CRITICAL_Z_SCORE = 3.1


class LoaderHashes(NamedTuple):
    """The hashes of one stage of a user's loaders."""

    fingerprints: Fingerprints
    digest: str
    is_augmented: bool
    """Whether the samples are changed at random, so that their hashes would not match again."""


def record_samples(
    source: Any, uses_all_batches: bool = True, with_test: bool = False
) -> SampleRecord | None:
    """Return the record of the samples of `source`, or None if they cannot be hashed.

    Args:
        source: A DataModule that is set up, or a model with loaders.
        uses_all_batches: Whether training reads every batch. If not, hashing has a timeout.
        with_test: Whether to hash a user's test loaders too.
    """
    if hasattr(type(source), "sample_record"):
        return source.sample_record
    deadline = math.inf if uses_all_batches else time.monotonic() + _TIMEOUT_SECONDS
    fingerprints = {}
    digests = {}
    is_augmented = False
    for stage in ("train", "val", "test") if with_test else ("train", "val"):
        hashes = hash_loaders(source, stage, deadline)
        if hashes is None:
            return None
        fingerprints[stage] = hashes.fingerprints
        digests[stage] = hashes.digest
        is_augmented |= hashes.is_augmented
    record = create_sample_record(fingerprints | _get_pretraining_fingerprints(source), digests)
    return {**record, "is_augmented": is_augmented}


def trains_on_all_batches(trainer: Trainer) -> bool:
    """Return whether `trainer` has no limit on its steps or its training batches."""
    # `repr` tells the fraction 1.0 from the count 1.
    return trainer.max_steps == -1 and repr(trainer.limit_train_batches) == "1.0"


def hash_splits(data: "SupervisedData") -> dict[str, Fingerprints]:
    """Return the fingerprints of each stage of `data`, and as "earlier" any of pretraining."""
    samples = data.samples
    splits = data.splits
    class_names = splits.class_names or [str(index) for index in range(splits.num_classes)]
    labels = data.align_targets(splits.train_y, class_names)  # before `random_labels` shuffles them
    row_fingerprints = hash_samples(data, splits.train_x, labels)
    if data.test_folds:
        test_fingerprints = row_fingerprints[samples["test"].rows.numpy()]
    else:
        test_fingerprints = hash_samples(data, splits.test_x, samples["test"].y)
    return {
        "train": row_fingerprints[samples["train"].rows.numpy()],
        "val": row_fingerprints[samples["val"].rows.numpy()],
        "test": test_fingerprints,
        **_get_pretraining_fingerprints(data),
    }


def hash_samples(data: "SupervisedData", x: object, labels: Tensor) -> Fingerprints:
    """Return a fingerprint for each sample of `x`, which has the form that `data.encode` takes.

    The inputs are hashed before standardisation, whose rounding may vary between machines.
    """
    sample_count = len(labels)
    hashes: Iterable[int]
    if isinstance(x, Pictures):
        hashes = (xxh3_64_intdigest(Path(path).read_bytes()) for path in x.paths)
    elif isinstance(x, Texts):
        hashes = _hash_texts(x)
    else:
        hashes = _hash_rows(data.encode(x), sample_count)
    input_hashes = np.fromiter(hashes, np.uint64, sample_count)
    if labels.is_floating_point():
        label_hashes = np.fromiter(_hash_rows(labels, sample_count), np.uint64, sample_count)
    else:
        label_hashes = labels.numpy().astype(np.uint64)
    return (input_hashes & ~_LABEL_MASK) | (label_hashes & _LABEL_MASK)


def _hash_texts(texts: Texts) -> Iterator[int]:
    """Yield a hash of each of `texts` that is independent of the order of their lexicon."""
    token_hashes = np.array([xxh3_64_intdigest(t.encode()) for t in texts.lexicon], np.uint64)
    tokens = texts.tokens.numpy()
    for start, stop in pairwise(texts.offsets.tolist()):
        yield xxh3_64_intdigest(token_hashes[tokens[start:stop]])


def _hash_rows(inputs: IndexableInputs, row_count: int) -> Iterator[int]:
    """Yield a hash of each of the `row_count` samples of `inputs`, as float32."""
    if not row_count:
        return
    for rows in torch.arange(row_count).split(_ROWS_PER_CHUNK):
        chunk = inputs.index_select(0, rows).float().add_(0.0)  # turns -0.0 into 0.0
        yield from map(xxh3_64_intdigest, chunk.reshape(len(rows), -1).contiguous().numpy())


def create_sample_record(
    fingerprints: Mapping[str, Fingerprints], digests: Mapping[str, str] | None = None
) -> SampleRecord:
    """Return a record of each stage's `fingerprints`. By default `digests` are hashes of those."""
    if not digests:
        digests = {
            stage: xxh3_64(array.tobytes()).hexdigest() for stage, array in fingerprints.items()
        }
    tensors = {
        stage: torch.from_numpy(array.view(np.int64)) for stage, array in fingerprints.items()
    }
    return {"digests": digests, "fingerprints": tensors}


def get_fingerprints(record: SampleRecord, stage: str) -> Fingerprints:
    return record["fingerprints"][stage].numpy().view(np.uint64)


def extract_pretraining_record(record: SampleRecord | None) -> SampleRecord | None:
    """Return the pretraining samples in `record`, as a value for `SupervisedData.earlier`."""
    fingerprints = (record or {}).get("fingerprints", {}).get("earlier")
    if fingerprints is None:
        return None
    return {"fingerprints": {"train": fingerprints, "val": fingerprints[:0]}}


def _get_pretraining_fingerprints(data: object) -> dict[str, Fingerprints]:
    """Return `{"earlier": fingerprints}` if `data` fine-tune pretrained weights, else `{}`."""
    record = getattr(data, "earlier", None)
    if not (isinstance(record, dict) and "fingerprints" in record):
        return {}
    parts = [get_fingerprints(record, stage) for stage in ("train", "val")]
    return {"earlier": np.concatenate(parts)}


def hash_loaders(source: Any, stage: str, deadline: float = math.inf) -> LoaderHashes | None:
    """Hash the samples of the `stage` loaders of `source`, and preserve the global random state.

    Args:
        source: A DataModule, or a model with loaders.
        stage: "train", "val" or "test".
        deadline: The value of `time.monotonic` at which to stop.

    Returns:
        None if a loader has no length, is not deterministic, raises, or passes `deadline`.
    """
    hook_name = f"{stage}_dataloader"
    # If a loader raises, training will report the error.
    with suppress(Exception), isolate_rng():
        loaders = []
        if is_overridden(hook_name, source):
            loaders = _list_loaders(getattr(source, hook_name)())
        # A generator, so that an error in a `dataset` property is suppressed below.
        datasets = (getattr(loader, "dataset", None) for loader in loaders)
        with suppress(Exception), _disable_transforms(datasets):
            return _hash_loader_samples(loaders, deadline)
        # The samples may be unreadable without their transforms.
        return _hash_loader_samples(loaders, deadline)
    return None


def _list_loaders(hook_result: object) -> list[Any]:
    """Return the loaders in `hook_result`, which is one loader or a collection of DataLoaders."""
    if hook_result is None:
        return []
    items = list(hook_result.values()) if isinstance(hook_result, Mapping) else hook_result
    if isinstance(items, list | tuple) and all(isinstance(item, DataLoader) for item in items):
        return list(items)
    return [hook_result]


@contextmanager
def _disable_transforms(datasets: Iterable[object]) -> Iterator[None]:
    """Replace the `transform` of `datasets`, and of those that they wrap, by the identity.

    That attribute holds the augmentation in torchvision's data sets and in most others.
    """
    pending = list(datasets)
    visited = set()
    with ExitStack() as stack:
        while pending:
            item = pending.pop()
            if not isinstance(item, Dataset) or id(item) in visited:
                continue
            visited.add(id(item))
            pending += [*vars(item).values(), *getattr(item, "datasets", ())]
            transform = vars(item).get("transform")
            if callable(transform):
                stack.callback(setattr, item, "transform", transform)
                vars(item)["transform"] = torch.nn.Identity()
        yield


def _hash_loader_samples(loaders: list[Any], deadline: float) -> LoaderHashes | None:
    """Hash all samples of `loaders`. Return None if one is not deterministic, or at `deadline`."""
    digest = xxh3_64()
    fingerprints = [np.empty(0, np.uint64)]
    is_augmented = False
    for loader in loaders:
        len(loader)  # raises for a loader that may never end
        first, repeated, reseeded = (
            list(islice(_iterate_sample_hashes(loader, 0, seed), _PROBE_SAMPLES))
            for seed in (0, 0, 1)
        )
        if first != repeated:
            return None
        if _is_map_style(loader) and first != reseeded:
            is_augmented = True

        hash_pairs = []
        for pair in _iterate_sample_hashes(loader, getattr(loader, "num_workers", 0), 0):
            hash_pairs.append(pair)
            if time.monotonic() > deadline:
                return None
        hashes = np.array(hash_pairs, np.uint64).reshape(-1, 2)
        rows = _list_sampled_rows(loader, len(hash_pairs))
        digest.update(hashes.tobytes() + rows.tobytes())
        fingerprints.append(hashes[rows, 0])
    return LoaderHashes(np.concatenate(fingerprints), digest.hexdigest(), is_augmented)


def _is_map_style(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _iterate_sample_hashes(loader: Any, worker_count: int, seed: int) -> Iterator[tuple[int, int]]:
    """Yield `_hash_batch`'s pair for each sample of `loader`. `seed` fixes any augmentation.

    A map-style data set is read whole and in order, whatever the loader's sampler.
    """
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    if _is_map_style(loader):
        for pairs in DataLoader(
            loader.dataset,
            _HASH_BATCH_SIZE,
            num_workers=worker_count,
            collate_fn=_hash_batch,
            # The data set may be unpicklable, and so need the user's start method.
            multiprocessing_context=loader.multiprocessing_context if worker_count else None,
        ):
            yield from pairs
        return
    for batch in loader:
        is_collated = isinstance(batch, list | tuple) and all(map(torch.is_tensor, batch))
        yield from _hash_batch(zip(*batch, strict=True) if is_collated else [batch])


def _list_sampled_rows(loader: Any, row_count: int) -> NDArray[np.int64]:
    """Return the rows of its data set that `loader` can draw, since a sampler may split them."""
    if not _is_map_style(loader) or isinstance(loader.sampler, RandomSampler | DistributedSampler):
        return np.arange(row_count)
    if isinstance(loader.sampler, WeightedRandomSampler):
        return np.flatnonzero(loader.sampler.weights.numpy())
    return np.unique(np.hstack([np.empty(0, np.int64), *(loader.batch_sampler or loader.sampler)]))


def _hash_batch(samples: Iterable[object]) -> list[tuple[int, int]]:
    """Return, for each of `samples`, a hash of its inputs and a hash of the whole sample."""
    pairs = []
    for sample in samples:
        inputs, *rest = sample if isinstance(sample, list | tuple) else [sample]
        digest = xxh3_64(b"".join(_iterate_bytes(inputs)))
        input_hash = digest.intdigest()
        digest.update(b"".join(_iterate_bytes(rest)))
        pairs.append((input_hash, digest.intdigest()))
    return pairs


def _iterate_bytes(value: object) -> Iterator[bytes]:
    """Yield the bytes of each tensor, array or scalar in the nested containers of `value`."""
    if isinstance(value, Tensor):
        tensor = value.float() if value.dtype == torch.bfloat16 else value
        yield tensor.numpy(force=True).tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_bytes(item)
    elif value is not None:
        array = np.asarray(value)
        if array.dtype == object:
            raise TypeError(f"cannot hash the contents of a {type(value).__name__}")
        yield array.tobytes()


def collect_used_fingerprints(
    record: SampleRecord, stages: tuple[str, ...] = ("train", "val")
) -> Fingerprints:
    """Return the fingerprints of the samples in `record` that a network used in `stages`.

    The training samples come first. If `stages` has "val", the validation samples follow, unless
    they are all training samples, and then any other samples of pretraining.
    """
    train = get_fingerprints(record, "train")
    val = get_fingerprints(record, "val") if "val" in stages else train[:0]
    used = train if np.isin(val, train).all() else np.concatenate([train, val])
    if "earlier" not in record["fingerprints"] or "val" not in stages:
        return used
    pretraining = get_fingerprints(record, "earlier")
    return np.concatenate([used, pretraining[~_mark_equal_inputs(pretraining, used)]])


def create_pretraining_record(record: SampleRecord) -> SampleRecord:
    """Reduce `record` to what `exclude_pretraining_rows` needs when its network is fine-tuned."""
    train = get_fingerprints(record, "train")
    val = collect_used_fingerprints(record)[len(train) :]
    fingerprints = create_sample_record({"train": train, "val": val})["fingerprints"]
    optional_entries: SampleRecord = {
        name: record[name] for name in ("copies", "groups") if name in record
    }
    return {"fingerprints": fingerprints, **optional_entries}


def exclude_pretraining_rows(
    record: SampleRecord,
    fingerprints: Fingerprints,
    groups: Tensor | None,
    rows: Tensor,
    stage: str,
) -> Tensor:
    """Return the `rows` whose samples and groups pretraining has not used.

    Args:
        record: The samples of pretraining.
        fingerprints: Those of all samples that `rows` index.
        groups: The group of each of those samples, if they have any.
        rows: The candidates for `stage`.
        stage: "val" or "test". The validation samples of pretraining may validate again.

    Raises:
        InputError: If no validation sample remains.
    """
    used_stages: tuple[str, ...] = ("train", "val")
    if stage == "val":
        used_stages = ("train",)
        train = record["fingerprints"]["train"]
        record = {**record, "fingerprints": {"train": train, "val": train[:0]}}
    row_groups = None if groups is None else groups[rows]
    is_new = mark_new_samples(fingerprints[rows.numpy()], record)
    is_new = is_new & mark_new_groups(row_groups, record, used_stages)
    new_rows = rows[torch.from_numpy(is_new)]

    used = "them" if groups is None else "them or their groups"
    if stage == "val" and len(rows) and not len(new_rows):
        raise InputError(
            f"no validation sample remains, since the starting weights were trained on {used};"
            " split the data as for those weights, or supply new data"
        )
    if len(new_rows) < len(rows):
        print_notice(
            f"{len(rows) - len(new_rows):,} of the {len(rows):,} {stage} samples are excluded,"
            f" since the starting weights were trained or selected on {used}."
        )
    return new_rows


def mark_new_groups(
    groups: Tensor | None, record: SampleRecord, stages: tuple[str, ...] = ("train", "val")
) -> NDArray[np.bool_] | bool:
    """Return a mask of the `groups` that `stages` of `record` lack, or True if either has none."""
    if groups is None or "groups" not in record:
        return True
    used_groups = torch.cat([record["groups"][stage] for stage in stages])
    return np.isin(groups.numpy(), used_groups.numpy(), invert=True)


def mark_new_samples(candidates: Fingerprints, record: SampleRecord) -> NDArray[np.bool_]:
    """Return a mask of the `candidates` that the network of `record` has not used.

    Equal inputs mean the same sample, unless they are so common among the used samples that new
    ones would match as often by chance, as in a table of a few categories.
    """
    used = collect_used_fingerprints(record)
    is_matched = match_fingerprints(candidates, used)
    if len(used) and is_matched.sum() == len(used):  # a superset of the training data
        return ~is_matched
    is_equal = _mark_equal_inputs(candidates, used)
    # Duplicates are not chance collisions, so they are taken out of the estimate.
    if is_equal.sum() > _compute_chance_limit(len(candidates), used, -record.get("copies", 0)):
        return ~is_equal
    return np.ones_like(is_equal)


def count_overlap(candidates: Fingerprints, used: Fingerprints) -> int:
    """Return how many `candidates` have inputs that occur in `used`, or 0 if chance explains it."""
    match_count = int(_mark_equal_inputs(candidates, used).sum())
    # One collision is assumed, so that a single equal pair is not reported.
    return match_count if match_count > _compute_chance_limit(len(candidates), used, 1) else 0


def match_fingerprints(candidates: Fingerprints, expected: Fingerprints) -> NDArray[np.bool_]:
    """Return a mask of `candidates` that marks each value at most as often as `expected` has it."""
    order = np.argsort(candidates, kind="stable")
    sorted_values = candidates[order]
    expected = np.sort(expected)
    occurrences = np.arange(len(sorted_values)) - np.searchsorted(sorted_values, sorted_values)
    starts = np.searchsorted(expected, sorted_values)
    stops = np.searchsorted(expected, sorted_values, "right")
    is_matched = np.empty(len(sorted_values), bool)
    is_matched[order] = occurrences < stops - starts
    return is_matched


def convert_mask_to_rows(mask: NDArray[np.bool_]) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask))


def _mark_equal_inputs(candidates: Fingerprints, reference: Fingerprints) -> NDArray[np.bool_]:
    """Return a mask of the `candidates` whose inputs occur in `reference`, with any label."""
    return np.isin(candidates >> LABEL_BITS, reference >> LABEL_BITS)


def _compute_chance_limit(sample_count: int, used: Fingerprints, correction: int) -> float:
    """Return an upper bound on how many of `sample_count` new samples match `used` by chance.

    By the Good-Turing estimate, a new sample matches about as often as a used one has the inputs
    of another. `correction` is added to the number of such collisions.
    """
    _, counts = np.unique(used >> LABEL_BITS, return_counts=True)
    collision_count = max(counts[counts > 1].sum() + correction, 0)
    probability = min(collision_count / max(len(used), 1), 1)
    mean = sample_count * probability
    return mean + _CRITICAL_Z_SCORE * math.sqrt(mean * (1 - probability))
