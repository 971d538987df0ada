"""Tokenised texts, their vocabulary, and the two forms that networks take: bags and sequences."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_bio.errors import InputError

MAX_BYTES = 100_000_000
SPECIAL_TOKENS = ["<pad>", "<unknown>"]
"""The first two entries of every vocabulary."""
_UNKNOWN_INDEX = 1
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class Texts:
    """Tokenised texts. Text i is `lexicon[t] for t in tokens[offsets[i]:offsets[i + 1]]`."""

    lexicon: Sequence[str]
    tokens: Tensor
    offsets: Tensor
    longest: int = field(default=0, kw_only=True)
    """The length of the longest text. `to` computes it."""

    @classmethod
    def from_tokens(cls, texts: Iterable[Iterable[str]]) -> Self:
        """Index the tokens of `texts`, with a lexicon in order of first occurrence."""
        indices: dict[str, int] = defaultdict(count().__next__)
        arrays = [np.fromiter(map(indices.__getitem__, text), np.int32) for text in texts]
        tokens = torch.from_numpy(np.concatenate([np.empty(0, np.int32), *arrays]))
        offsets = torch.tensor([0, *map(len, arrays)]).cumsum(0)
        return cls(list(indices), tokens, offsets)

    def select_range(self, start: int, stop: int) -> Self:
        """Return the texts from index `start` up to, but excluding, `stop`."""
        offsets = self.offsets[start : stop + 1]
        return type(self)(self.lexicon, self.tokens[offsets[0] : offsets[-1]], offsets - offsets[0])

    def build_vocabulary(self, rows: Tensor, size: int | None = None) -> list[str]:
        """Return the special tokens and the most frequent ones of the texts `rows`, `size` in all.

        Ties are ordered alphabetically, since the lexicon's order depends on texts outside `rows`.
        """
        text_count = len(self.offsets) - 1
        is_selected = torch.zeros(text_count, dtype=torch.bool).index_fill_(0, rows, True)
        tokens = self.tokens.numpy()[is_selected.numpy().repeat(self.offsets.diff().numpy())]
        frequencies = zip(np.bincount(tokens).tolist(), self.lexicon, strict=False)
        ranked = sorted((-frequency, token) for frequency, token in frequencies if frequency)
        return (SPECIAL_TOKENS + [token for _, token in ranked])[:size]

    def map_to_vocabulary(self, vocabulary: list[str]) -> tuple[list[str], Tensor, Tensor]:
        """Return the `lexicon`, `tokens` and `offsets` of these texts in terms of `vocabulary`."""
        indices = {token: index for index, token in enumerate(vocabulary)}
        new_indices = [indices.get(token, _UNKNOWN_INDEX) for token in self.lexicon]
        return vocabulary, torch.tensor(new_indices, dtype=torch.int32)[self.tokens], self.offsets

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            tokens=self.tokens.to(device),
            offsets=self.offsets.to(device),
            longest=max(self.offsets.diff().tolist(), default=0),
        )

    def pad_batch(self, index: Tensor, limit: int = _NO_LIMIT) -> Tensor:
        """Return the last `limit` tokens of the texts `index` as (batch, steps), padded with 0."""
        stops = self.offsets[1:].index_select(0, index)
        starts = self.offsets.index_select(0, index).clamp_min_(stops - limit)
        # Reading the batch's lengths from a GPU would synchronise the host with it.
        lengths = (stops - starts).tolist() if index.is_cpu else [self.longest]
        steps = torch.arange(min(max([1, *lengths]), limit), device=index.device)
        positions = starts.unsqueeze(1) + steps
        if not len(self.tokens):
            return torch.zeros_like(positions)
        is_padding = positions >= stops.unsqueeze(1)
        tokens = self.tokens.index_select(0, positions.masked_fill_(is_padding, 0).flatten())
        return tokens.view_as(positions).masked_fill_(is_padding, 0).long()


@dataclass(frozen=True)
class Bags(Texts):
    """Texts as binary bags of words, (batch, vocabulary). A dense matrix would take gigabytes."""

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        bags = torch.zeros(len(index), len(self.lexicon), device=index.device)
        bags.scatter_(1, self.pad_batch(index), 1)
        bags[:, 0] = 0  # the padding token
        return bags

    def get_token_table(self) -> tuple[Tensor, Tensor, int]:
        return self.tokens, self.offsets, len(self.lexicon)


@dataclass(frozen=True)
class Sequences(Texts):
    """Texts as sequences, (batch, steps): the last `limit` tokens of each, padded with 0."""

    limit: int = _NO_LIMIT

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self.pad_batch(index, self.limit)


def read_text(path: Path) -> str:
    """Return the contents of the UTF-8 file `path` in Unicode's normal form NFC."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} has over {MAX_BYTES:,} bytes")
        return unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {error}") from error


def read_texts(source: object) -> tuple[list[str], list[object]]:
    """Return the texts in `source`, and a name for each: its file, its line number or its index.

    Args:
        source: A directory of .txt files, a file with one text to a line, a sequence of texts, or
            a DataFrame with one column or with a column "text".
    """
    if not isinstance(source, str | Path):
        texts = _convert_to_texts(source)
        return texts, list(range(len(texts)))
    path = Path(source)
    if path.is_dir():
        files = sorted(path.rglob("*.txt"))
        return [read_text(file) for file in files], [str(file) for file in files]
    numbered_lines = enumerate(read_text(path).split("\n"), 1)
    lines = {number: line for number, line in numbered_lines if line.strip()}
    return list(lines.values()), list(lines)


def _convert_to_texts(source: object) -> list[str]:
    """Return the normalised texts in `source`, a sequence or a DataFrame."""
    import pandas as pd  # scripts/gpu.py uses this module without pandas

    if isinstance(source, pd.DataFrame) and source.shape[1] != 1:
        if "text" not in source:
            raise InputError("there is no column 'text'")
        source = source["text"]
    cells = np.ravel(np.asarray(source, object))
    is_missing = pd.isna(cells)
    if is_missing.any():
        raise InputError(f"column 'text' has a missing value in row {is_missing.argmax()}")
    return [unicodedata.normalize("NFC", str(text)) for text in cells]
