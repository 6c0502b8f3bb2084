"""Bytes, SentencePiece, RWKV World, tiktoken, and functions."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxdata._base.arrays import Array, Ints, first_misfit
from jaxdata._base.errors import DataError
from jaxdata._base.extras import extra
from jaxdata._base.values import numbers
from jaxdata._formats.tokenizers.base import ChatSettings, Tokenizer, chat_settings_in


class Bytes(Tokenizer):
    name, eos = "bytes", 256

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        return [text.encode() for text in texts]

    def documents(self, texts: Sequence[str], eos: int | None) -> tuple[Array, Ints]:
        encoded = self.encode(texts)
        lengths = np.fromiter(map(len, encoded), np.int64, len(texts))
        if eos is None:
            return np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32), lengths
        tokens = np.frombuffer(b"\0".join([*encoded, b""]), np.uint8).astype(np.int32)
        tokens[(lengths + 1).cumsum() - 1] = eos
        return tokens, lengths + 1

    def decode(self, ids: Sequence[int]) -> str:
        return _text(bytes([k]) if 0 <= k < 256 else _mark(k, self.eos) for k in ids)

    def pieces(self) -> list[tuple[int, str]]:
        return [(k, f"{k:02x}") for k in range(257)]


def _mark(number: int, eos: int | None) -> bytes:
    return b"<eos>" if number == eos else b"<%d>" % number


def _text(pieces: Iterator[bytes]) -> str:
    return b"".join(pieces).decode(errors="replace")


class SentencePiece(Tokenizer):
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.file = name, ("tokenizer.model", data)
        library = extra("sentencepiece", "sentencepiece")
        try:
            self._model = library.SentencePieceProcessor(model_proto=data or b"\xff")
        except (RuntimeError, OSError, ValueError):
            raise DataError(
                f"{name} isn't a tokenizer.json, a SentencePiece model or an RWKV vocabulary. Check"
                " the path, or fetch the file again."
            ) from None
        self.eos = self._model.eos_id() if self._model.eos_id() >= 0 else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._model.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        ended = len(ids) and ids[-1] == self.eos
        return self._model.decode(list(ids)) + (self._model.id_to_piece(self.eos) if ended else "")

    @cached_property
    def specials(self) -> dict[int, str]:
        return {number: piece for number, piece in self.pieces() if self._model.is_control(number)}

    def chat_settings(self) -> ChatSettings:
        ids = {"bos_token": self._model.bos_id(), "eos_token": self._model.eos_id()}
        return {}, {name: self.specials[k] for name, k in ids.items() if k in self.specials}

    def pieces(self) -> list[tuple[int, str]]:
        return [(k, self._model.id_to_piece(k)) for k in range(self._model.get_piece_size())]


class RwkvWorld(Tokenizer):
    """The longest piece wins. Its makers' reader runs each line of the file as code."""

    eos = 0

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.file = name, ("rwkv_vocab.txt", data)
        self._pieces: dict[int, bytes] = {}
        for number, line in enumerate(data.splitlines(), 1):
            try:
                if line.strip():
                    self._add(line.decode("utf-8-sig").strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise DataError(
                    f"{name}, line {number}: a line of an RWKV vocabulary has a new id, a quoted"
                    " piece, and that piece's length in bytes. Fetch the file again."
                ) from None
        self._ids = {piece: number for number, piece in self._pieces.items()}
        sizes = defaultdict(set)
        for piece in self._ids:
            sizes[piece[:2]].add(len(piece))
        self._sizes = {head: sorted(each | {1}, reverse=True) for head, each in sizes.items()}

    def _add(self, line: str) -> None:
        number, _, rest = line.partition(" ")
        literal, _, size = rest.rpartition(" ")
        piece = ast.literal_eval(literal)
        piece = piece.encode() if isinstance(piece, str) else piece
        if not isinstance(piece, bytes) or not 0 < len(piece) == int(size):
            raise ValueError
        if int(number) < 1 or self._pieces.setdefault(int(number), piece) is not piece:
            raise ValueError

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._longest_first(text.encode()) for text in texts]

    def _longest_first(self, data: bytes) -> list[int]:
        ids, at, find, sizes = [], 0, self._ids.get, self._sizes.get
        while at < len(data):
            for size in sizes(data[at : at + 2], (1,)):
                if number := find(piece := data[at : at + size]):
                    break
            else:
                raise DataError(f"{self.name} has no piece for the byte {data[at]:#x}.")
            ids.append(number)
            at += len(piece)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return _text(self._pieces.get(k) or _mark(k, self.eos) for k in ids)

    def pieces(self) -> list[tuple[int, str]]:
        return [(number, piece.hex()) for number, piece in self._pieces.items()]


class Tiktoken(Tokenizer):
    def __init__(self, encoding: Any) -> None:
        self.name, self._encoding = encoding.name, encoding
        self.eos = encoding.eot_token if "<|endoftext|>" in encoding.special_tokens_set else None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        for text in texts:
            text.encode()  # tiktoken would replace half a surrogate pair without a word.
        return [self._encoding.encode_ordinary(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode(ids)

    @cached_property
    def specials(self) -> dict[int, str]:
        return {self._encoding.encode_single_token(t): t for t in self._encoding.special_tokens_set}

    def pieces(self) -> Iterator[tuple[int, str]]:
        for number in range(self._encoding.n_vocab):
            with suppress(KeyError):
                yield number, self._encoding.decode_single_token_bytes(number).hex()


class Function(Tokenizer):
    def __init__(self, name: str, function: Callable[[str], Any], eos: int | None = None) -> None:
        self.name, self._function, self.eos = name, function, eos

    def encode(self, texts: Sequence[str]) -> list[Any]:
        return [self._checked(self._function(text)) for text in texts]

    def documents(self, texts: Sequence[str], eos: int | None) -> tuple[Array, Ints]:
        documents = self.encode(texts)
        if eos is not None:
            documents = [np.append(each[: _before_ends(each, eos)], eos) for each in documents]
        tokens = np.concatenate([np.empty(0, np.int32), *documents], dtype=np.int32)
        return tokens, np.fromiter(map(len, documents), np.int64, len(texts))

    def _checked(self, result: Any) -> Array:
        ids = numbers(list(result) if isinstance(result, bytes | range | Iterator) else result)
        if ids is None or ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise DataError(
                f"The tokenizer {self.name} returned {result!r:.60}. It must take one string, and"
                " return a flat list of ids."
            )
        if (misfit := first_misfit(ids, np.int32)) is not None:
            raise DataError(f"The tokenizer {self.name} returned {ids[misfit]:,}, past int32.")
        return ids.astype(np.int32)


class Transformers(Function):
    """One of transformers' tokenizers that has no tokenizer.json behind it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        plain = partial(self._encode, split_special_tokens=True)
        super().__init__(type(tokenizer).__name__, plain, tokenizer.eos_token_id)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    @cached_property
    def specials(self) -> dict[int, str]:
        tokenizer = self._tokenizer
        return dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))

    def chat_settings(self) -> ChatSettings:
        return chat_settings_in(config_of(self._tokenizer))

    def encode_chat(self, text: str) -> list[int]:
        return self._encode(text)


def config_of(tokenizer: Any) -> dict[str, Any]:
    """What the tokenizer_config.json of one of transformers' tokenizers would hold."""
    named = getattr(tokenizer, "special_tokens_map", {})
    return {**named, "chat_template": getattr(tokenizer, "chat_template", None)}


def _before_ends(ids: Array, eos: int) -> int:
    """A function may add the end token itself."""
    count = len(ids)
    while count and ids[count - 1] == eos:
        count -= 1
    return count
