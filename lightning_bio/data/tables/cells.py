"""Parsing a table's cells as numbers, categories or missing values.

A *key* is a normalized form of a cell that is equal for all spellings of one name. Pickled tables
refer to the key functions by name.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from numbers import Number
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_bio.errors import InputError

DecimalMark = Literal[".", ","]
KeyFunction = Callable[[object], str]

MISSING_TOKENS = {
    spelling
    for token in ("", "?", "NA", "N/A", "#N/A", "NaN", "null", "<NA>")
    for spelling in (token, token.lower(), token.upper())
}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}

# These are missing values in a numeric column, but may be categories or classes.
_MISSING_NUMBER_TOKENS = {"-", "--", ".", "none", "\N{EN DASH}", "\N{EM DASH}"}
# Currency and percent signs, padding, and spaces or apostrophes that group digits. Between digits,
# these two may only separate thousands: 5'11 is not a number.
_NUMBER_FORMATTING = re.compile(
    r"[$€£¥%]|(?<![\d\s])\s+|\s+(?![\d\s])|^['\u2019]|(?<=\d)[\s'\u2019](?=\d{3}(?!\d))"
)
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\((.*)\)|(.+)-)$")  # (12) or 12-
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:\{thousands}\d{{3}})+(?:\{decimal}\d*)?"
        rf"|\d+\{decimal}?\d*|\{decimal}\d+)(?:[eE][-+]?\d+)?"
    )
    for decimal, thousands in (".,", ",.")
}
# Fortran always writes a decimal point, so a code such as 1D2 does not match.
_FORTRAN_NUMBER = re.compile(r"([-+]?(?:\d+\.\d*|\.\d+))[dD]([-+]?\d+)")
# The formats in which pandas writes a Timedelta to CSV and to JSON.
_DURATION = re.compile(r"-?\d{1,5} days \+?\d\d:\d\d:\d\d(\.\d+)?|P\d{1,5}DT\d+H\d+M\d+(\.\d+)?S")
# Case-sensitive names: short symbols (Co, CO), alleles (Aa, AAbb) and mixed case (CcDe).
_SYMBOL = re.compile(r"(?i:(?!no$).{0,2}|(?:(.)\1+)+)|.*[a-z][A-Z].*")
_DECISIVE_VOTE_MARGIN = 500


def is_missing(cell: object) -> bool:
    if isinstance(cell, str):
        return strip_quotes(cell) in MISSING_TOKENS
    return cell is None or cell != cell


def strip_quotes(text: str) -> str:
    """Strip whitespace and single quotes from `text`. Weka writes these, and pandas keeps them."""
    text = text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] == "'"
    return text[1:-1] if is_quoted else text


def parse_number(cell: Any, decimal: DecimalMark) -> float | None:
    """Return `cell` as a float, NaN if it is missing, or None if it is not a number.

    Currency signs are dropped, percentages become fractions, and durations become seconds.
    """
    if is_missing(cell):
        return float("nan")
    if isinstance(cell, str):
        return _parse_number_text(cell, decimal)
    if isinstance(cell, timedelta):
        return cell / timedelta(seconds=1)
    is_real = isinstance(cell, Number) and not isinstance(cell, bool | complex)
    return float(cell) if is_real else None


def _parse_number_text(text: str, decimal: DecimalMark) -> float | None:
    """Parse `text` as a formatted number or a duration: NaN if missing, None if neither."""
    if text.strip().lower() in _MISSING_NUMBER_TOKENS:
        return float("nan")
    text = unicodedata.normalize("NFKC", strip_quotes(text)).replace("\N{MINUS SIGN}", "-")
    literal = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", _NUMBER_FORMATTING.sub("", text))
    if _NUMBER_PATTERNS[decimal].fullmatch(literal):
        thousands = "," if decimal == "." else "."
        value = float(literal.replace(thousands, "").replace(",", "."))
        return value / 100 if "%" in text else value
    if fortran_match := _FORTRAN_NUMBER.fullmatch(literal):
        return float("e".join(fortran_match.groups()))
    if _DURATION.fullmatch(text):
        return parse_number(pd.Timedelta(text), decimal)
    return None


def is_numeric(cell: object) -> bool:
    """Return whether `cell` is not missing, and parses as a number with either decimal mark."""
    if is_missing(cell):
        return False
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def parse_value(cell: object) -> Hashable:
    """Return the number or datetime that `cell` represents, or else its normalized text.

    "true" and "false" give 1 and 0.
    """
    text = normalize_text(cell)
    number = BOOLEAN_VALUES.get(text.lower(), parse_number(text, "."))
    if number is None:
        number = parse_number(text, ",")
    if number is not None and number == number:
        return number
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return text


def detect_decimal_mark(cells: Iterable[str], separator: str) -> DecimalMark:
    """Return the decimal mark of most `cells` of a text file that is delimited by `separator`.

    Raises:
        InputError: If the only evidence is ambiguous, as 1.200 is in a file with semicolons.
    """
    votes = {".": 0, ",": 0}
    ambiguous_examples = {}
    for cell in cells:
        if abs(votes["."] - votes[","]) > _DECISIVE_VOTE_MARGIN:
            break
        if "," in cell or "." in cell:
            valid_marks = [mark for mark in (".", ",") if parse_number(cell, mark) is not None]
            if len(valid_marks) == 1:
                votes[valid_marks[0]] += 1
            elif valid_marks and is_numeric(cell) and cell.strip() != ".":
                ambiguous_examples["," if "," in cell else "."] = cell.strip()
    if any(votes.values()):
        return "," if votes[","] > votes["."] else "."
    # Without votes, only a comma in a file with semicolons, or a point in any other file, is
    # certainly a decimal mark.
    default_mark: DecimalMark = "," if separator == ";" else "."
    other_mark = "." if default_mark == "," else ","
    if example := ambiguous_examples.get(other_mark):
        raise InputError(
            f"{example} may have a decimal mark or a thousands separator; set --data.decimal to ."
            " or ,"
        )
    return default_mark


def find_missing_tokens(names: Iterable[object]) -> frozenset[str]:
    """Return the non-empty `names`, such as "null", that would be parsed as missing values."""
    return frozenset(MISSING_TOKENS.intersection(names) - {""})


def normalize_text(cell: object) -> str:
    """Return `cell` as text that is equal for 1, 1.0 and " 1", and empty for a missing value."""
    if is_missing(cell):
        return ""
    text = " ".join(unicodedata.normalize("NFC", strip_quotes(str(cell))).split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def key_of(cell: object) -> str:
    """Return the key of `cell` as a column name: case-insensitive, unless it is a single letter."""
    text = unicodedata.normalize("NFKC", normalize_text(cell))
    return text.casefold() if len(text) > 1 else text


def option_key(cell: object) -> str:
    """Return the case-insensitive key of `cell`, to look up a name that was typed in an option."""
    return key_of(cell).casefold()


def class_key(cell: object) -> str:
    """Return the key of `cell` as a label: case-insensitive for words, but not for symbols."""
    text = unicodedata.normalize("NFKC", normalize_text(cell))
    words = re.findall(r"[^\W\d_]+", text)
    is_symbol = _SYMBOL.fullmatch(" ".join(words)) or all(len(word) == 1 for word in words)
    return text if is_symbol else text.casefold()


def category_key(cell: object) -> str:
    """Return the `class_key` of `cell`, except that "None" is a missing value.

    pandas parses "None" as missing, so a served model cannot distinguish the two.
    """
    key = class_key(cell)
    return "" if key == "none" else key


@dataclass(frozen=True)
class Categories:
    """A categorical column, in which the spellings that have equal keys are merged.

    Attributes:
        codes: (rows,) the index of each row's category.
        cells: The most frequent spelling of each category, with its original type.
        names: `cells` as normalized text. The missing value is "".
    """

    codes: NDArray[np.intp]
    cells: list[object]
    names: list[str]

    @classmethod
    def from_factorized(
        cls,
        codes: NDArray[np.intp],
        uniques: pd.Index,
        key: KeyFunction,
        literal_tokens: frozenset[str],
    ) -> Self:
        """Merge those `uniques` that have an equal `key`, and sort the categories.

        Args:
            codes: (rows,) indices into `uniques`, from `pandas.factorize`. -1 is a missing value.
            uniques: The distinct cells.
            key: Computes the key of a cell.
            literal_tokens: Tokens such as "null" that are categories here, and not missing values.
        """
        cells: list[Any]
        if str(uniques.dtype).lower() == "float32":
            # Converted directly to a Python float, a float32's 0.1 would gain digits.
            cells = [float(str(value)) for value in np.asarray(uniques, "f4")]
        else:
            cells = uniques.tolist()
        cells.append("")  # at index -1
        counts = np.roll(np.bincount(codes + 1, minlength=len(cells)), -1).tolist()
        keys = [cell if cell in literal_tokens else key(cell) for cell in cells]

        indices = [index for index, count in enumerate(counts) if count]
        indices.sort(key=lambda index: (-counts[index], normalize_text(cells[index])))
        cell_by_key: dict[str, Any] = {}
        for index in indices:
            cell_by_key.setdefault(keys[index], cells[index])

        sorted_keys = sorted(cell_by_key, key=_get_sort_key)
        code_by_key = {cell_key: code for code, cell_key in enumerate(sorted_keys)}
        merged_codes = np.array([code_by_key.get(cell_key, 0) for cell_key in keys])
        cells = [cell_by_key[cell_key] for cell_key in sorted_keys]
        names = [cell if cell in literal_tokens else normalize_text(cell) for cell in cells]
        return cls(merged_codes[codes], cells, names)


def _get_sort_key(key: str) -> tuple[int, float, str, str]:
    """Sort a `key` that is an integer by its value, and before all others."""
    is_integer = bool(re.fullmatch(r"-?\d+", key))
    return not is_integer, float(key) if is_integer else 0, key_of(key), key


def match_cells(
    cells: Sequence[object], names: Sequence[str], key: KeyFunction
) -> list[int | None]:
    """Return the index in `names` of each of `cells`, or None for a cell that has no match.

    A cell matches by its text, then by its `key`, then by its parsed value. A numeric cell has lost
    its spelling, so it matches nothing if two names, such as 1.1 and 1.10, have its value.
    """
    index_by_text: dict[object, int] = {name: index for index, name in enumerate(names)}
    if all(cell in index_by_text for cell in cells):
        return [index_by_text[cell] for cell in cells]
    index_by_key = {key(name): index for index, name in enumerate(names)}
    indices_by_value = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_value[parse_value(name)].append(index)

    def find_index(cell: object) -> int | None:
        """Return the index that `cell` matches by text or value; None if absent or ambiguous."""
        if cell in index_by_text:
            return index_by_text[cell]
        value_matches = indices_by_value.get(parse_value(cell), [])
        is_number = isinstance(cell, float) or (type(cell) is int and abs(cell) < 2**53)
        if is_number and len(value_matches) > 1:
            return None
        text_match = index_by_text.get(normalize_text(cell), index_by_key.get(key(cell)))
        if text_match is None and len(value_matches) == 1:
            return value_matches[0]
        return text_match

    return [find_index(cell) for cell in cells]
