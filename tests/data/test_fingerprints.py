import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from lightning_bio.data.fingerprints import hash_loaders


class UnpicklableDataset(Dataset):
    def __init__(self):
        self.create_inputs = lambda index: torch.full((3,), float(index))

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.create_inputs(index), index % 2


class LoaderModule(LightningDataModule):
    def __init__(self, **loader_options):
        super().__init__()
        self.loader_options = loader_options

    def train_dataloader(self):
        return DataLoader(UnpicklableDataset(), 2, **self.loader_options)


@pytest.mark.slow
def test_loader_with_forked_workers_has_the_hashes_of_one_without():
    expected = hash_loaders(LoaderModule(), "train")
    hashes = hash_loaders(LoaderModule(num_workers=1, multiprocessing_context="fork"), "train")
    assert len(set(expected.fingerprints)) == 5
    assert hashes.fingerprints.tolist() == expected.fingerprints.tolist()
