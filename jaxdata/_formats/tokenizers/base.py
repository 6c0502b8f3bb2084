"""What every tokenizer does."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any

import numpy as np

from jaxdata._base.arguments import integer
from jaxdata._base.arrays import Array, Ints
from jaxdata._formats.tokens.manifest import Vocabulary

ChatSettings = tuple[dict[str, str], dict[str, str]]
"""Chat templates by name, and the special tokens that they know by name, such as `eos_token`."""


class Tokenizer(ABC):
    """Thread-safe and picklable. It adds no token, and never makes a special one from text."""

    name: str
    eos: int | None = None
    # A name and contents from which it can be made again.
    file: tuple[str, bytes] | None = None

    @abstractmethod
    def encode(self, texts: Sequence[str]) -> Sequence[Sequence[int]]: ...

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def text_of(self, ids: Sequence[int]) -> str:
        """An id that the tokenizer lacks shows as its number."""
        size = (self.vocabulary and self.vocabulary.size) or 0
        return "".join(
            self.decode(list(run)) if known else "".join(f"<{number}>" for number in run)
            for known, run in groupby(ids, lambda number: 0 <= number < size)
        )

    def pieces(self) -> Iterable[tuple[int, str]] | None:
        """Each id and what it stands for, if that is known."""
        return None

    @cached_property
    def specials(self) -> dict[int, str]:
        """How a chat template spells each special token."""
        return {} if self.eos is None else {self.eos: "<eos>"}

    def chat_settings(self) -> ChatSettings:
        return {}, {} if self.eos is None else {"eos_token": self.specials[self.eos]}

    def encode_chat(self, text: str) -> list[int]:
        """Unlike `encode`, this finds the special tokens that a text spells."""
        ids = {piece: number for number, piece in self.specials.items()}
        pattern = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        parts = re.split(f"({pattern})", text) if ids else [text]
        encoded = ([ids[part]] if k % 2 else self.encode([part])[0] for k, part in enumerate(parts))
        return list(map(int, chain.from_iterable(encoded)))

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        if (pieces := self.pieces()) is None:
            return None
        listed = sorted(set(pieces))
        digest = hashlib.sha256(json.dumps(listed, separators=(",", ":")).encode()).hexdigest()
        return Vocabulary(self.name, digest, listed[-1][0] + 1, self.file and self.file[0])

    def end_token(self, given: Any) -> int | None:
        """What an `eos` argument means. `...` stands for the tokenizer's own."""
        if given is not ...:
            return None if given is None else integer("eos", given, most=2**31 - 1)
        if self.eos is None:
            raise ValueError(
                f"The tokenizer {self.name!r} names no end token. Give its id as eos, or give eos"
                " as None for documents without one."
            )
        return self.eos

    def documents(self, texts: Sequence[str], eos: int | None) -> tuple[Array, Ints]:
        """The tokens of these texts end to end, and how many each has."""
        encoded = self.encode(texts)
        lengths = np.fromiter(map(len, encoded), np.int64, len(texts))
        tokens = np.fromiter(chain.from_iterable(encoded), np.int32, int(lengths.sum()))
        if eos is None:
            return tokens, lengths
        return np.insert(tokens, lengths.cumsum(), eos), lengths + 1


def chat_settings_in(config: dict[str, Any]) -> ChatSettings:
    """From what a tokenizer_config.json holds."""
    templates = config.get("chat_template") or {}
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    texts = {n: t.get("content") if isinstance(t, dict) else t for n, t in config.items()}
    named = {n: t for n, t in texts.items() if n.endswith("_token") and isinstance(t, str)}
    return {"default": templates} if isinstance(templates, str) else dict(templates), named
