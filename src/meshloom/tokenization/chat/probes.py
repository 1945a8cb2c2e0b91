"""Conversations whose texts are tags, which show where a template puts each text, and which it leaves out."""

from typing import Any

from meshloom.errors import InputError
from meshloom.readers.conversations import Conversation, Message
from meshloom.tokenization.chat.sandbox import OTHER_TEMPLATE, Renderer

_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters.


def tag(*numbers: int) -> str:
    """Of digits, which no template trims, escapes or changes the case of."""
    return f"73059{len(numbers)}" + "".join(f"{number:06}" for number in numbers)


def probe(*roles: str) -> Conversation:
    return Conversation([{"role": role, "content": tag(index)} for index, role in enumerate(roles)])


def tool_call_probe() -> Conversation:
    parameters = {"type": "object", "properties": {}, "required": []}
    tool = {"type": "function", "function": {"name": "f", "description": "f", "parameters": parameters}}
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    return Conversation([*probe("user").messages, answer], [tool])


def has_text(message: Message) -> bool:
    return bool(str(message.get("content") or "").strip())


def tools_left_out(what: str) -> InputError:
    return InputError(
        f"the chat template would leave out {what}. Remove tools from the data, or {OTHER_TEMPLATE}."
    )


def dropped_messages(
    renderer: Renderer, conversation: Conversation, *, add_generation_prompt: bool
) -> list[int]:
    """Those whose text the template leaves out. It is an error if it does so with anything about tools."""
    messages = [_tagged(message, index) for index, message in enumerate(conversation.messages)]
    tools = [_renamed(tool, tag(0, 0, number)) for number, tool in enumerate(conversation.tools or ())]
    tagged = Conversation(messages, tools or conversation.tools)
    text = renderer.render(tagged, add_generation_prompt=add_generation_prompt).text
    if any(tag(0, 0, number) not in text for number in range(len(tools))):
        raise tools_left_out("the list of tools")
    dropped = []
    for index, message in enumerate(messages):
        if any(tag(index, number) not in text for number in range(len(message.get("tool_calls") or ()))):
            raise tools_left_out(f"the tool call in turn {index + 1}")
        if message.get("content") == tag(index) and tag(index) not in text:
            if message["role"] == "tool":
                raise tools_left_out(f"the tool's result in turn {index + 1}")
            dropped.append(index)
    return dropped


def _tagged(message: Message, index: int) -> Message:
    tagged = dict(message)
    if has_text(message):
        tagged["content"] = tag(index)
    if calls := message.get("tool_calls"):
        tagged["tool_calls"] = [_renamed(call, tag(index, number)) for number, call in enumerate(calls)]
    return tagged


def _renamed(tool_or_call: dict[str, Any], name: str) -> dict[str, Any]:
    if "function" in tool_or_call:
        return tool_or_call | {"function": tool_or_call["function"] | {"name": name}}
    return tool_or_call | {"name": name}
