"""The DataModule `ImageFolder`: its directory layouts and the image formats that it decodes."""

from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.testing import assert_close

from lightning_bio.data import ImageFolder
from lightning_bio.errors import InputError
from tests.support import write_images

GREY_RAMP = np.linspace(0, 1, 24).reshape(4, 6)
COLOUR_RAMP = np.dstack([GREY_RAMP] * 3)
GDAL_NODATA_TAG = 42113


def save_with_pillow(path, pixels):
    Image.fromarray(pixels).save(path)


def save_with_libpng(path, pixels):
    Path(path).write_bytes(imagecodecs.png_encode(pixels))


def save_stack_with_pillow(path, stack):
    first_page, *other_pages = map(Image.fromarray, stack)
    first_page.save(path, save_all=True, append_images=other_pages)


def save_stack_as_imagej(path, stack):
    tifffile.imwrite(path, stack, imagej=True)


def save_stack_interleaved(path, stack):
    tifffile.imwrite(path, np.dstack(stack), photometric="minisblack", planarconfig="contig")


def write_classes(suffix, save_image, images):
    """Write the classes a and b under set/, each with one of the two `images`."""
    for class_name, image in zip("ab", images, strict=True):
        Path("set", class_name).mkdir(parents=True)
        save_image(f"set/{class_name}/0.{suffix}", image)


def open_classes(memory_gb=1):
    data = ImageFolder("set", size=[4, 6], test_size=0, val_size=0, memory_gb=memory_gb)
    data.setup("fit")
    return data


def read_new_images(data, path):
    pictures, names = data.read_inputs(path, data.input_shape)
    return data.encode(pictures).index_select(0, torch.arange(len(names)))


def decode_classes():
    """Return the inputs of both classes, which must be equal in memory, streamed and as new."""
    data = open_classes()
    x = data.samples["train"].x.index_select(0, torch.arange(2))
    streamed = open_classes(memory_gb=0).samples["train"].x.index_select(0, torch.arange(2))
    assert torch.equal(streamed, x)
    assert torch.equal(read_new_images(data, "set"), x)
    return x.numpy()


def test_streamed_batches_equal_in_memory_batches():
    write_images(Path("set"))
    in_memory = ImageFolder("set", size=[4, 6], scaling="feature")
    streamed = ImageFolder("set", size=[4, 6], scaling="feature", memory_gb=0)
    assert_close(list(streamed.train_dataloader()), list(in_memory.train_dataloader()))
    assert streamed.splits.train_x.pixels is None
    assert in_memory.input_shape == (3, 4, 6)


def test_hidden_files_and_directories_are_ignored():
    write_images(Path("set"), 2)
    Path("set/.ipynb_checkpoints").mkdir()
    Path("set/red/._0.png").write_text("a resource fork")
    splits = ImageFolder("set", test_size=0).load()
    assert splits.class_names == ["blue", "red"]
    assert len(splits.train_y) == 4


def test_predefined_splits_are_kept():
    for directory, count in {"Train": 5, "valid": 2, "test": 1}.items():
        write_images(Path("set", directory), count)
    assert [len(samples) for samples in ImageFolder("set").samples.values()] == [10, 4, 2]


def test_16bit_test_image_is_not_clipped_after_8bit_training():
    write_images(Path("set/train"), 5)
    write_images(Path("set/test"), 1)
    save_with_pillow("set/test/red/0.png", np.full((3, 3), 32768, np.uint16))
    x, _ = next(iter(ImageFolder("set", grey=True).test_dataloader()))
    assert x[1].mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_invalid_image_file_raises_on_load(memory_gb):
    write_images(Path("set"), 4)
    Path("set/red/3.png").write_text("<html>")
    with pytest.raises(InputError, match=r"red/3\.png"):
        ImageFolder("set", memory_gb=memory_gb).load()


def test_one_split_directory_beside_another_directory_is_ambiguous():
    write_images(Path("set/seg_train"), 1)
    write_images(Path("set/unlabelled"), 1)
    with pytest.raises(InputError, match=r"seg_train.*unlabelled.*--data\.path"):
        ImageFolder("set").load()


def test_directory_beside_two_splits_is_ignored_with_a_warning(caplog):
    for directory, count in {"seg_train": 3, "seg_test": 2, "unlabelled": 1}.items():
        write_images(Path("set", directory), count)
    splits = ImageFolder("set").load()
    assert splits.class_names == ["blue", "red"]
    assert (len(splits.train_y), len(splits.test_y)) == (6, 4)
    assert "set/unlabelled" in caplog.text


def test_directory_named_train_that_holds_images_is_a_class():
    write_images(Path("set"), 3)
    Path("set/red").rename("set/train")
    assert ImageFolder("set").load().class_names == ["blue", "train"]


@pytest.mark.parametrize(
    ("suffix", "save_image", "ramp", "black", "white", "dtype"),
    [
        ("tif", save_with_pillow, GREY_RAMP, 0, 4095, np.uint16),
        ("png", save_with_pillow, GREY_RAMP, 0, 255, np.uint16),
        ("png", save_with_libpng, COLOUR_RAMP, 0, 1023, np.uint16),
        ("tif", partial(tifffile.imwrite, compression="lzw"), COLOUR_RAMP, 0, 4095, np.uint16),
        ("tif", partial(tifffile.imwrite, photometric="rgb"), COLOUR_RAMP, 0, 1, np.float32),
        ("tif", tifffile.imwrite, GREY_RAMP, -1000, 3000, np.int16),
        ("tif", tifffile.imwrite, GREY_RAMP, 30000, 30200, np.float64),
        ("gif", save_with_pillow, GREY_RAMP, 0, 255, np.uint8),
    ],
)
def test_files_and_arrays_share_one_scale(suffix, save_image, ramp, black, white, dtype):
    images = [(black + (white - black) * ramp * gain).astype(dtype) for gain in (1, 0.25)]
    write_classes(suffix, save_image, images)
    x = decode_classes()
    expected = np.stack([[GREY_RAMP] * 3, [GREY_RAMP / 4] * 3])
    assert x == pytest.approx(expected, abs=1.01 / min(white, 255))

    array = np.broadcast_to(images[0].reshape(1, 4, 6, -1), (1, 4, 6, 3)).transpose(0, 3, 1, 2)
    array_inputs, _ = open_classes().read_inputs(array, (3, 4, 6))
    assert array_inputs.numpy() == pytest.approx(x[:1], abs=1e-6)


@pytest.mark.parametrize(
    ("white", "dtype"), [(255, np.uint16), (65535, np.uint16), (1, np.float32)]
)
def test_new_image_of_another_depth_is_scaled_by_a_standard_range(white, dtype):
    write_classes("png", save_with_pillow, [(GREY_RAMP * 255).astype(np.uint8)] * 2)
    save_with_pillow("new.tif", (GREY_RAMP * white).astype(dtype))
    x = read_new_images(open_classes(), "new.tif").numpy()
    assert x == pytest.approx(decode_classes()[:1], abs=0.005)


def test_new_image_that_fits_no_standard_range_raises():
    write_classes("png", save_with_pillow, [(GREY_RAMP * 255).astype(np.uint8)] * 2)
    save_with_pillow("new.tif", (GREY_RAMP * 4095).astype(np.uint16))
    with pytest.raises(InputError, match=r"new\.tif.*4095"):
        read_new_images(open_classes(), "new.tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_background_contrasts_with_black_or_white_pixels(mode):
    is_opaque = GREY_RAMP > 0.5

    def save_image(path, brightness):
        pixels = np.dstack([np.full((4, 6, 3), brightness), np.where(is_opaque, 255, 0)])
        image = Image.fromarray(pixels.astype(np.uint8))
        image = image.quantize() if mode == "P" else image.convert(mode)
        image.save(path)

    write_classes("png", save_image, [0, 255])
    expected = np.stack([~is_opaque, is_opaque]).astype(float)
    assert decode_classes()[:, 0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "save_stack", [save_stack_with_pillow, save_stack_as_imagej, save_stack_interleaved]
)
class TestTiffStack:
    @pytest.fixture
    def stacks(self, save_stack, dtype):
        stacks = np.random.default_rng(0).integers(256, size=(2, 5, 4, 6)).astype(dtype)
        write_classes("tif", save_stack, stacks)
        return stacks

    def test_pages_become_channels(self, stacks):
        assert decode_classes() == pytest.approx(stacks / 255)

    def test_another_page_count_raises(self, stacks, save_stack):
        save_stack("set/b/9.tif", stacks[0, :2])
        with pytest.raises(InputError, match=r"9\.tif: its 2 page"):
            open_classes()


@pytest.mark.parametrize(("white", "dtype"), [(4095, np.uint16), (1, np.float32)])
def test_fourth_tiff_channel_of_over_8_bits_is_not_alpha(white, dtype):
    stacks = (np.random.default_rng(0).random((2, 4, 4, 6)) * white).astype(dtype)
    options = {"photometric": "rgb", "planarconfig": "separate", "extrasamples": [2]}
    write_classes("tif", partial(tifffile.imwrite, **options), stacks)
    assert decode_classes() == pytest.approx(stacks / white)


@pytest.mark.parametrize("magic", ["P3", "P6"])
def test_16bit_ppm_keeps_its_precision(magic):
    def save_ppm(path, pixels):
        if magic == "P3":
            body = " ".join(map(str, pixels.flat)).encode()
        else:
            body = pixels.astype(">u2").tobytes()
        Path(path).write_bytes(f"{magic}\n# a comment\n6 4\n65535\n".encode() + body)

    images = np.random.default_rng(0).integers(4096, size=(2, 4, 6, 3))
    write_classes("ppm", save_ppm, images)
    assert decode_classes() == pytest.approx(images.transpose(0, 3, 1, 2) / 4095)


@pytest.mark.parametrize(
    ("no_data_value", "tag_text", "dtype"),
    [
        (-9999, "-9999", np.int16),
        (np.finfo(np.float32).min, "-3.40282e+38", np.float32),
        (np.nan, "nan", np.float32),
    ],
)
def test_no_data_pixels_are_filled_with_the_mean(no_data_value, tag_text, dtype):
    image = (GREY_RAMP * 1023).round().astype(dtype)
    expected = image / 1023
    expected[1, 0] = np.delete(expected, 6).mean()
    image[1, 0] = no_data_value
    save_image = partial(tifffile.imwrite, extratags=[(GDAL_NODATA_TAG, "s", 0, tag_text)])
    write_classes("tif", save_image, [image] * 2)
    assert decode_classes()[0, 0] == pytest.approx(expected, abs=1e-3)
