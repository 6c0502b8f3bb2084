"""tokenizer.json, from a file, a folder, the Hub or an object. For `tokenizers` 0.2x and 1.x."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from jaxdata._base.errors import DataError
from jaxdata._base.extras import extra
from jaxdata._formats.tokenizers.base import ChatSettings, Tokenizer, chat_settings_in

USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]")
_USUAL_STARTS = ("<|begin_of_text|>", "<s>", "<bos>", "<BOS>", "[BOS]")
_UNSPELLABLE = "jaxdata5f0c2e9b7a41d6386e1bc4d097a3f852"


class JsonTokenizer(Tokenizer):
    """`beside(name)` gives another of the model's files, or None."""

    def __init__(
        self, name: str, data: bytes, beside: Callable[[str], bytes | None], guess: bool = True
    ) -> None:
        self.name, self.file, self._data = name, ("tokenizer.json", data), data
        self._beside, self._guess = beside, guess
        try:
            ids = {piece: number for number, piece in self.pieces()}
            self.eos = self._named_end(ids, beside)
            usual = [piece for piece in self._special(self._parsed()) if piece in USUAL_ENDS]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise self._damaged(repr(error)) from None
        if self.eos is None and guess and len(usual) == 1:
            self.eos = ids[usual[0]]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: each for name, each in vars(self).items() if name not in ("_encoder", "_whole")
        }

    def pieces(self) -> Iterator[tuple[int, str]]:
        parsed = self._parsed()
        vocab = parsed["model"]["vocab"]
        if isinstance(vocab, dict):
            yield from ((int(number), piece) for piece, number in vocab.items())
        else:
            yield from ((number, piece) for number, (piece, _) in enumerate(vocab))
        yield from ((each["id"], each["content"]) for each in parsed.get("added_tokens") or ())

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._encoder(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._whole.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def specials(self) -> dict[int, str]:
        added = self._parsed().get("added_tokens") or ()
        return {t["id"]: t["content"] for t in added if t["special"] or t["id"] == self.eos}

    def chat_settings(self) -> ChatSettings:
        try:
            older = json.loads(self._beside("special_tokens_map.json") or "{}")
            config = json.loads(self._beside("tokenizer_config.json") or "{}")
            templates, named = chat_settings_in(older | config)
            if file := self._beside("chat_template.jinja"):
                templates["default"] = file.decode("utf-8-sig")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(repr(error)) from None
        usual = [piece for piece in self.specials.values() if piece in _USUAL_STARTS]
        if self._guess and len(usual) == 1 and "bos_token" not in config:
            named.setdefault("bos_token", usual[0])
        if self.eos in self.specials:
            named.setdefault("eos_token", self.specials[self.eos])
        return templates, named

    def encode_chat(self, text: str) -> list[int]:
        return self._whole.encode(text, add_special_tokens=False).ids

    def _parsed(self) -> Any:
        return json.loads(self._data)

    @staticmethod
    def _special(parsed: Any) -> list[str]:
        return [each["content"] for each in parsed.get("added_tokens") or () if each["special"]]

    @staticmethod
    def _named_end(ids: dict[str, int], beside: Callable[[str], bytes | None]) -> int | None:
        token = json.loads(beside("tokenizer_config.json") or "{}").get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        if token in ids:
            return ids[token]
        number = json.loads(beside("config.json") or "{}").get("eos_token_id")
        return number if isinstance(number, int) and number in ids.values() else None

    @cached_property
    def _encoder(self) -> Callable[[list[str]], Any]:
        engine = self._engine(self._for_text())
        if hasattr(engine, "encode_batch_fast"):
            engine.encode_special_tokens = True
            return lambda texts: engine.encode_batch_fast(texts, add_special_tokens=False)
        return lambda texts: engine.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True
        )

    @cached_property
    def _whole(self) -> Any:
        """With its special tokens."""
        parsed = self._parsed() | {"padding": None, "truncation": None}
        if "dropout" in parsed["model"]:
            parsed["model"]["dropout"] = None
        return self._engine(parsed)

    def _engine(self, parsed: Any) -> Any:
        library = extra("tokenizers", "tokenizers")
        try:
            engine = library.Tokenizer.from_str(json.dumps(parsed))
            return engine.compile() if hasattr(engine, "compile") else engine
        except Exception as error:  # It raises nothing narrower.
            raise self._damaged(str(error)) from None

    def _for_text(self) -> Any:
        """The file without what would pad, cut or vary a text, or find a special token in it.

        The library's own switch only hands such text to the model, whose vocabulary may have the
        token too, as T5's does. So each also gets a name that no text has.
        """
        parsed = self._parsed() | {"padding": None, "truncation": None}
        model, added = parsed["model"], parsed.get("added_tokens") or ()
        special = {each["content"] for each in added if each["special"] or each["id"] == self.eos}
        special = {piece for piece in special if len(piece) > 1} - {model.get("unk_token")}

        def renamed(piece: str) -> str:
            return _UNSPELLABLE + piece if piece in special else piece

        for each in added:
            each["content"] = renamed(each["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {renamed(piece): number for piece, number in model["vocab"].items()}
        else:
            model["vocab"] = [[renamed(piece), score] for piece, score in model["vocab"]]
        if "merges" in model:
            pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
            kept = (special.isdisjoint((*pair, "".join(pair))) for pair in pairs)
            model["merges"] = [m for m, keep in zip(model["merges"], kept, strict=True) if keep]
            model["dropout"] = None
        return parsed

    def _damaged(self, reason: str) -> DataError:
        return DataError(
            f"{self.name} isn't a tokenizer.json that can be read ({reason:.200}). Check the path,"
            " or fetch it and its model's config files again."
        )
