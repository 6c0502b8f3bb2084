"""The step that makes rows of text into documents."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, Protocol

from jaxdata._base.arguments import field_names, nearest
from jaxdata._base.arrays import Array, Ints, edges_of
from jaxdata._base.errors import DataError
from jaxdata._base.values import Row, holds_numbers
from jaxdata._datasets.functions import Where, called
from jaxdata._datasets.recipe import Recipe
from jaxdata._formats.tokenizers.choosing import tokenizer_for


class Encoding(Protocol):
    """A step that makes documents from the `fields` of rows."""

    fields: tuple[str, ...]

    def check_fields(self, known: Collection[str]) -> None: ...

    def recipe(self, source: Recipe) -> Recipe: ...

    def __call__(self, rows: Sequence[Row], wheres: Sequence[Where]) -> list[Row]: ...


class Tokenizing:
    def __init__(self, tokenizer: Any, field: str, eos: Any) -> None:
        self.fields = field_names([field])
        self.field = field
        self.tokenizer = tokenizer_for(tokenizer)
        self.eos = self.tokenizer.end_token(eos)

    def check_fields(self, known: Collection[str]) -> None:
        if self.field not in known:
            raise ValueError(
                f"There is no field {self.field!r} to tokenize. The rows have {', '.join(known)}."
                " Name the one that has the text with field=."
            )

    def recipe(self, source: Recipe) -> Recipe:
        vocabulary = self.tokenizer.vocabulary
        arguments = vocabulary.sha256 if vocabulary else None, self.field, self.eos
        text = f".tokenize({self.tokenizer.name!r})"
        return Recipe(
            "tokenize", arguments, text, (source,), vocabulary=vocabulary, decoder=self.tokenizer
        )

    def __call__(self, rows: Sequence[Row], wheres: Sequence[Where]) -> list[Row]:
        texts = [self.text_of(row, where) for row, where in zip(rows, wheres, strict=True)]
        tokens, lengths = self.encode(texts, wheres)
        return [
            {**numbers_in(row), "tokens": tokens[a:b]}
            for row, (a, b) in zip(rows, pairwise(edges_of(lengths).tolist()), strict=True)
        ]

    def text_of(self, row: Row, where: Where) -> str:
        text = row.get(self.field)
        if isinstance(text, str):
            return text
        if self.field not in row:
            raise DataError(
                f"There is no field {self.field!r} to tokenize in {where()}, which has {list(row)}."
                f"{nearest(self.field, row)} Name the field that has the text."
            )
        raise DataError(
            f"The field {self.field!r} of {where()} is {text!r:.60}, which isn't text. Mend that"
            " row, or leave it out."
        )

    def encode(self, texts: Sequence[str], wheres: Sequence[Where]) -> tuple[Array, Ints]:
        """The tokens of these texts end to end, and how many each has."""
        try:
            return self.tokenizer.documents(texts, self.eos)
        except Exception as error:
            failure = error
        for text, where in zip(texts, wheres, strict=True):
            check_unicode(text, where)
            called("tokenize", self.tokenizer.documents, ([text], self.eos), where)
        raise failure


def check_unicode(text: str, where: Where) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"The text of {where()} has half a surrogate pair, {text[error.start]!r}, at character"
            f" {error.start:,}, so it isn't Unicode. Mend that row."
        ) from None


def numbers_in(row: Row) -> Row:
    kept = {n: numbers_in(v) if isinstance(v, dict) else v for n, v in row.items()}
    return {n: v for n, v in kept.items() if (v if isinstance(v, dict) else holds_numbers(v))}
