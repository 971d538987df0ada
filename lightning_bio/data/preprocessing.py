"""Transforms of the inputs: pixel scaling, standardisation, noise and augmentation."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from lightning_bio.batches import IndexableInputs
from lightning_bio.data.array_files import MAX_VALUES
from lightning_bio.data.numbering import FLOAT32_TOLERANCE
from lightning_bio.errors import InputError, check_range, summarize_error

Scaling = Literal["none", "sample", "feature"]
Transform = Callable[[Tensor], Tensor]

MAX_SCALED_PIXEL = 8
"""The largest magnitude that noise may plausibly give a pixel that was scaled to [0, 1]."""
_ROWS_PER_CHUNK = 4096
# The deviation of a constant feature. Its weights are untrained, so it must be scaled to nearly 0.
_CONSTANT_DEVIATION = 1e25


class Levels(NamedTuple):
    """The raw pixel values that are scaled to 0 and to 1."""

    black: float
    white: float
    are_whole: bool = True
    """Whether raw pixels are integers."""

    @classmethod
    def from_range(cls, minimum: float, maximum: float, are_whole: bool) -> Self:
        """Choose the levels for pixels that range from `minimum` to `maximum`.

        Integers are scaled by the bit depth in use. Values that are negative or far from 0 are
        scaled by their range.
        """
        if minimum < maximum and not 0 <= minimum <= maximum / 2:
            return cls(minimum, maximum, are_whole)
        if maximum <= 0:
            return cls(0, 1, are_whole)
        if are_whole:
            return cls(0, 2 ** int(maximum).bit_length() - 1)
        return cls(0, 1 if 0.5 <= maximum <= 1 else maximum, are_whole)

    def scale_pixels(self, x: Tensor) -> Tensor:
        """Map the raw pixels `x` to float32, with `black` at 0 and `white` at 1."""
        if (self.black, self.white) == (0, 1):
            return x.float()
        return x.to(torch.float32, copy=True).sub_(self.black).div_(self.white - self.black)

    def unscale_pixels(self, x: Tensor) -> Tensor:
        """Map the scaled pixels `x` back to raw values."""
        return x * (self.white - self.black) + self.black

    def scale_if_raw(self, x: Tensor, ones_are_white: bool) -> Tensor:
        """Scale the pixels `x`, unless they are scaled already.

        If raw pixels are integers, fractions can only have been scaled. If they are floats, nothing
        tells the two apart, so `x` is always taken as raw.

        Args:
            x: Raw or scaled pixels, of any shape and dtype.
            ones_are_white: Whether integers up to 1 count as scaled, as in a binary image.

        Raises:
            InputError: If `x` is far outside both ranges.
        """
        if not (self.are_whole and x.numel()):
            return self.scale_pixels(x)
        magnitude = max(float(x.max()), -float(x.min()))
        has_fractions = x.is_floating_point() and bool(x.frac().any())
        limit = MAX_SCALED_PIXEL if has_fractions else MAX_SCALED_PIXEL * self.white
        if magnitude > limit:
            actual = f"fractions and {magnitude:g}" if has_fractions else f"{magnitude:g}"
            raise InputError(
                f"the model takes integers from {self.black:g} to {self.white:g}, or those scaled"
                f" to [0, 1], but the input has {actual}"
            )
        is_scaled = has_fractions or (magnitude <= 1 and ones_are_white)
        return x.float() if is_scaled else self.scale_pixels(x)


BYTE_LEVELS = Levels(0, 255)
UNIT_LEVELS = Levels(0, 1, are_whole=False)


def scale_by_dtype(x: Tensor) -> Tensor:
    """Return `x` as float32, divided by 255 if it is uint8, for a model with unknown levels."""
    levels = BYTE_LEVELS if x.dtype == torch.uint8 else UNIT_LEVELS
    return levels.scale_pixels(x)


class Scaler(nn.Module):
    """Standardises a batch (batch, ...) by each sample's or by each feature's statistics.

    Attributes:
        mean: Each feature's mean in the training samples. It is empty until `fit` computes it.
        deviation: Each feature's standard deviation, likewise.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, kind: Scaling) -> None:
        super().__init__()
        if kind not in get_args(Scaling):
            raise InputError(f"scaling must be one of {', '.join(get_args(Scaling))}, not {kind!r}")
        self.kind = kind
        self.register_buffer("mean", torch.empty(0))
        self.register_buffer("deviation", torch.empty(0))

    def fit(
        self,
        x: IndexableInputs,
        rows: Tensor,
        pretraining_statistics: Sequence[Tensor] | None = None,
    ) -> None:
        """Compute the statistics of the `rows` of `x`, unless a checkpoint has supplied them.

        Args:
            x: The encoded inputs.
            rows: The indices of the training samples.
            pretraining_statistics: The mean and deviation with which the weights were pretrained.
                They are kept if they have the shape of a sample of `x`.
        """
        if self.kind != "feature" or self.mean.numel():
            return
        # Sums about the first row lose no digits to a large mean, so one pass gives both moments.
        first_row = x.index_select(0, rows[:1])[0]
        sums = torch.zeros(2, *first_row.shape, dtype=torch.float64)
        max_square = torch.zeros_like(sums[0])
        for chunk in rows.split(_ROWS_PER_CHUNK):  # a float64 copy of all of x would be large
            offsets = x.index_select(0, chunk).double().sub_(first_row)
            sums[0] += offsets.sum(0)
            sums[1] += offsets.square_().sum(0)
            max_square = max_square.maximum(offsets.amax(0))
        mean_offset, mean_square = sums / len(rows)
        deviation = (mean_square - mean_offset.square()).clamp_min(0).sqrt()
        is_variable = max_square.sqrt() > FLOAT32_TOLERANCE * first_row.abs()
        self.mean = (first_row + mean_offset).float()
        self.deviation = deviation.where(is_variable, _CONSTANT_DEVIATION).float()
        if pretraining_statistics and pretraining_statistics[0].shape == first_row.shape:
            self._inherit_statistics(*pretraining_statistics)

    def _inherit_statistics(self, mean: Tensor, deviation: Tensor) -> None:
        """Keep the `mean` and `deviation` of the features that varied in the pretraining data.

        A feature that is constant in both data sets but differs between them, such as a context, is
        scaled to 0 in the pretraining data and to ±1 in these.
        """
        was_variable = deviation < _CONSTANT_DEVIATION / 2
        is_variable = self.deviation < _CONSTANT_DEVIATION / 2
        distance = (self.mean - mean).abs()
        is_context = ~was_variable & ~is_variable & (distance > FLOAT32_TOLERANCE * mean.abs())
        self.mean = mean.where(was_variable | is_context, self.mean)
        self.deviation = deviation.where(was_variable, distance.where(is_context, self.deviation))

    def transform_inputs(self, x: IndexableInputs, in_place: bool) -> IndexableInputs:
        """Standardise `x`: a tensor at once, and other inputs whenever a batch is selected.

        With `in_place`, a tensor may be overwritten.
        """
        if in_place and isinstance(x, Tensor) and self.kind == "feature":
            return x.sub_(self.mean).div_(self.deviation)
        if isinstance(x, Tensor) or self.kind == "none":
            return self(x)
        return _Scaled(x, self)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "sample":
            return layer_norm(x, x.shape[1:])
        if self.kind == "feature":
            return (x - self.mean).div_(self.deviation)
        return x


@dataclass(frozen=True)
class _Scaled:
    """Inputs that are standardised whenever a batch is selected."""

    inputs: IndexableInputs
    scaler: Scaler

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.scaler(self.inputs.index_select(dim, index))

    def to(self, device: torch.device) -> "_Scaled":
        return _Scaled(self.inputs.to(device), copy.deepcopy(self.scaler).to(device))


def add_noise_and_scale(
    parts: Sequence[tuple[IndexableInputs, int]], deviation: float, seed: int, scaler: Scaler
) -> list[IndexableInputs]:
    """Return a standardised copy of each of `parts`, with Gaussian noise added.

    With `feature` scaling the noise is added afterwards, and so is relative to each feature's
    deviation. Otherwise it is added first, and is clipped to [0, 1] if the first part lay within
    that range, as pixels do.

    Args:
        parts: Pairs of encoded inputs and their number of samples.
        deviation: The standard deviation of the noise.
        seed: Fixes the noise.
        scaler: The fitted scaler.
    """
    first_sample = parts[0][0].index_select(0, torch.arange(1))
    if not first_sample.is_floating_point():
        raise InputError("data.input_noise needs floating-point inputs, but these are tokens")
    value_count = first_sample.numel() * sum(sample_count for _, sample_count in parts)
    check_range("the number of values with data.input_noise", value_count, 0, MAX_VALUES)
    tensors = [
        x if isinstance(x, Tensor) else x.index_select(0, torch.arange(sample_count))
        for x, sample_count in parts
    ]
    generator = torch.Generator().manual_seed(seed)
    low, high = tensors[0].aminmax()
    noisy_parts: list[IndexableInputs] = []
    for x in tensors:
        noisy = torch.randn(x.shape, generator=generator).mul_(deviation)
        if scaler.kind == "feature":
            noisy_parts.append(noisy.add_(scaler(x)))
            continue
        noisy.add_(x)
        if low >= 0 and high <= 1:
            noisy.clamp_(0, 1)
        noisy_parts.append(scaler(noisy))
    return noisy_parts


@dataclass(frozen=True)
class Augmented:
    """Inputs that pass through `transforms` and then `scale` whenever a batch is selected.

    Each sample is transformed separately, since a transform makes one draw for a whole batch.
    """

    inputs: IndexableInputs
    transforms: Sequence[Transform]
    scale: nn.Module
    draws = True
    """Tells an engine that selecting a batch draws random numbers."""

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        batch = self.inputs.index_select(dim, index)
        samples = list(batch)
        for transform in self.transforms:
            samples = [transform(sample) for sample in samples]
        return self.scale(torch.stack(samples) if samples else batch)

    def to(self, device: torch.device) -> "Augmented":
        scale = copy.deepcopy(self.scale).to(device)
        return replace(self, inputs=self.inputs.to(device), scale=scale)


def build_transforms(specs: Sequence[object], samples: Tensor) -> list[Transform]:
    """Create the transforms of `data.augment`, and try each on one of `samples`.

    Args:
        specs: Each is a name in `torchvision.transforms.v2`, `{name: options}`, or a function.
        samples: Some training samples before standardisation, (batch, ...).

    Raises:
        InputError: If a transform fails, changes a sample's shape or dtype, or clips its values.
    """
    # The sample that reaches furthest outside [0, 1] shows whether a transform clips.
    sample = samples[(samples - 0.5).abs().flatten(1).amax(1).argmax()]
    if not sample.is_floating_point():
        raise InputError("data.augment needs floating-point inputs, but these are tokens")
    transforms = []
    for spec in specs:
        try:
            transform = spec if callable(spec) else _create_transform(spec)
            with torch.random.fork_rng([]):
                output = transform(sample.clone())
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(f"data.augment, {spec}: {summarize_error(error)}") from error
        is_compatible = (
            isinstance(output, Tensor)
            and output.shape == sample.shape
            and output.dtype == sample.dtype
        )
        if not is_compatible:
            raise InputError(
                f"data.augment, {spec}: a sample must keep its dtype and its shape,"
                f" {tuple(sample.shape)}"
            )
        if _is_clipped(sample, output):
            raise InputError(
                f"data.augment, {spec}: it clips values to [0, 1], and the inputs exceed that"
                " range; set its option clip to false if it has one, or else scale the data"
            )
        transforms.append(transform)
    return transforms


def _is_clipped(sample: Tensor, output: Tensor) -> bool:
    """Return whether `output` has the values of `sample` that are outside [0, 1] at 0 or 1."""
    was_outside = (sample < 0) | (sample > 1)
    is_inside = output.min() >= 0 and output.max() <= 1
    is_at_bound = ((output == 0) | (output == 1))[was_outside].any()
    return bool(was_outside.any() and is_inside and is_at_bound)


def _create_transform(spec: object) -> Transform:
    """Instantiate the torchvision transform that `spec` names, as `name` or `{name: options}`."""
    from torchvision.transforms import v2  # slow to import, and needed only here

    if not isinstance(spec, Mapping):
        path = str(spec)
        options = None
    elif "class_path" in spec:  # LightningCLI's syntax
        path = spec["class_path"]
        options = spec.get("init_args")
    elif len(spec) == 1:
        ((path, options),) = spec.items()
    else:
        raise ValueError("give each transform as a name, or as {name: {option: value}}")
    name = path.removeprefix("torchvision.transforms.").removeprefix("v2.")
    transform_class = getattr(v2, name, None)
    if not (isinstance(transform_class, type) and issubclass(transform_class, v2.Transform)):
        raise ValueError("torchvision.transforms.v2 has no such transform")
    return transform_class(**(options or {}))
