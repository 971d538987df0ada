"""Decoding image files into tensors, with all their pages and their full bit depth."""

import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence
from torch import Tensor

from lightning_bio.data.array_files import is_hidden
from lightning_bio.data.preprocessing import BYTE_LEVELS, UNIT_LEVELS, Levels
from lightning_bio.errors import InputError

MAX_PAGES = 1000
MAX_VALUES = 500_000_000

_IMAGE_SUFFIXES = ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# The header's bit depth and colour type, for 16 bits with colour or alpha.
_PNG_16BIT_TYPES = b"\x10\x02", b"\x10\x04", b"\x10\x06"
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    LookupError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)

type ImageDecoder = Literal["all_pages", "first_page"]
"""`read_image`, or `read_first_page` for the checkpoints that were trained with it."""

Page = Image.Image | np.ndarray
"""Pillow's image if it has 8 bits; else (height, width, channels), where 2 or 4 include alpha."""


class Depth(NamedTuple):
    """The type and range of one image's raw values."""

    kind: str
    """As `read_image` returns it."""
    least: float = 0
    most: float = 0


@dataclass(frozen=True)
class Pictures:
    """Image files as inputs. They are decoded a batch at a time, unless `pixels` holds them all."""

    paths: Sequence[str]
    shape: Sequence[int]
    """(channels, height, width), to which each image is converted."""
    decoder: ImageDecoder = "all_pages"
    levels: Mapping[str, Levels] = field(default_factory=lambda: {"bytes": BYTE_LEVELS})
    """The levels of each kind of image that the model was trained on."""
    pixels: Tensor | None = None
    """(images, *shape). `apply_levels` scales them, but leaves uint8 to be scaled by batch."""
    depths: Sequence[Depth] = ()
    device: torch.device | None = None

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        if self.pixels is None:
            batch = replace(self, paths=[self.paths[row] for row in index.tolist()])
            pixels = batch.load_pixels().compute_scaled_pixels().to(self.device)
        else:
            pixels = self.pixels.index_select(0, index)
        return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels

    def to(self, device: torch.device) -> Self:
        pixels = None if self.pixels is None else self.pixels.to(device)
        return replace(self, pixels=pixels, device=device)

    def load_pixels(self) -> Self:
        """Return a copy with `depths` and raw `pixels`: uint8 if all images are, else float32."""
        byte_pixels = np.zeros((len(self.paths), *self.shape), np.uint8)
        high_depth_images = {}

        def store_image(row: int) -> Depth:
            image, depth = self._decode_image(row)
            if image.dtype == np.uint8:
                byte_pixels[row] = image
            else:
                high_depth_images[row] = image
            return depth

        depths = self._map_rows(store_image)
        pixels = byte_pixels.astype(np.float32) if high_depth_images else byte_pixels
        while high_depth_images:  # frees each image once it is copied
            row, image = high_depth_images.popitem()
            pixels[row] = image
        return replace(self, pixels=torch.from_numpy(pixels), depths=depths)

    def scan_depths(self) -> Self:
        """Return a copy with `depths` but no pixels. An invalid file raises before training."""

        def read_depth(row: int) -> Depth:
            if is_single_8bit_page(self.paths[row]):
                return Depth("bytes")
            return self._decode_image(row)[1]

        return replace(self, depths=self._map_rows(read_depth))

    def compute_levels(self, rows: Tensor) -> dict[str, Levels]:
        """Return one scale for each kind of image among `rows`, which preserves brightness."""
        depths = [self.depths[row] for row in rows.tolist()]
        levels = {}
        for kind in sorted({depth.kind for depth in depths}):
            if kind == "bytes":
                levels[kind] = BYTE_LEVELS
                continue
            minimum = min(depth.least for depth in depths if depth.kind == kind)
            maximum = max(depth.most for depth in depths if depth.kind == kind)
            levels[kind] = Levels.from_range(minimum, maximum, are_whole=kind == "whole")
        return levels

    def apply_levels(self, levels: Mapping[str, Levels]) -> Self:
        """Return a copy whose images are scaled by the entry of `levels` for their kind."""
        pictures = replace(self, levels=levels)
        if self.pixels is None:
            return pictures
        return replace(pictures, pixels=pictures.compute_scaled_pixels())

    def compute_scaled_pixels(self) -> Tensor:
        """Return `pixels` scaled by `levels`, or unchanged if they only need dividing by 255."""
        assert self.pixels is not None
        image_levels = [
            self._select_levels(path, depth)
            for path, depth in zip(self.paths, self.depths, strict=True)
        ]
        if self.pixels.dtype == torch.uint8 and set(image_levels) <= {BYTE_LEVELS}:
            return self.pixels
        inputs = torch.empty(self.pixels.shape)
        for row, levels in enumerate(image_levels):
            inputs[row] = levels.scale_pixels(self.pixels[row])
        return inputs

    def _select_levels(self, path: str, depth: Depth) -> Levels:
        """Return the levels for the image at `path`, which has `depth`.

        If training had no image of its kind, its maximum must be near the top of a known range.
        """
        if depth.kind in self.levels:
            return self.levels[depth.kind]
        candidates = list(self.levels.values())
        if "bytes" in self.levels:
            candidates.append(UNIT_LEVELS if depth.kind == "real" else Levels(0, 65535))
        for levels in candidates:
            if depth.most == 0 or levels.white / 8 < depth.most <= levels.white * 1.001:
                return levels
        raise InputError(
            f"{path} has values up to {depth.most:g}, but the model was trained on images of"
            f" another type, with values up to {candidates[0].white:g}"
        )

    def _decode_image(self, row: int) -> tuple[np.ndarray, Depth]:
        read_pixels = read_first_page if self.decoder == "first_page" else read_image
        pixels, kind = read_pixels(self.paths[row], self.shape)
        return pixels, Depth(kind, float(pixels.min()), float(pixels.max()))

    def _map_rows(self, function: Callable[[int], Depth]) -> list[Depth]:
        """Call `function` on each image's index, in threads, since Pillow releases the GIL."""
        thread_count = torch.get_num_threads()
        chunks = np.array_split(np.arange(len(self.paths)), thread_count)
        with ThreadPoolExecutor(thread_count) as pool:
            results = pool.map(lambda rows: [function(row) for row in rows.tolist()], chunks)
            return [depth for chunk_depths in results for depth in chunk_depths]


def is_image(path: str | Path, root: Path) -> bool:
    """Return whether `path` has an image suffix and no hidden component below `root`."""
    if not os.fspath(path).lower().endswith(_IMAGE_SUFFIXES):
        return False
    return not is_hidden(os.path.relpath(path, root).split(os.sep))  # noqa: PTH206


def list_image_files(directory: Path) -> list[str]:
    """Return the sorted paths of the images at any depth under `directory`."""
    return sorted(str(path) for path in directory.rglob("*") if is_image(path, directory))


def read_image(path: str, shape: Sequence[int]) -> tuple[np.ndarray, str]:
    """Decode all pages of the image at `path` as channels, and resize them to `shape`.

    Returns:
        The raw values (channels, height, width), and their kind: "bytes" for 8 bits, "whole" for
        wider integers, or "real" for floats.
    """
    channel_count, height, width = shape
    with _report_decoding_errors(path):
        pages = _read_pages(path, max(height, width))
        channels_per_page, remainder = divmod(channel_count, len(pages))
        if remainder or channels_per_page not in _MODE_BY_CHANNEL_COUNT:
            raise InputError(
                f"its {len(pages)} page(s) do not make the model's {channel_count} channel(s)"
            )
        pixels = np.concatenate(
            [_resize_page(page, channels_per_page, (width, height)) for page in pages]
        )
        if isinstance(pages[0], Image.Image):
            return pixels, "bytes"
        if not np.isfinite(pixels).all():
            raise InputError("it has values that are NaN or infinite")
        return pixels, "real" if pages[0].dtype.kind == "f" else "whole"


def read_first_page(path: str, shape: Sequence[int]) -> tuple[np.ndarray, str]:
    """Like `read_image`, but keep only the 8 highest bits of the first page of `path`.

    Any alpha channel is ignored.
    """
    channel_count, height, width = shape
    with _report_decoding_errors(path), Image.open(path) as file:
        file.draft(None, (max(height, width),) * 2)
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return _resize_8bit_image(image, channel_count, (width, height)), "bytes"


def count_channels(path: str, is_grey: bool) -> int:
    """Return the number of input channels for the image at `path`, summed over its pages.

    A page has three, or one with `is_grey` or in a stack of greyscale pages.
    """
    with _report_decoding_errors(path):
        pages = _read_pages(path, 1)
    is_grey_stack = len(pages) > 1 and not _has_colour(pages[0])
    return len(pages) * (1 if is_grey or is_grey_stack else 3)


def is_single_8bit_page(path: str) -> bool:
    """Return whether the header of `path` shows one 8-bit page, whose depth needs no decoding."""
    with _report_decoding_errors(path):
        if _detect_special_format(path):
            return False
        with Image.open(path) as file:
            return not _has_high_bit_depth(file) and not _has_multiple_pages(file)


@contextmanager
def _report_decoding_errors(path: str) -> Iterator[None]:
    """Convert the decoders' exceptions to an `InputError` that names `path`."""
    try:
        yield
    except _DECODING_ERRORS as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _detect_special_format(path: str) -> str | None:
    """Return "png", "ppm" or "tiff" if Pillow would lose bits or channels of `path`, else None."""
    with Path(path).open("rb") as file:
        header = file.read(26)
    if header[:4] == b"\x89PNG":
        return "png" if header[24:] in _PNG_16BIT_TYPES else None
    if header[:2] in (b"P3", b"P6"):
        with Image.open(path) as image:
            decoder_args = image.tile[0].args  # a mode, and the maximum value unless that is 255
        return "ppm" if isinstance(decoder_args, tuple) and decoder_args[-1] > 255 else None
    if header[:2] in (b"II", b"MM") and _needs_tifffile(path):
        return "tiff"
    return None


def _needs_tifffile(path: str) -> bool:
    """Return whether the TIFF file `path` has over 8 bits, several pages or extra channels.

    Pillow is better at palettes, CMYK and 1-bit images.
    """
    from tifffile import PHOTOMETRIC, TiffFile  # slow to import

    colour_counts: dict[int, int] = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}
    with TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.bitspersample == 8 and page.photometric in colour_counts:
            is_stack = tiff.series[0].size > page.size or len(tiff.pages) > 1
            return is_stack or page.samplesperpixel > colour_counts[page.photometric]
        return page.bitspersample > 8


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode[0] in "IF"


def _has_multiple_pages(file: Image.Image) -> bool:
    # The further frames of an MPO file are a JPEG's previews.
    return file.format != "MPO" and getattr(file, "is_animated", False)


def _has_colour(page: Page) -> bool:
    return page.shape[2] > 2 if isinstance(page, np.ndarray) else page.mode[0] not in "1L"


def _read_pages(path: str, min_side: int) -> list[Page]:
    """Decode all pages of `path`. A large JPEG is decoded at a reduced size, down to `min_side`."""
    if file_format := _detect_special_format(path):
        readers = {"tiff": _read_tiff_pages, "png": _read_16bit_png, "ppm": _read_16bit_ppm}
        return [_convert_to_page(array) for array in readers[file_format](path)]
    with Image.open(path) as file:
        file.draft(None, (min_side, min_side))
        page_count = getattr(file, "n_frames", 1) if _has_multiple_pages(file) else 1
        _check_size(page_count, page_count * file.width * file.height)
        frames = ImageSequence.Iterator(file) if page_count > 1 else [file]
        images = [ImageOps.exif_transpose(frame) for frame in frames]
    return [
        np.asarray(image)[..., None] if _has_high_bit_depth(image) else image for image in images
    ]


def _convert_to_page(array: np.ndarray) -> Page:
    """Return `array` (height, width, channels) as Pillow's image if it is uint8, else unchanged."""
    if array.dtype != np.uint8:
        return array
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _check_size(page_count: int, value_count: int) -> None:
    if page_count > MAX_PAGES or value_count > MAX_VALUES:
        raise InputError(f"it has over {MAX_PAGES:,} pages or {MAX_VALUES:,} values")


def _read_16bit_png(path: str) -> list[np.ndarray]:
    from imagecodecs import png_decode

    Image.open(path).close()  # raises for a decompression bomb
    return [png_decode(Path(path).read_bytes())]


def _read_16bit_ppm(path: str) -> list[np.ndarray]:
    """Decode the PPM file `path`. Pillow parses its header, but would keep only 8 bits."""
    with Image.open(path) as file:
        shape = (file.height, file.width, 3)
        offset = file.tile[0].offset
    contents = Path(path).read_bytes()
    if contents.startswith(b"P3"):  # the text form, which may have comments
        values = np.array(re.sub(rb"#.*", b"", contents[offset:]).split(), np.int64)
    else:
        values = np.frombuffer(contents, ">u2", math.prod(shape), offset)
    return [values.reshape(shape)]


def _read_tiff_pages(path: str) -> list[np.ndarray]:
    """Return the pages of the TIFF file `path`, each (height, width, channels).

    Depth slices, time points and a microscope's channels all count as pages. Thumbnails do not.
    """
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(path) as tiff:
        first_page = tiff.pages.first
        stacks = [series for series in tiff.series if series.keyframe.shape == first_page.shape]
        value_count = sum(series.size for series in stacks)
        _check_size(value_count // first_page.size, value_count)

        channel_count = 3 if first_page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) else 1
        # Writers mark any fourth channel as alpha, but with over 8 bits it is a measurement.
        alpha_tags = [EXTRASAMPLE.ASSOCALPHA], [EXTRASAMPLE.UNASSALPHA]
        if first_page.bitspersample == 8 and list(first_page.extrasamples) in alpha_tags:
            channel_count += 1
        if channel_count != first_page.samplesperpixel:
            channel_count = 1  # each channel becomes a page

        height, width = first_page.shaped[2:4]
        pages: list[np.ndarray] = []
        for series in stacks:
            # (pages, separate channels, depth, height, width, interleaved channels)
            planes = series.asarray().reshape(-1, *first_page.shaped)
            planes = planes.transpose(0, 2, 1, 5, 3, 4).reshape(-1, channel_count, height, width)
            pages += list(planes.transpose(0, 2, 3, 1))
        no_data = first_page.tags.valueof("GDAL_NODATA") if first_page.bitspersample > 8 else None
    if no_data is None:
        return pages
    return [_fill_missing_pixels(page, float(no_data)) for page in pages]


def _fill_missing_pixels(page: np.ndarray, no_data: float) -> np.ndarray:
    """Replace the value `no_data` in `page` by its channel's mean, which preserves the range."""
    tolerance = 1e-5 if page.dtype.kind == "f" else 0  # the tag is text, and may be rounded
    is_missing = np.isclose(page.astype(np.float64), no_data, tolerance, 0, equal_nan=True)
    if is_missing.all((0, 1)).any():
        raise InputError(f"a whole channel has the no-data value {no_data:g}; remove the file")
    channel_means = page.mean((0, 1), np.float64, where=~is_missing).astype(page.dtype)
    return np.where(is_missing, channel_means, page)


def _resize_page(page: Page, channel_count: int, size: tuple[int, int]) -> np.ndarray:
    """Return `page` as (`channel_count`, height, width), where `size` is (width, height)."""
    if isinstance(page, Image.Image):
        if channel_count < 4 and page.has_transparency_data:
            opaque = _blend_with_background(np.asarray(page.convert("RGBA")), 255)
            page = Image.fromarray(opaque.round().astype(np.uint8))
        return _resize_8bit_image(page, channel_count, size)

    if page.shape[2] in (2, 4) and channel_count < 4:
        white = 1 if page.dtype.kind == "f" else np.iinfo(page.dtype).max
        page = _blend_with_background(page, white)
    values = page.astype(np.float32)
    if channel_count == 1 and values.shape[2] == 3:
        values = values @ _LUMA_WEIGHTS[:, None]
    planes = [
        np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR))
        for plane in np.ascontiguousarray(values.transpose(2, 0, 1))
    ]
    width, height = size
    return np.broadcast_to(np.stack(planes), (channel_count, height, width))


def _resize_8bit_image(
    image: Image.Image, channel_count: int, size: tuple[int, int]
) -> NDArray[np.uint8]:
    """Return `image` as (`channel_count`, height, width), where `size` is (width, height)."""
    width, height = size
    image = image.convert(_MODE_BY_CHANNEL_COUNT[channel_count])
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channel_count).transpose(2, 0, 1)


def _blend_with_background(pixels: np.ndarray, white: float) -> np.ndarray:
    """Remove the last channel of `pixels`, their alpha, by compositing them onto `white`.

    The background is black if all visible pixels are nearly white, and so would have no contrast.
    """
    values = pixels.astype(np.float32)
    colours = values[..., :-1]
    alpha = values[..., -1:] / white
    visible = colours[alpha[..., 0] > 0]
    background = 0 if visible.size and visible.min() > 0.8 * white else white
    return colours * alpha + background * (1 - alpha)
