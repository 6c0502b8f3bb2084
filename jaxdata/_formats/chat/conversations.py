"""The shapes in which rows hold conversations."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxdata._base.values import Row

# In the order in which they are looked for.
SHAPES = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
)
FIELDS = (
    *dict.fromkeys(name for shape in SHAPES for name in shape),
    *("input", "history", "system", "tools", "chat_template_kwargs"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"},
    **{"function_call": "assistant", "observation": "tool", "function": "function"},
}


class Unusable(Exception):
    """The message goes on from the name of the row."""


@dataclass(frozen=True)
class Conversation:
    """It holds only JSON's types, so a template finds nothing in it to call."""

    messages: list[dict[str, Any]]
    # Whether each message is one to learn.
    learned: list[bool]
    variables: dict[str, Any]


def shape_in(names: Collection[str]) -> tuple[str, ...]:
    for shape in SHAPES:
        if all(name in names for name in shape):
            return shape
    mend = "Rename its fields."
    if "chosen" in names:
        new = "completion" if "prompt" in names else "messages"
        mend = (
            f"For preference pairs, take each side by itself, as in rename({{'chosen': {new!r}}}),"
            " and join the two with jd.zip."
        )
    raise Unusable(
        f"has {list(names)}, but chat needs `messages`, `conversations`, `prompt` and `completion`,"
        f" or `instruction` and `output`. {mend}"
    )


def conversation_of(given: Row) -> Conversation:
    row = {name: _plain(given[name]) for name in FIELDS if given.get(name) is not None}
    shape = shape_in([name for name, value in given.items() if value is not None])
    context: list[Any] = []
    if shape[0] == "prompt":
        context, turns = _prompt_and_completion(row)
    elif shape[0] == "instruction":
        asked = [_text(row, name) for name in ("instruction", "input") if row.get(name)]
        turns = [
            {"role": role, "content": content}
            for pair in [*_history(row), ("\n".join(asked), _text(row, shape[1]))]
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    else:
        turns = _turns(row, shape[0], None)
        if "prompt" in row and "completion" in row:
            context, rest = _prompt_and_completion(row)
            if (
                list(map(_message, context + rest))
                != list(map(_message, turns))[-len(context + rest) :]
            ):
                raise Unusable(f"has `{shape[0]}`, and a `completion` that differs. Drop one.")
            context, turns = turns[: len(turns) - len(rest)], rest
        elif isinstance(prompt := row.get("prompt"), list) and prompt != turns[: len(prompt)]:
            raise Unusable(
                f"has a `prompt` that its `{shape[0]}` don't begin with. Rename them to"
                " `completion`, or drop the prompt."
            )
    messages = [_message(turn) for turn in (*context, *turns)]
    learned = [False] * len(context) + list(map(_is_learned, messages[len(context) :]))
    if not any(learned):
        raise Unusable("has no assistant's turn to learn. Filter it out.")
    if learned[0] and not row.get("system"):
        raise Unusable("begins with the assistant, whom nothing has asked. Put a turn before it.")
    if row.get("system"):
        system = {"role": "system", "content": _text(row, "system")}
        if messages[0]["role"] != "system":
            messages, learned = [system, *messages], [False, *learned]
        elif messages[0].get("content") != system["content"]:
            raise Unusable("has a `system` field and another system turn. Drop one.")
    return Conversation(messages, learned, _variables(row))


def _prompt_and_completion(row: Row) -> tuple[list[Any], list[Any]]:
    """A side of a preference pair often says the prompt again."""
    context, turns = _turns(row, "prompt", "user"), _turns(row, "completion", "assistant")
    asked, said = (
        [(m["role"], m.get("content")) for m in map(_message, t)] for t in (context, turns)
    )
    for end in range(len(asked), len(said)) if asked else ():
        if said[end - len(asked) : end] == asked:
            return turns[:end], turns[end:]
    return context, turns


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise Unusable(f"holds {value!r:.60} in its conversation. Make it text with map.")


def _text(row: Row, name: str) -> str:
    if not isinstance(row[name], str):
        raise Unusable(f"has {row[name]!r:.60} as its `{name}`. Make it text.")
    return row[name]


def _history(row: Row) -> list[Any]:
    history = row.get("history") or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise Unusable(f"has the `history` {history!r:.60}. Make it a list of pairs of texts.")
    return history


def _turns(row: Row, name: str, role_of_text: str | None) -> list[Any]:
    turns = row[name]
    if role_of_text and isinstance(turns, str):
        return [{"role": role_of_text, "content": turns}]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Unusable(
            f"has {turns!r:.60} as its `{name}`. Make it a list such as"
            " [{'role': 'user', 'content': 'Hi'}, ...]."
        )
    return turns


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    # Arrow gives a turn every key that any turn has, as null.
    names = {"from": "role", "value": "content"}
    message = {names.get(name, name): each for name, each in turn.items() if each is not None}
    role, content = message.get("role"), message.get("content")
    known = _ROLES.get(re.sub(r"_\d+$", "", str(role).lower()))
    if known is None:
        raise Unusable(
            f"has a turn with the role {role!r}, so it isn't known whether to learn it. Use map to"
            " make it system, user, assistant or tool."
        )
    if isinstance(content, list):
        message["content"] = "".join(map(_part_text, content))
    elif not isinstance(content, str) and (content is not None or not message.get("tool_calls")):
        raise Unusable(f"has a turn whose content is {content!r:.60}. Make it text.")
    return message | {"role": known}


def _part_text(part: Any) -> str:
    if isinstance(part, dict) and part.get("type") == "text":
        for name in "text", "value":
            if isinstance(part.get(name), str):
                return part[name]
    raise Unusable(f"has the part {part!r:.60} in a turn, which isn't text. Convert it with map.")


def _is_learned(message: dict[str, Any]) -> bool:
    weight = message.get("loss_weight", message.get("weight", 1))
    if message["role"] == "assistant" and weight not in (0, 1):
        raise Unusable(f"has a turn of weight {weight!r:.60}, but a mask holds only 0 and 1.")
    return message["role"] == "assistant" and weight == 1


def _variables(row: Row) -> dict[str, Any]:
    tools, more = row.get("tools"), row.get("chat_template_kwargs") or {}
    try:
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools
    except ValueError:
        raise Unusable(f"has the `tools` {tools!r:.60}. Make them a list, or JSON.") from None
    if not isinstance(more, dict):
        raise Unusable(f"has the `chat_template_kwargs` {more!r:.60}. Make them a dict.")
    return {name: each for name, each in more.items() if each is not None} | {
        "tools": tools or None
    }
