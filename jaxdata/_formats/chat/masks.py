"""From ranges of a text to a mask of its tokens, for tokenizers that give no offsets."""

from collections.abc import Sequence

import numpy as np

from jaxdata._base.arrays import Array
from jaxdata._formats.chat.conversations import Unusable
from jaxdata._formats.tokenizers.base import Tokenizer


def masked_tokens(
    tokenizer: Tokenizer, text: str, ranges: Sequence[tuple[int, int]]
) -> tuple[Array, Array]:
    """The tokens of the whole text, and a mask of those that have any of a range in them."""
    ids = tokenizer.encode_chat(text)
    mask = np.zeros(len(ids), bool)
    # No token reaches across a special one, so the text before it needn't be tokenized again.
    character = token = 0
    for start, end in ranges:
        if start < end:
            rest, after = text[character:], ids[token:]
            first, _ = _tokens_before(tokenizer, rest, after, start - character)
            last, clean = _tokens_before(tokenizer, rest, after, end - character)
            mask[token + first : token + last + (not clean)] = True
            special = tokenizer.specials.get(after[last - 1]) if clean and last else None
            if special and text.endswith(special, 0, end):
                character, token = end - len(special), token + last - 1
    return np.array(ids, np.int32), mask


def _tokens_before(tokenizer: Tokenizer, text: str, ids: list[int], cut: int) -> tuple[int, bool]:
    """How many tokens lie wholly before a character, and whether the next one begins there."""
    head = tokenizer.encode_chat(text[:cut]) if cut < len(text) else ids
    if ids[: len(head)] == head:
        return len(head), True
    same = next((k for k, (a, b) in enumerate(zip(head, ids, strict=False)) if a != b), len(ids))
    # What follows the cut has changed the tokens before it.
    start = max(same - 1, 0)
    try:
        wanted = tokenizer.decode(head[start:])
    except NotImplementedError:
        tail = tokenizer.encode_chat(text[cut:])
        if (count := len(ids) - len(tail)) >= same and ids[count:] == tail:
            return count, True
        if same == len(head) - 1:
            return same, False
        raise Unusable(
            f"has a turn that begins or ends near {text[max(cut - 20, 0) : cut + 20]!r}, where the"
            " tokenizer's function hides which tokens are whose. Pass the tokenizer itself."
        ) from None
    for count in range(min(same + len(wanted.encode()), len(ids)), same - 1, -1):
        if wanted.startswith(found := tokenizer.decode(ids[start:count])):
            return count, found == wanted
    return same, False
