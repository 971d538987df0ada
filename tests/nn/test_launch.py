"""Numba's configuration, and the cache directories of libraries, on mocked machines."""

import errno
import getpass
import os
import runpy
import sys
import tempfile
from pathlib import Path

import numba
import pytest
from llvmlite import binding

from lightning_bio import files
from lightning_bio.kernels import launch


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """Isolate the system's temporary directory and the environment, and return the former."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name in ("MPLCONFIGDIR", "TRITON_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    files.get_fallback_cache_directory.cache_clear()
    yield tmp_path
    files.get_fallback_cache_directory.cache_clear()


def double_value(x):
    return 2 * x


@pytest.mark.parametrize(("platform", "expected"), [("darwin", "workqueue"), ("linux", "omp")])
def test_threading_layer_is_openmp_except_on_macos(monkeypatch, platform, expected):
    monkeypatch.delenv("NUMBA_THREADING_LAYER_PRIORITY", raising=False)
    monkeypatch.setattr(numba.config, "THREADING_LAYER_PRIORITY", None)
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(numba.core.event, "register", lambda *_: None)
    runpy.run_path(launch.__file__)
    assert numba.config.THREADING_LAYER_PRIORITY[0] == expected


def test_read_only_installation_caches_kernels_in_the_fallback_directory(
    temporary_directory, monkeypatch
):
    real_makedirs = os.makedirs
    fallback_directory = files.get_fallback_cache_directory()

    def make_only_fallback_directories(path, **options):
        if not Path(path).is_relative_to(fallback_directory):
            raise OSError(errno.EROFS, "Read-only file system")
        real_makedirs(path, **options)

    monkeypatch.setattr(os, "makedirs", make_only_fallback_directories)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    assert Path(launch.compile_cached(double_value).stats.cache_path).parent == fallback_directory


@pytest.mark.skipif(os.name == "nt", reason="Windows has a temporary directory per user")
class TestFallbackCacheDirectory:
    def test_is_reused(self, temporary_directory):
        directory = files.get_fallback_cache_directory()
        files.get_fallback_cache_directory.cache_clear()
        assert files.get_fallback_cache_directory() == directory

    def test_is_not_reused_if_world_writable(self, temporary_directory):
        directory = files.get_fallback_cache_directory()
        directory.chmod(0o777)
        files.get_fallback_cache_directory.cache_clear()
        assert files.get_fallback_cache_directory() != directory


@pytest.mark.skipif(os.name == "nt", reason="Windows users always have names")
def test_user_without_a_name_is_named_by_uid(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "getuid", lambda: 1_234_567)
    files.ensure_user_name()
    assert getpass.getuser() == "1234567"


def test_writable_caches_are_not_redirected(temporary_directory):
    os.environ["HOME"] = str(temporary_directory)
    files.redirect_unwritable_caches()
    assert not os.environ.keys() & {"MPLCONFIGDIR", "TRITON_HOME"}


def test_unwritable_caches_are_redirected_unless_configured(temporary_directory):
    os.environ["HOME"] = os.devnull
    os.environ["TRITON_HOME"] = "configured"
    files.redirect_unwritable_caches()
    assert os.environ["MPLCONFIGDIR"] == str(files.get_fallback_cache_directory())
    assert os.environ["TRITON_HOME"] == "configured"


@pytest.mark.slow
@pytest.mark.parametrize(("module_name", "expected"), [(launch.__name__, 1), ("user_module", 0)])
def test_compile_notice_is_printed_once_and_only_for_kernels(
    monkeypatch, capsys, module_name, expected
):
    monkeypatch.setattr(launch.compile_notice, "is_pending", True)
    monkeypatch.setattr(double_value, "__module__", module_name)
    numba.njit(double_value)(1)
    numba.njit(double_value)(1.0)
    assert capsys.readouterr().err.splitlines() == [launch.COMPILE_NOTICE_TEXT] * expected


@pytest.mark.parametrize(
    ("features", "enable_avx", "expected"),
    [(None, True, True), (None, False, False), ("", True, False), ("+avx2", True, False)],
)
def test_vector_widths_follow_the_compilation_target(monkeypatch, features, enable_avx, expected):
    def get_avx512_host_features():
        return binding.targets.FeatureMap(avx2=True, avx512f=True)

    monkeypatch.setattr(binding, "get_host_cpu_features", get_avx512_host_features)
    monkeypatch.setattr(numba.config, "CPU_FEATURES", features)
    monkeypatch.setattr(numba.config, "ENABLE_AVX", enable_avx)
    assert launch.targets_avx512() is expected
