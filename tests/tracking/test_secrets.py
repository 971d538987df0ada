"""Secrets reach the class that needs them, and neither the store nor the output."""

from importlib import import_module
from pathlib import Path

import pytest

from lightning_bio.redaction import redact_secrets
from tests.support import THIRD_PARTY_MODEL

API_KEY = "PLACEHOLDER-0123456789"
# The key is reversed in the source, since no file may contain it.
LOGGER_SOURCE = f"""
from lightning.pytorch.loggers import CSVLogger
class HostedLogger(CSVLogger):
    error_type = None
    def __init__(self, api_key: str):
        assert api_key == {API_KEY[::-1]!r}[::-1]
        super().__init__("logs")
        self.key = api_key
    def log_metrics(self, metrics, step=None):
        if step == 2 and self.error_type:
            raise self.error_type(f"the server rejected {{self.key}}")
"""
FIT = "fit --model MLP --data XOR --trainer.max_epochs=4 --trainer.logger hosted.HostedLogger"
KEY_OPTION = f"--trainer.logger.api_key={API_KEY}"


def list_files_with_key():
    paths = (path for path in Path().rglob("*") if path.is_file())
    return [path for path in paths if API_KEY.encode() in path.read_bytes()]


@pytest.fixture
def logger_class(write_module):
    write_module("hosted", LOGGER_SOURCE)
    return import_module("hosted").HostedLogger


@pytest.mark.usefixtures("logger_class")
def test_api_key_is_not_stored_printed_or_exported(cli):
    fit = cli.invoke(FIT, KEY_OPTION, "--json")
    (run,) = fit.runs
    assert run["params"]["trainer.logger.api_key"] == "***"
    export = cli.invoke("export --format=mlflow --json --ckpt_path", run["run_id"])
    assert export.exit_code == 0
    assert API_KEY not in fit.stdout + fit.stderr + export.stdout + export.stderr
    assert list_files_with_key() == []


@pytest.mark.usefixtures("logger_class")
def test_validating_a_checkpoint_needs_the_api_key_again(cli):
    (run,) = cli.run(FIT, KEY_OPTION)
    assert "--trainer.logger.api_key" in cli.expect_error("validate --ckpt_path", run["run_id"])
    cli.run("validate --ckpt_path", run["run_id"], KEY_OPTION)
    assert list_files_with_key() == []


def test_api_key_in_an_exception_is_masked(cli, logger_class):
    logger_class.error_type = RuntimeError
    assert "the server rejected ***" in cli.invoke(FIT, KEY_OPTION).stderr
    assert list_files_with_key() == []


def test_same_command_resumes_with_the_real_key(cli, logger_class):
    logger_class.error_type = OSError
    assert cli.invoke(FIT, KEY_OPTION).exit_code == 1
    (interrupted_run,) = cli.list_runs()
    logger_class.error_type = None
    (run,) = cli.run(FIT, KEY_OPTION)
    assert run["run_id"] == interrupted_run.info.run_id


def test_password_in_a_model_option_is_not_stored(cli):
    options = THIRD_PARTY_MODEL["init_args"] | {"note": f"s3://me:{API_KEY}@host/x"}
    model = THIRD_PARTY_MODEL | {"init_args": options}
    (run,) = cli.run("fit --data Digits --trainer.max_steps=1", model=model)
    assert run["params"]["model.note"] == "s3://me:***@host/x"
    assert list_files_with_key() == []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("postgresql://h/db?sslpassword=x&a=1", "postgresql://h/db?sslpassword=***&a=1"),
        ("https://h/f?api_key=x&X-Amz-Signature=y", "https://h/f?api_key=***&X-Amz-Signature=***"),
        ("host=h password=x user=u", "host=h password=*** user=u"),
        ("Got {'api_key': 'x y', 'name': 'n'}", "Got {'api_key': '***', 'name': 'n'}"),
        ({"headers": {"X-API-Key": "x"}}, {"headers": {"X-API-Key": "***"}}),
        ({"trainer.logger.api_token": ["x"]}, {"trainer.logger.api_token": ["***"]}),
        ({"aws_secret_access_key": "x"}, {"aws_secret_access_key": "***"}),
    ],
)
def test_secret_is_masked(value, expected):
    assert redact_secrets(value) == expected


@pytest.mark.parametrize(
    "url", ["db://u:p@s/s@h:1/x", "db://h/x?user=u&password=p@s/s", "db://:p@s/s@h"]
)
def test_password_with_url_delimiters_is_masked(url):
    assert "s/s" not in redact_secrets(f"cannot reach {url}")


def test_ordinary_settings_are_unchanged():
    config = {"pad_token": "<pad>", "sort_key": "age", "api_key": None, "token": True}
    config |= {"target": "password", "title": "pad_token=x", "vocabulary": {"secret": 3}}
    assert redact_secrets(config) == config
