"""Reading and downloading MNIST, Fashion-MNIST and CIFAR."""

import gzip
import hashlib

import pytest
import torch
from torch.testing import assert_close
from torchvision import datasets

from lightning_bio.data import CIFAR10, MNIST, FashionMNIST
from lightning_bio.errors import InputError
from tests.support import write_cifar, write_idx

CORRUPTIONS = {
    "truncated": lambda contents: contents[:-9],
    "empty": lambda contents: b"",
    "prefixed": lambda contents: b"<html>" + contents,
    "overwritten": lambda contents: contents[:-12] + b"\xff" * 12,
}


@pytest.fixture
def mnist_mirror(file_server, monkeypatch):
    """The served directory of a small MNIST. It is the second mirror, and the first is empty."""
    directory, url = file_server
    write_idx(directory)
    resources = [
        (name, hashlib.md5((directory / name).read_bytes()).hexdigest())
        for name, _ in datasets.MNIST.resources
    ]
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    monkeypatch.setattr(datasets.MNIST, "mirrors", [url + "missing/", url])
    return directory


@pytest.mark.parametrize("subdirectory", ["FashionMNIST/raw", "FashionMNIST", "."])
@pytest.mark.parametrize("is_compressed", [True, False])
def test_idx_files_are_read_without_writing_to_the_root(tmp_path, subdirectory, is_compressed):
    write_idx(tmp_path / subdirectory, is_compressed=is_compressed)
    paths_before = sorted(tmp_path.rglob("*"))
    data = FashionMNIST(tmp_path, val_size=4)
    images, labels = next(iter(data.train_dataloader()))
    assert (data.input_shape, data.num_classes, len(labels)) == ((1, 28, 28), 10, 60)
    assert torch.equal(images[:, 0, :, 0].argmax(1), labels)
    assert sorted(tmp_path.rglob("*")) == paths_before


@pytest.mark.slow
def test_real_mnist_equals_torchvision(find_real_data, tmp_path):
    raw_directory = tmp_path / "MNIST/raw"
    raw_directory.mkdir(parents=True)
    for archive in find_real_data("MNIST/raw").glob("*.gz"):
        # torchvision requires the training files to exist, but does not read them.
        is_test_file = archive.name.startswith("t10k")
        contents = gzip.decompress(archive.read_bytes()) if is_test_file else b""
        (raw_directory / archive.stem).write_bytes(contents)
    expected = datasets.MNIST(tmp_path, train=False)
    splits = MNIST().splits
    assert torch.equal(splits.test_x[:, 0], expected.data / 255)
    assert torch.equal(splits.test_y, expected.targets)


@pytest.mark.slow
def test_fashion_mnist_rejects_the_files_of_mnist(find_real_data):
    with pytest.raises(InputError, match="MNIST, not FashionMNIST"):
        FashionMNIST(find_real_data("MNIST/raw")).load()


def test_download_falls_back_to_the_next_mirror_silently(mnist_mirror, tmp_path, capsys):
    assert len(MNIST(tmp_path / "cache").load().train_y) == 64
    assert capsys.readouterr().err == ""


def test_failed_download_names_the_missing_file_and_its_directory(mnist_mirror, tmp_path):
    (mnist_mirror / "t10k-labels-idx1-ubyte.gz").write_text("a login page")
    with pytest.raises(InputError, match=r"Get t10k-labels-idx1-ubyte.gz from .*cache/MNIST/raw"):
        MNIST(tmp_path / "cache").load()
    assert len(list((tmp_path / "cache/MNIST/raw").iterdir())) == 3


@pytest.mark.parametrize("is_compressed", [True, False])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_idx_file_raises(tmp_path, is_compressed, corruption):
    write_idx(tmp_path, is_compressed=is_compressed)
    (path,) = tmp_path.glob("train-labels*")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.raises(InputError, match=f"{path.name} is corrupt"):
        MNIST(tmp_path).load()


@pytest.mark.slow
def test_cifar_is_downloaded_only_once(file_server, monkeypatch):
    directory, url = file_server
    archive = write_cifar(directory, datasets.CIFAR10, monkeypatch)
    monkeypatch.setattr(datasets.CIFAR10, "url", url + archive.name)
    splits = CIFAR10("cache").load()
    assert splits.train_x.shape == (5200, 3, 32, 32)
    assert_close(splits.train_x[0, 0, 1, :2], torch.tensor([32, 33]) / 255)
    archive.unlink()
    assert CIFAR10("cache").num_classes == 10


def test_corrupt_cifar_archive_raises(tmp_path):
    (tmp_path / datasets.CIFAR10.filename).write_text("truncated")
    with pytest.raises(InputError, match=f"{datasets.CIFAR10.filename} is corrupt"):
        CIFAR10(tmp_path).load()
