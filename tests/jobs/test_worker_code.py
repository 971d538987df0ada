"""Whether a user's code may run in a fork, and whether a new process would import the same code."""

import importlib

import pytest

from lightning_bio.config import objects
from lightning_bio.config.resolving import resolve_config
from lightning_bio.isolation import preserve_global_state
from lightning_bio.jobs.workers.user_code import UserCode, UserCodeError, is_fork_safe

NETWORK_SPEC = {"class_path": "nets.Net"}
HELPERS_SOURCE = """
import numba
from sklearn.cluster import KMeans

def double(x):
    return 2 * x

def cluster(x):
    return KMeans(2).fit(x)

@numba.njit(parallel=True)
def count():
    return 1
"""
NETWORK_TEMPLATE = """
from torch import nn
{import_statement}

class Net(nn.Module):
    def forward(self, x):
        {statement}
        return x
"""
SCALED_NETWORK_SOURCE = """
from torch import nn

SCALE = 1

class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(x) * SCALE
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"optimizer": "torch.optim.SGD", "trainer.callbacks": ["ModelCheckpoint"]}, True),
        ({"model": "tests.support.CrashOnceMLP"}, False),
        ({"model": "Classifier", "model.network": "tests.support.CustomNetwork"}, True),
    ],
)
def test_only_built_in_code_and_plain_torch_are_fork_safe(overrides, expected):
    config = resolve_config(
        {"model": "lightning_bio.models.MLP", "data": "lightning_bio.data.Digits"}, overrides
    )
    assert is_fork_safe(config) is expected


@pytest.mark.parametrize(
    ("import_statement", "statement", "expected"),
    [
        ("import math, torch", "x = torch.relu(x) * math.pi", True),
        ("from helpers import double", "x = double(x)", True),
        ("from helpers import cluster", "cluster(x)", False),
        ("import helpers", "helpers.cluster(x)", False),
        ("from helpers import count", "count()", False),
        ("from numpy import matmul", "matmul(x, x)", False),
        ("", "import sklearn.cluster", False),
        ("import torch", "torch.compile(self)", False),
    ],
)
def test_network_that_calls_another_library_is_not_fork_safe(
    write_module, import_statement, statement, expected
):
    write_module("helpers", HELPERS_SOURCE)
    source = NETWORK_TEMPLATE.format(import_statement=import_statement, statement=statement)
    write_module("nets", source)
    importlib.import_module("nets")
    assert is_fork_safe(NETWORK_SPEC) is expected


@pytest.mark.parametrize("is_instance", [False, True])
def test_install_rejects_a_module_that_was_patched_in_memory(write_module, is_instance):
    write_module("nets", SCALED_NETWORK_SOURCE)
    nets = importlib.import_module("nets")
    spec = NETWORK_SPEC
    if is_instance:
        spec = objects.store_object(objects.StoredNetwork, nets.Net())
    with preserve_global_state():
        nets.SCALE = 2
        patched_code = UserCode.capture(spec, verify=True)
        nets.SCALE = 1
        UserCode.capture(spec, verify=True).install()
    with pytest.raises(UserCodeError, match=r"nets\.Net"):
        patched_code.install()


def test_install_rejects_a_module_that_was_edited_since_its_import(write_module):
    write_module("nets", SCALED_NETWORK_SOURCE.replace("* SCALE", "- SCALE"))
    importlib.import_module("nets")
    with preserve_global_state():
        user_code = UserCode.capture(NETWORK_SPEC, verify=True)
    write_module("nets", SCALED_NETWORK_SOURCE.replace("* SCALE", "+ SCALE"))
    with pytest.raises(UserCodeError, match=r"nets\.Net"):
        user_code.install()
