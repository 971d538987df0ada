"""Converting configs to plain data, and masking secrets in all that is printed or stored."""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np

MASK = "***"
# `token` and `key` need a qualifier: `pad_token` and `sort_key` are ordinary settings.
_SECRET_NAME = (
    r"(?:\w*(?:password|passwd|passphrase|secret|credentials?)"
    r"|(?:\w+[_-])?(?:api|access|account|auth|bearer|hf|license|private|refresh|sas|secret"
    r"|security|session|subscription)[_-]?(?:key|token)"
    r"|authorization|pwd|token)"
)
_SECRET_OPTION = re.compile(rf"(?i)(?:.*[.-])?{_SECRET_NAME}")
_URL_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*@")
_URL_SIGNATURE = re.compile(r"(?i)([?&](?:key|sig|[\w-]*signature)=)[^\s&;'\"]+")
_ASSIGNMENT = re.compile(rf"(?i)(\b{_SECRET_NAME}=)[^\s&;'\"]+")
_QUOTED_VALUE = re.compile(rf"(?i)(\b{_SECRET_NAME}(?:['\"]: ?|=)['\"])[^'\"]+")
# A shorter value could also occur in a message by chance.
_MIN_REGISTERED_LENGTH = 8

_registered_secrets: set[str] = set()


def make_serializable(value: object) -> Any:
    """Convert `value` to types that `torch.load` accepts with `weights_only=True`."""
    match value:
        case Enum():
            return value.name
        case PurePath():
            return str(value)
        case np.ndarray() | np.generic():
            return value.tolist()
        case Mapping():
            return {key: make_serializable(item) for key, item in value.items()}
        case list() | tuple() | range():
            return [make_serializable(item) for item in value]
    return value


def redact_secrets(value: object) -> Any:
    """Return `value`, a message or a config, with `MASK` in place of each secret.

    A secret is the value of an option with a name such as `api_key`, or a credential in a URL or a
    connection string. In a message, the values given to `register_secrets` are masked too.
    """
    if isinstance(value, str):
        for secret in sorted(_registered_secrets, key=len, reverse=True):
            value = value.replace(secret, MASK)
        value = _QUOTED_VALUE.sub(rf"\1{MASK}", value)
    return _redact_value(value, is_secret=False)


def register_secrets(config: object) -> None:
    """Mask the values of the secret options of `config` in all later messages."""
    for _, value in find_secret_options(config):
        if len(value) >= _MIN_REGISTERED_LENGTH:
            _registered_secrets.add(value)


def find_secret_options(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the value of each secret option in the config `value`."""
    if isinstance(value, dict):
        for key, item in value.items():
            is_wrapper = key in ("init_args", "dict_kwargs")
            yield from find_secret_options(item, name if is_wrapper else f"{name}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from find_secret_options(item, name)
    elif isinstance(value, str) and _is_secret_name(name):
        yield name.removeprefix("."), value


def _redact_value(value: object, is_secret: bool) -> object:
    """Return `value` with its strings masked if `is_secret`, else only embedded credentials."""
    if isinstance(value, dict):
        return {key: _redact_value(item, _is_secret_item(key, item)) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_value(item, is_secret) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if is_secret:
        return MASK
    if "://" in value:
        value = _URL_PASSWORD.sub(rf"\1{MASK}@", value)
        value = _URL_SIGNATURE.sub(rf"\1{MASK}", value)
    if "=" in value:
        value = _ASSIGNMENT.sub(rf"\1{MASK}", value)
    return value


def _is_secret_item(key: object, value: object) -> bool:
    return isinstance(value, str | list) and _is_secret_name(str(key))


@lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_OPTION.fullmatch(name))
