"""Dividing a job's networks into groups, each of which trains as one model.

The reason why a network trains alone becomes part of its run's tag `plan`.
"""

import itertools
import json
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_bio.train.eligibility import (
    find_stacking_obstacle,
    find_unstackable_state,
    find_user_code,
    is_in_memory,
)
from lightning_bio.train.stacking.chain import Chain, build_chain, count_stacked_weights
from lightning_bio.train.stacking.layer import UnstackableError
from lightning_bio.train.stacking.verification import (
    check_stacking,
    collect_user_floats,
    select_representative_members,
)
from lightning_bio.train.supervised import Supervised

_MAX_MEMBERS = 256
# The values of a group's swarms should stay in the CPU cache.
_MAX_SWARM_VALUES = 1_500_000
_MAX_GROUP_WEIGHTS = 50_000_000
# On a CPU, a larger group is no faster.
_MAX_GROUP_WEIGHTS_ON_CPU = 6_000_000
# A larger network saturates a core by itself, and single networks balance better across cores.
_MAX_WEIGHTS_TO_STACK = 500_000
# The limit on inputs that members do not share, such as images that each fold scales separately.
_MAX_INPUT_BYTES = 400_000_000
# The limit on one batch of all members, if each member needs its own copy.
_MAX_BATCH_VALUES = 25_000_000

# Python reuses the `id` of a freed tensor, so each input tensor gets a serial number instead.
_input_counter = itertools.count()
_input_numbers = WeakIdKeyDictionary()


@dataclass(frozen=True)
class GroupingInfo:
    """The properties of one network that decide which others it can train with.

    Attributes:
        obstacle: Why it must train alone, if it must.
        group_key: This is equal for all members of a group.
        chain: Its layers. Their tensors are on the meta device, and so have no values.
        max_weights: The limit on the weights of its group.
        feed_key: This is equal for members that read the same rows.
        batch_values: The number of input values in its largest training or evaluation batch.
        input_number: The serial number of its input tensor, which other networks may share.
        input_bytes: The size of that tensor.
    """

    obstacle: str | None = None
    group_key: Hashable = None
    chain: Chain | None = None
    swarm_size: int = 0
    max_weights: int = 0
    feed_key: str = ""
    batch_values: int = 0
    input_number: int = 0
    input_bytes: int = 0


class GroupAssignment(NamedTuple):
    """The networks of one group.

    Attributes:
        members: Their indices among the job's networks.
        reason: Why a network trains alone.
        is_single_core: Whether the group should run on one core, in parallel with other groups.
    """

    members: list[int]
    reason: str = ""
    is_single_core: bool = False


def compute_grouping_info(
    model: LightningModule, data: object, trainer: Trainer, config: Mapping[str, Any]
) -> GroupingInfo:
    """Describe how `model` can be grouped when `trainer` trains it on `data`, a DataModule.

    This may free the weights of `model`, since a large sweep cannot hold those of all networks.
    """
    if obstacle := find_stacking_obstacle(model, data, trainer, config["trainer"]):
        return GroupingInfo(obstacle)
    assert isinstance(model, Supervised)
    assert is_in_memory(data)
    if model.swarm_size:
        config_without_seed = json.dumps({**config, "seed_everything": None}, sort_keys=True)
        return GroupingInfo(group_key=config_without_seed, swarm_size=model.swarm_size)
    try:
        chain = build_chain(model.network, model.input_shape)
    except UnstackableError as error:
        return GroupingInfo(str(error))
    undeclared_layers = [layer for layer in chain.layers if not layer.is_declared]
    if undeclared_layers and "mixed" in trainer.precision:
        return GroupingInfo(f"mixed precision does not reach {undeclared_layers[0]} in a stack")
    is_on_cpu = isinstance(trainer.accelerator, CPUAccelerator)
    if is_on_cpu and count_stacked_weights([chain]) > _MAX_WEIGHTS_TO_STACK:
        reason = f"a network of over {_MAX_WEIGHTS_TO_STACK:,} weights keeps a core busy"
        return GroupingInfo(reason)
    model.network.to_empty(device="meta")

    inputs = data.samples["train"].x
    input_number = 0
    input_bytes = 0
    if isinstance(inputs, Tensor):
        input_number = _input_numbers.setdefault(inputs, next(_input_counter))
        input_bytes = inputs.nbytes
    # With equal row counts, members take their steps together, and no batch needs padding.
    row_counts = tuple(map(len, data.samples.values()))
    data_key = (row_counts, data.batch_size, type(inputs), data.input_shape)
    trainer_key = json.dumps(config["trainer"], sort_keys=True)
    return GroupingInfo(
        group_key=(data_key, trainer_key, _get_model_key(model)),
        chain=chain,
        max_weights=_MAX_GROUP_WEIGHTS_ON_CPU if is_on_cpu else _MAX_GROUP_WEIGHTS,
        feed_key=json.dumps(config["data"], sort_keys=True),
        batch_values=data.evaluation_batch_size * math.prod(data.input_shape),
        input_number=input_number,
        input_bytes=input_bytes,
    )


def form_groups(
    networks: Sequence[GroupingInfo], build_model: Callable[[int], Supervised]
) -> list[GroupAssignment]:
    """Divide `networks` into groups, ordered by their first member.

    Args:
        build_model: Builds the model at an index again, so that its layers can be verified.
    """
    groups = []
    members_by_key: dict[Hashable, list[int]] = {}
    for index, network in enumerate(networks):
        if network.obstacle:
            groups.append(GroupAssignment([index], network.obstacle))
        else:
            members_by_key.setdefault(network.group_key, []).append(index)
    for members in members_by_key.values():
        if swarm_size := networks[members[0]].swarm_size:
            group_size = min(max(_MAX_SWARM_VALUES // swarm_size, 1), _MAX_MEMBERS)
            for batch in itertools.batched(members, group_size):
                groups.append(GroupAssignment(list(batch)))
        else:
            for candidates in _pack_groups(members, networks):
                groups += _split_into_verified_groups(candidates, networks, build_model)
    if len(networks) > 1:
        reason = "no other network has its kinds of layer, rows and options"
        groups = [_add_reason_if_alone(group, reason) for group in groups]
    return sorted(groups, key=lambda group: min(group.members))


def split_groups_across_cores(
    groups: Sequence[GroupAssignment], networks: Sequence[GroupingInfo], core_count: int
) -> list[GroupAssignment]:
    """Return `groups`, with the interpreter-bound ones divided among `core_count` cores.

    Those come last, from largest to smallest, and have `is_single_core` set.
    """
    multi_core_groups = []
    interpreter_bound_groups = []
    for group in groups:
        if _is_interpreter_bound([networks[member] for member in group.members]):
            interpreter_bound_groups.append(group)
        else:
            multi_core_groups.append(group)
    member_count = sum(len(group.members) for group in interpreter_bound_groups)
    members_per_core = math.ceil(member_count / core_count)
    single_core_groups = []
    for members, reason, _ in interpreter_bound_groups:
        part_count = max(min(round(len(members) / members_per_core), len(members) // 2), 1)
        boundaries = [len(members) * part // part_count for part in range(part_count + 1)]
        for start, stop in itertools.pairwise(boundaries):
            part = GroupAssignment(members[start:stop], reason, is_single_core=True)
            single_core_groups.append(part)
    single_core_groups.sort(key=lambda group: -len(group.members))
    return [*multi_core_groups, *single_core_groups]


def build_population_chains(members: Sequence[Supervised]) -> list[Chain]:
    """Return the chains of `members`, which a user or `form_groups` has selected.

    Raises:
        UnstackableError: If they cannot train as one population.
    """
    for member in members:
        if isinstance(member, Supervised) and not hasattr(member, "network"):
            raise UnstackableError("each must be built; give `input_shape` and `num_classes`")
        if obstacle := find_user_code(member) or find_unstackable_state(member):
            raise UnstackableError(obstacle)
        if member.swarm_size:
            raise UnstackableError("they train by a particle swarm; use `Swarms`")
    if len(set(map(_get_model_key, members))) > 1:
        raise UnstackableError("their tasks and optimizers must match, except for `lr`")
    chains = [build_chain(member.network, member.input_shape) for member in members]
    deepest_first = sorted(chains, key=lambda chain: -len(chain.layers))
    if not all(map(deepest_first[0].can_stack_with, deepest_first)):
        raise UnstackableError("they must have the same kinds of layer in the same order")
    check_stacking([deepest_first[index] for index in select_representative_members(deepest_first)])
    return chains


def _get_model_key(model: Supervised) -> Hashable:
    """Return the task type and optimizer settings of `model`, which a population must share."""
    return type(model.task), model.get_optimizer_config().group_key


def _add_reason_if_alone(group: GroupAssignment, reason: str) -> GroupAssignment:
    if len(group.members) == 1 and not group.reason:
        return GroupAssignment(group.members, reason)
    return group


def _is_interpreter_bound(members: Sequence[GroupingInfo]) -> bool:
    """Return whether a group of `members` spends much of its time in Python, and so on one core.

    That holds for a single network, for undeclared layers, and for members with different rows.
    """
    chain = members[0].chain
    has_undeclared_layer = chain is not None and not all(
        layer.is_declared for layer in chain.layers
    )
    has_several_feeds = len({member.feed_key for member in members}) > 1
    return len(members) == 1 or has_several_feeds or has_undeclared_layer


def _pack_groups(members: Sequence[int], networks: Sequence[GroupingInfo]) -> list[list[int]]:
    """Greedily pack `members`, indices into `networks`, into stackable groups within the limits.

    The deepest come first, since shallower chains can join them. Then they are sorted by feed, and
    by size, which keeps the padding small.
    """
    chains = {member: chain for member in members if (chain := networks[member].chain)}
    first_member_by_feed: dict[str, int] = {}
    for member in members:
        first_member_by_feed.setdefault(networks[member].feed_key, member)

    def compute_sort_key(member: int) -> tuple[int, int, int]:
        chain = chains[member]
        feed_index = first_member_by_feed[networks[member].feed_key]
        return -len(chain.layers), feed_index, -count_stacked_weights([chain])

    groups: list[list[int]] = []
    open_groups: list[list[int]] = []
    for member in sorted(members, key=compute_sort_key):
        matching_groups = (
            group for group in open_groups if chains[group[0]].can_stack_with(chains[member])
        )
        group = next(matching_groups, None)
        if group and not _is_within_limits([*group, member], networks, first_member_by_feed):
            open_groups.remove(group)
            group = None
        if group is None:
            group = []
            open_groups.append(group)
            groups.append(group)
        group.append(member)
    return groups


def _is_within_limits(
    group: Sequence[int], networks: Sequence[GroupingInfo], first_member_by_feed: Mapping[str, int]
) -> bool:
    """Return whether `group` is within the limits on members, input bytes, batches and weights."""
    members = [networks[member] for member in group]
    chains = [member.chain for member in members if member.chain]
    feed_keys = {member.feed_key for member in members}
    # The members of a feed share one DataModule in training, so only its first member counts.
    feeds = [networks[first_member_by_feed[feed_key]] for feed_key in feed_keys]
    bytes_by_input = {feed.input_number: feed.input_bytes for feed in feeds}
    has_shared_first_layer = chains[0].layers[0].form.build_first_stacked is not None
    is_batch_shared = len(feed_keys) == 1 and has_shared_first_layer
    return (
        len(members) <= _MAX_MEMBERS
        and (len(bytes_by_input) == 1 or sum(bytes_by_input.values()) <= _MAX_INPUT_BYTES)
        and (is_batch_shared or len(members) * members[0].batch_values <= _MAX_BATCH_VALUES)
        and count_stacked_weights(chains) <= members[0].max_weights
    )


def _split_into_verified_groups(
    group: list[int], networks: Sequence[GroupingInfo], build_model: Callable[[int], Supervised]
) -> list[GroupAssignment]:
    """Return `group` if it passes `check_stacking`, or else smaller groups that do.

    A layer whose floats cannot become tensors may still stack among members with equal floats.
    """
    if len(group) == 1:
        return [GroupAssignment(group)]
    chains = [chain for member in group if (chain := networks[member].chain)]
    try:
        models = [build_model(group[index]) for index in select_representative_members(chains)]
        check_stacking([build_chain(model.network, model.input_shape) for model in models])
    except UnstackableError as error:
        reason = str(error)
    else:
        return [GroupAssignment(group)]
    members_by_floats: dict[str, list[int]] = {}
    for member, chain in zip(group, chains, strict=True):
        members_by_floats.setdefault(repr(collect_user_floats(chain)), []).append(member)
    if len(members_by_floats) == 1:
        return [GroupAssignment([member], reason) for member in group]
    return [
        _add_reason_if_alone(subgroup, reason)
        for members in members_by_floats.values()
        for subgroup in _split_into_verified_groups(members, networks, build_model)
    ]
