"""Chat templates: a conversation's text, and where in it the assistant speaks."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from jaxdata._formats.chat.conversations import Conversation, Unusable

_BLOCK_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_MARK, _ANSWER = "\ufdd0jaxdata\ufdd0", "Qzjxanswer"
_MEND = (
    "Pass a template that writes each turn the same wherever it stands, or one that puts"
    " {% generation %} and {% endgeneration %} around what to learn."
)


class Template:
    """`named` has variables such as `eos_token`, and `specials` every special token's text.

    Without generation blocks, a turn runs from the prompt that would have asked for it to the
    end-of-turn token. A trial conversation shows what the template writes around an answer.
    """

    def __init__(self, source: str, named: Mapping[str, str], specials: Collection[str]) -> None:
        self._source, self._named = source, named
        self._has_blocks = bool(_BLOCK_TAG.search(re.sub(r"(?s)\{#.*?#\}", "", source)))
        # Some write a tool call only then. Any other might write the word None.
        self._tests_for_none = bool(re.search(r"content\W*is none", source))
        self._roles_written = {"user", "assistant"}
        trial = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
        try:
            text = self._text(trial, {})
        except Unusable:
            text = self._text(trial := [{"role": "system", "content": "Help."}, *trial], {})
        if text.count(_ANSWER) != 1:
            raise Unusable(f"comes out as {text!r:.200}, which doesn't have the answer once.")
        before, _, after = text.partition(_ANSWER)
        ends = [(after.index(each), -len(each)) for each in specials if each in after]
        self._closing = after[: min(ends)[0] - min(ends)[1]] if ends else after.rstrip() or after
        self._trailer, self._heading = after[len(self._closing) :], ""
        if self._has_blocks:
            # What comes between the block and the end-of-turn token, if that isn't in it.
            rest = self._text(trial, {}, mark=_MARK).partition(_ANSWER)[2].partition(_MARK)[0]
            outside = ends and len(rest) < len(self._closing)
            self._closing = self._closing[len(rest) :] if outside else ""
        else:
            prompt = self._text(trial[:-1], {}, prompt=True)
            if not before.startswith(prompt):
                raise Unusable(
                    f"begins {before!r:.200}, but its prompt alone is {prompt!r:.200}, so the"
                    f" assistant's tokens can't be told from the others. {_MEND}"
                )
            # A template that writes no prompt heads each answer all the same.
            if prompt == self._text(trial[:-1], {}):
                self._heading = before[len(prompt) :].rstrip(" ")

    def __call__(self, conversation: Conversation) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the ranges of it to learn."""
        if self._tests_for_none:
            filled = [{"content": None, **message} for message in conversation.messages]
            conversation = replace(conversation, messages=filled)
        messages, variables = conversation.messages, conversation.variables
        text = self._text(messages, variables)
        self._check_written(messages, variables, text)
        if self._has_blocks:
            return text, self._blocks(conversation, text)
        turns = [k for k, learned in enumerate(conversation.learned) if learned]
        return text, [self._turn(conversation, k, text) for k in turns]

    def _check_written(self, messages: list[Any], variables: Mapping[str, Any], text: str) -> None:
        """Templates pass over what they don't know, and the answers would still be learned."""

        def shows(k: int, **change: Any) -> bool:
            changed = [*messages[:k], messages[k] | change, *messages[k + 1 :]]
            with suppress(Unusable):
                return self._text(changed, variables) != text
            return True

        lost = ["tools"] * bool(variables["tools"] and "tools" not in self._source)
        for k, message in enumerate(messages):
            calls, other = message.get("tool_calls"), [{"function": {"name": _ANSWER}}]
            if calls and not shows(k, tool_calls=calls * 2) and not shows(k, tool_calls=other):
                lost.append("tool calls")
            if message["role"] not in self._roles_written:
                if shows(k, content=_ANSWER):
                    self._roles_written.add(message["role"])
                else:
                    lost.append(f"a turn of the role {message['role']!r}")
        if lost:
            raise Unusable(
                f"has {lost[0]}, which the template would leave out. Pass another template, or"
                " change the row with drop or map."
            )

    def _turn(self, conversation: Conversation, k: int, text: str) -> tuple[int, int]:
        messages, variables = conversation.messages, conversation.variables
        prompt = self._text(messages[:k], variables, prompt=True) + self._heading
        so_far = text if k + 1 == len(messages) else self._text(messages[: k + 1], variables)
        end = len(so_far) - len(self._trailer)
        through = so_far[:end]
        if not (
            so_far.endswith(self._trailer)
            and through.startswith(prompt)
            and text.startswith(through)
        ):
            raise Unusable(
                f"has a turn, number {k}, up to which the template writes other text than in the"
                f" whole conversation, so its tokens can't be told from the others. {_MEND}"
            )
        return len(prompt), end

    def _blocks(self, conversation: Conversation, text: str) -> list[tuple[int, int]]:
        parts = self._text(conversation.messages, conversation.variables, mark=_MARK).split(_MARK)
        if "".join(parts) != text or len(parts) % 2 == 0:
            raise Unusable("has generation blocks that the template changes after writing them.")
        edges, ranges = list(accumulate(map(len, parts))), []
        for start, end in zip(edges[::2], edges[1::2], strict=False):
            ranges.append((start, end + len(self._closing) * text.startswith(self._closing, end)))
        roles = (message["role"] for message in conversation.messages)
        kept = [
            is_it
            for is_it, role in zip(conversation.learned, roles, strict=True)
            if role == "assistant"
        ]
        if all(kept):
            return ranges
        if len(kept) != len(ranges):
            raise Unusable(
                f"has turns that aren't to be learned, but {len(ranges)} generation blocks for"
                f" {len(kept)} assistant's turns. Pass a template with one for each."
            )
        return [each for each, keep in zip(ranges, kept, strict=True) if keep]

    def _text(
        self,
        messages: Sequence[Any],
        variables: Mapping[str, Any],
        prompt: bool = False,
        mark: str = "",
    ) -> str:
        def generation(caller: Callable[[], str]) -> str:
            return mark + caller() + mark

        fixed = {"messages": messages, "add_generation_prompt": prompt, "generation": generation}
        try:
            template = _compiled(self._source)
            return template.render(
                {"tools": None, "documents": None, **self._named, **variables, **fixed}
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unusable(f"fails in the template: {type(error).__name__}: {error}") from error


@lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    """With the settings and the functions that templates written for transformers rely on."""
    import jinja2
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Undefined(jinja2.Undefined):
        def __str__(self) -> str:
            if self._undefined_name in ("bos_token", "eos_token"):
                refuse(f"the tokenizer names no {self._undefined_name}. Spell it in the template.")
            return ""

    class Sandbox(ImmutableSandboxedEnvironment):
        def unsafe_undefined(self, obj: Any, attribute: str) -> Any:
            raise jinja2.exceptions.SecurityError(f"a template may not use {attribute!r}.")

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols"],
        undefined=Undefined,
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = tojson, refuse
    # These, like transformers' strftime_now, would give other tokens each time.
    del environment.filters["random"], environment.globals["lipsum"]
    calls = _BLOCK_TAG.sub(
        lambda m: m[1] + ("endcall" if m[2] else "call generation()") + m[3], source
    )
    return environment.from_string(calls)
