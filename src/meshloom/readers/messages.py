"""Turns and tools, however a file spells them, in the form that `transformers` takes."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from meshloom.readers.cells import from_cell, is_empty
from meshloom.readers.rows import Row

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], "tool"),
}
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text")
_TEXT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking", "reasoning")
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_STARTS_AS_TURNS = re.compile(r"""\s*\[\s*\{\s*["']""")


def turns_in(value: Any) -> Sequence[Any] | None:
    """The turns of a value that may instead be one text."""
    if isinstance(value, Mapping):
        return [value]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, str) and _STARTS_AS_TURNS.match(value):
        turns = from_cell(value)
        if isinstance(turns, list) and all(map(_has_role, turns)) and any(map(_is_turn, turns)):
            return turns
    return None


def read_messages(row: Row, turns: Sequence[Any], role: str) -> list[Message]:
    return [_message(row, turn, f"turn {number} of the {role}") for number, turn in enumerate(turns, 1)]


def read_tools(row: Row, value: Any) -> list[dict[str, Any]] | None:
    tools = [] if is_empty(value) else _objects(row, value, "list of tools")
    return [_as_function(row, tool, "a tool") for tool in tools] or None


def check_order(row: Row, messages: Sequence[Message], role: str) -> None:
    if not messages:
        raise row.error(f"the {role} has no turns. Add some, or remove the record.")
    for index, message in enumerate(messages):
        if problem := _order_problem(messages[index - 1] if index else None, message):
            raise row.error(f"turn {index + 1} of the {role} {problem}")


def _order_problem(previous: Message | None, message: Message) -> str | None:
    role = message["role"]
    before = previous["role"] if previous else None
    if role == "system" and previous:
        return "is a system turn, which may only come first. Move it there, or make it part of a user's turn."
    if role == "tool":
        if previous and (before == "tool" or "tool_calls" in previous):
            return None
        return "is a tool's result, but no tool call comes before it. Add the call, or remove the result."
    if role == "assistant" and before in (None, "system"):
        return "is the assistant's, but the user has not spoken. Put a user's turn before it, or remove it."
    if role == before:
        return f"is the {role}'s, as is the one before it. Join the two, or add the turn between them."
    return None


def _has_role(turn: Any) -> bool:
    return isinstance(turn, Mapping) and any(str(key).lower() in _ROLE_KEYS for key in turn)


def _is_turn(turn: Mapping[Any, Any]) -> bool:
    """An answer may be other JSON with such keys, as [{"from": "Paris", "to": "Rome"}] is."""
    fields = {str(key).lower(): value for key, value in turn.items()}
    has_content = any(key in fields for key in (*_CONTENT_KEYS, "tool_calls"))
    return has_content and str(_first(fields, _ROLE_KEYS)).strip().lower() in _ROLES


def _message(row: Row, turn: Any, place: str) -> Message:
    if not _has_role(turn):
        raise row.error(f"{place} is {_shown(turn)}, which has no role. Write each turn as {_EXAMPLE}.")
    fields = {str(key).lower(): value for key, value in turn.items() if value is not None}
    speaker = str(_first(fields, _ROLE_KEYS)).strip().lower()
    if speaker not in _ROLES:
        raise row.error(
            f"{place} has the role {_shown(_first(fields, _ROLE_KEYS))}, which is unknown. "
            "Use system, user, assistant or tool."
        )
    if speaker == "function_call":
        fields["tool_calls"] = _first(fields, _CONTENT_KEYS)
        fields["content"] = ""
    role = _ROLES[speaker]
    calls = _tool_calls(row, fields, place)
    if calls and role != "assistant":
        raise row.error(f"{place} calls a tool, but is the {role}'s. Move the call to an assistant's turn.")
    if not calls and not any(str(key).lower() in _CONTENT_KEYS for key in turn):
        raise row.error(f"{place} has no content, only {_shown(list(turn))}. Write each turn as {_EXAMPLE}.")
    message: Message = {"role": role, "content": _content(row, _first(fields, _CONTENT_KEYS), role, place)}
    message |= {key: row.as_text(fields[key], f"{key} of {place}") for key in _TEXT_KEYS if key in fields}
    if calls:
        message["tool_calls"] = calls
    if not _is_trained(row, fields, place):
        message["weight"] = 0
    return message


def _first(fields: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def _content(row: Row, value: Any, role: str, place: str) -> str:
    if is_empty(value):
        return ""
    has_parts = isinstance(value, list | tuple) and all(map(_is_part, value))
    if role == "tool" and isinstance(value, Mapping | list | tuple) and not (value and has_parts):
        value = json.dumps(_as_json(row, value, f"content of {place}"), ensure_ascii=False)
    elif has_parts:
        return "".join(_part_text(row, part, place) for part in value)
    return row.as_text(value, f"content of {place}")


def _is_part(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, Mapping) and "type" in part)


def _part_text(row: Row, part: Any, place: str) -> str:
    if isinstance(part, str):
        return row.as_text(part, f"content of {place}")
    if part["type"] not in ("text", "input_text", "output_text"):
        raise row.error(f"{place} has a part of type {_shown(part['type'])}. Only text is read: remove it.")
    return row.as_text(part.get("text"), f"text of a part of {place}")


def _is_trained(row: Row, fields: Mapping[str, Any], place: str) -> bool:
    for key in ("weight", "train"):
        if fields.get(key, 1) not in (0, 1):
            raise row.error(
                f"{place} has {key} {_shown(fields[key])}. Make it 0 or false for no loss, or else 1 or true."
            )
    return bool(fields.get("weight", 1) and fields.get("train", 1))


def _tool_calls(row: Row, fields: Mapping[str, Any], place: str) -> list[dict[str, Any]]:
    value = _first(fields, ("tool_calls", "function_call"))
    if is_empty(value):
        return []
    calls = _objects(row, value, f"tool call of {place}")
    return [_with_arguments(row, _as_function(row, call, f"a call in {place}"), place) for call in calls]


def _with_arguments(row: Row, call: dict[str, Any], place: str) -> dict[str, Any]:
    stated = call["function"].get("arguments")
    arguments = {} if is_empty(stated) else from_cell(stated)
    if not isinstance(arguments, dict):
        raise row.error(f"the arguments of a call in {place} are {_shown(stated)}. Make them a JSON object.")
    arguments = _as_json(row, arguments, f"arguments of a call in {place}")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_function(row: Row, stated: dict[str, Any], what: str) -> dict[str, Any]:
    """ShareGPT gives a function bare, where templates expect OpenAI's wrapping."""
    if "function" not in stated:
        function = {key: value for key, value in stated.items() if key not in ("id", "type")}
        ids = {"id": stated["id"]} if "id" in stated else {}
        stated = {**ids, "type": "function", "function": function}
    if not isinstance(stated["function"], dict) or not isinstance(stated["function"].get("name"), str):
        raise row.error(f'{what} has no name: {_shown(stated["function"])}. Give its function a "name".')
    return stated


def _objects(row: Row, value: Any, role: str) -> list[dict[str, Any]]:
    """Of one object or a list, either of which may be JSON text. Only there is a null surely meant."""
    parsed = from_cell(value) if isinstance(value, str) else _without_nulls(value)
    objects = [from_cell(each) for each in parsed] if isinstance(parsed, list) else [parsed]
    if not all(isinstance(each, dict) for each in objects):
        raise row.error(f"the {role} is {_shown(value)}. Make it a JSON object, or a list of them.")
    return _as_json(row, objects, role)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_without_nulls(each) for each in value]
    return value


def _as_json(row: Row, value: Any, role: str) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise row.error(f"the {role} is not JSON: {error}. Write that value as text.") from None
    return json.loads(row.as_text(text, role))


def _shown(value: Any) -> str:
    return ascii(value)[:60]
