"""Conversations and preferences from a table's rows: messages, ShareGPT, Alpaca, or prompts with answers."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from meshloom.readers.cells import from_cell, is_empty
from meshloom.readers.config import ReaderConfig
from meshloom.readers.messages import Message as Message
from meshloom.readers.messages import check_order, read_messages, read_tools, turns_in
from meshloom.readers.rows import Column, Row, plain

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "input", "question", "query", "source", "text")
_COMPLETIONS = ("completion", "output", "target", "response", "answer")
_SYSTEMS = ("system", "system_prompt", "system_message")
_INPUTS = ("input", "context")
_TRANSCRIPT_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_length: int = 0
    """The leading messages that were given as a prompt, and so carry no loss."""


class Preference(NamedTuple):
    chosen: Conversation
    rejected: Conversation
    texts: tuple[str, str, str] | None
    """The prompt, the chosen answer and the rejected one, if all three were plain strings."""


def conversation_columns(config: ReaderConfig) -> list[Column]:
    usual = (*_CONVERSATIONS, "instruction", *_PROMPTS)
    return [config.text_column("conversation or prompt", usual), completion_column(config)]


def preference_columns(config: ReaderConfig) -> list[Column]:
    return [
        config.text_column("prompt", (*_PROMPTS, "instruction", *_CONVERSATIONS)),
        config.label_column("chosen answer", ("chosen", "chosen_response", "response_chosen", "preferred")),
        config.pair_column("rejected answer", ("rejected", "rejected_response", "response_rejected")),
    ]


def columns_read(row: Row, config: ReaderConfig, *, preference: bool) -> list[Column]:
    row = row.by_itself
    prompt = _prompt_column(row, config, preference=preference)
    columns = [prompt, *_columns_beside(row, prompt).values()]
    if preference:
        columns += preference_columns(config)[1:]
    elif row.has(prompt) and not _is_whole(row, config, prompt, _prompt(row, prompt)):
        columns.append(completion_column(config))
    return list(filter(row.has, columns))


def read_conversation(row: Row, config: ReaderConfig, *, answered: bool) -> Conversation:
    """Unless it is to be `answered`, only its prompt."""
    row = row.by_itself
    column = _prompt_column(row, config, preference=False)
    messages = _prompt(row, column)
    is_whole = _is_whole(row, config, column, messages)
    # As in LLaMA-Factory, the answers in an instruction's history are learnt too.
    prompt_length = 0 if is_whole else len(messages) if _turns(row, column) else 1
    if answered and not is_whole:
        messages += _answer(row, completion_column(config))
    check_order(row, messages, "conversation")
    if not answered:
        if messages[-1]["role"] == "assistant":
            messages.pop()
        prompt_length = len(messages)
    return _conversation(row, column, messages, prompt_length)


def read_preference(row: Row, config: ReaderConfig) -> Preference:
    row = row.by_itself
    column = _prompt_column(row, config, preference=True)
    _, *answers = preference_columns(config)
    chosen, rejected = (_with_prompt(row, column, answer) for answer in answers)
    length = _shared_length(row, chosen, rejected)
    is_plain = row.has(column) and not any(_turns(row, each) for each in (column, *answers))
    texts = None
    if is_plain and len(chosen) == len(rejected) == 2:
        texts = (chosen[0]["content"], chosen[1]["content"], rejected[1]["content"])
    return Preference(
        _conversation(row, column, chosen, length), _conversation(row, column, rejected, length), texts
    )


def with_system(conversation: Conversation, text: str) -> Conversation:
    """One that has a system turn keeps its own."""
    messages, tools, length = conversation
    if messages and messages[0]["role"] == "system":
        return conversation
    return Conversation([{"role": "system", "content": text}, *messages], tools, length + 1 if length else 0)


def with_system_merged(conversation: Conversation) -> Conversation:
    """For templates that have no system turn: its text goes before that of the first user's turn."""
    messages, tools, length = conversation
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return conversation
    system, user, *rest = messages
    merged = user | {"content": _paragraphs(system["content"], user["content"])}
    return Conversation([merged, *rest], tools, max(length - 1, 0))


def completion_column(config: ReaderConfig) -> Column:
    return config.label_column("completion", _COMPLETIONS)


def _prompt_column(row: Row, config: ReaderConfig, *, preference: bool) -> Column:
    """Many tables have a record in several forms, so these are tried in order."""
    usual = preference_columns(config)[0] if preference else conversation_columns(config)[0]
    if config.text_field:
        return usual
    forms = [("prompt",), ("instruction",), _PROMPTS]
    forms.insert(2 if preference else 0, _CONVERSATIONS)
    present = [column for names in forms if row.has(column := usual._replace(usual=names))]
    filled = (column for column in present if row.get(column) is not None)
    return next(filled, present[0] if present else usual)


def _is_called(row: Row, column: Column, names: Sequence[str]) -> bool:
    return plain(row.find(column) or "") in names


def _columns_beside(row: Row, prompt: Column) -> dict[str, Column]:
    """By role, those that have no setting, and are read if they are there."""
    usual = {"system prompt": _SYSTEMS, "tools": ("tools", "functions"), "history": ("history",)}
    if _is_called(row, prompt, ["instruction"]):
        usual["input"] = _INPUTS
    columns = {}
    for role, names in usual.items():
        column = Column(role, prompt.setting, names)
        if found := [name for name in row.matching(column) if name != row.find(prompt)]:
            columns[role] = column._replace(named=found[0])
    return columns


def _turns(row: Row, column: Column) -> Sequence[Any] | None:
    return turns_in(row.get(column))


def _prompt(row: Row, column: Column) -> list[Message]:
    if (turns := _turns(row, column)) is not None:
        return read_messages(row, turns, "conversation")
    if _is_called(row, column, _CONVERSATIONS):
        raise row.error(
            f"the conversation is {row.get(column)!a:.60}, which is not a list of turns. "
            'Write it in JSON, as [{"role": "user", "content": "Hello"}, ...].'
        )
    beside = _columns_beside(row, column)
    text = _paragraphs(row.text(column), row.text(beside["input"]) if "input" in beside else "")
    history = _history(row, row.get(beside["history"])) if "history" in beside else []
    return [*history, {"role": "user", "content": text}]


def _history(row: Row, value: Any) -> list[Message]:
    pairs = [] if is_empty(value) else from_cell(value)
    if not isinstance(pairs, list) or not all(isinstance(x, list | tuple) and len(x) == 2 for x in pairs):
        raise row.error(f'the history is {value!a:.60}. Make it a list of pairs, as [["Hi", "Hello"]].')
    return [
        {"role": role, "content": row.as_text(text, "history")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _answer(row: Row, column: Column) -> list[Message]:
    if turns := _turns(row, column):
        return read_messages(row, turns, column.role)
    return [{"role": "assistant", "content": row.text(column) if turns is None else ""}]


def _is_whole(row: Row, config: ReaderConfig, column: Column, messages: Sequence[Message]) -> bool:
    """Whether these messages are all of the conversation, and no completion follows them."""
    if _turns(row, column) is None or config.label_field:
        return False
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    if is_answered and not _is_called(row, column, ["prompt"]):
        return True
    return not row.has(completion_column(config))


def _with_prompt(row: Row, prompt: Column, answer: Column) -> list[Message]:
    """An answer as a whole conversation, which it may be already."""
    messages = _answer(row, answer)
    if messages[0]["role"] != "assistant":
        given = _prompt(row, prompt) if row.has(prompt) and _turns(row, prompt) else []
        messages = messages if messages[0] in given else given + messages
    elif not row.has(prompt) and _TRANSCRIPT_SPEAKER.match(messages[0]["content"]):
        messages = _transcript(messages[0]["content"])
    else:
        messages = _prompt(row, prompt) + messages
    check_order(row, messages, f"conversation with the {answer.role}")
    return messages


def _transcript(text: str) -> list[Message]:
    """In the form of Anthropic's HH-RLHF."""
    _, *parts = _TRANSCRIPT_SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": content}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def _shared_length(row: Row, chosen: Sequence[Message], rejected: Sequence[Message]) -> int:
    """The prompt ends before the last assistant's turn that both reach by the same turns."""
    length = None
    for index, (first, second) in enumerate(zip(chosen, rejected, strict=False)):
        if first["role"] == second["role"] == "assistant":
            length = index
        if first == second:
            continue
        if length != index:
            raise row.error(
                f"the chosen and rejected conversations first differ in turn {index + 1}, which is not "
                "the assistant's in both. Give them the same prompt."
            )
        break
    if length is None:
        raise row.error("the chosen or the rejected conversation has no assistant's turn. Add the answer.")
    return length


def _conversation(row: Row, prompt: Column, messages: list[Message], prompt_length: int) -> Conversation:
    beside = _columns_beside(row, prompt)
    tools = read_tools(row, row.get(beside["tools"])) if "tools" in beside else None
    system = row.text(beside["system prompt"]) if "system prompt" in beside else ""
    conversation = Conversation(messages, tools, prompt_length)
    return with_system(conversation, system) if system.strip() else conversation


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
