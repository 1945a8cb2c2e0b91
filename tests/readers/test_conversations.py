import json

import pyarrow as pa
import pytest

from meshloom.errors import InputError
from meshloom.readers.config import ReaderConfig
from meshloom.readers.conversations import (
    Conversation,
    columns_read,
    conversation_columns,
    preference_columns,
    read_conversation,
    read_preference,
    with_system,
    with_system_merged,
)
from meshloom.readers.rows import Row
from meshloom.readers.tables import TableFile


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


SYSTEM, USER = turn("system", "Be brief."), turn("user", "Hi")
GOOD, BAD = turn("assistant", "Hello"), turn("assistant", "Go away")
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def row(fields):
    return Row("data.jsonl:7", fields, tuple(fields))


def read(fields, *, answered=True, **settings):
    return read_conversation(row(fields), ReaderConfig(**settings), answered=answered)


def preference(fields, **settings):
    return read_preference(row(fields), ReaderConfig(**settings))


@pytest.mark.parametrize(
    ("fields", "prompt_length"),
    [
        ({"messages": [USER, GOOD]}, 0),
        ({"prompt": "Hi", "messages": [USER, GOOD]}, 0),
        ({"Messages": json.dumps([USER, GOOD])}, 0),
        ({"messages": str([USER, GOOD])}, 0),
        ({"messages": [turn("USER", [{"type": "text", "text": "H"}, "i"]), turn("Assistant", "Hello")]}, 0),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, 0),
        ({"instruction": "Hi", "input": "", "output": "Hello", "text": "Hi Hello", "system": None}, 1),
        ({"question": "Hi", "answer": "Hello"}, 1),
        ({"input": "Hi", "output": "Hello"}, 1),
        ({"prompt": [USER], "completion": [GOOD]}, 1),
        ({"messages": [USER], "response": "Hello"}, 1),
        ({"messages": None, "prompt": "Hi", "completion": "Hello"}, 1),
    ],
)
def test_each_form_gives_the_same_conversation(fields, prompt_length):
    assert read(fields) == Conversation([USER, GOOD], None, prompt_length)
    assert read(fields, answered=False) == Conversation([USER], None, 1)


def test_settings_name_the_columns():
    assert read({"a": "Hi", "b": "Hello"}, text_field="a", label_field="2").messages == [USER, GOOD]
    assert read({"log": [USER, GOOD]}, text_field="log").messages == [USER, GOOD]
    fields = {"a": "Hi", "b": "Hello", "c": "Go away"}
    assert preference(fields, text_field="a", label_field="b", pair_field="c").texts == tuple(fields.values())


def test_a_prompt_needs_no_answer():
    assert read({"text": "Hi"}, answered=False).messages == [USER]
    assert read({"messages": [USER]}).messages == [USER]
    assert read({"prompt": "Hi", "completion": None}).messages == [USER, turn("assistant", "")]


def test_another_column_does_not_stand_in_for_an_empty_one():
    assert read({"instruction": "", "source": "web", "output": "Hello"}).messages[0]["content"] == ""


def test_a_text_that_looks_like_json_stays_text():
    assert read({"prompt": "Hi", "completion": '[{"a": 1}]'}).messages[1]["content"] == '[{"a": 1}]'


def test_alpaca_has_an_input_a_system_prompt_and_a_history_that_is_learnt():
    fields = {"instruction": "Add", "input": "1 2", "output": 3, "system": "Be brief."}
    messages = [SYSTEM, USER, GOOD, turn("user", "Add\n\n1 2"), turn("assistant", "3")]
    assert read(fields | {"history": [["Hi", "Hello"]]}) == Conversation(messages, None, 2)


def test_the_answers_within_a_prompt_are_not_learnt():
    assert (
        read({"prompt": [USER, BAD, USER], "completion": "Hello", "system": "Be brief."}).prompt_length == 4
    )


def test_tools_are_the_same_from_openai_and_sharegpt():
    expected = [USER, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"sum": 1}'), GOOD]
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    openai = [USER, turn("assistant", None, tool_calls=[call]), turn("tool", {"sum": 1}), GOOD]
    spoken = {"human": "Hi", "function_call": json.dumps(CALL["function"]), "observation": '{"sum": 1}'}
    sharegpt = [{"from": speaker, "value": text} for speaker, text in (spoken | {"gpt": "Hello"}).items()]
    assert read({"messages": openai, "tools": [TOOL]}) == Conversation(expected, [TOOL])
    assert read({"conversations": sharegpt, "tools": json.dumps([FUNCTION])}) == Conversation(
        expected, [TOOL]
    )
    assert read({"messages": [USER], "tools": "[]"}).tools is None


def test_the_nulls_that_arrow_adds_are_dropped():
    other = {"type": "function", "function": {"name": "negate", "arguments": {"b": 2}}}
    messages = [USER, turn("assistant", "", tool_calls=[CALL, other]), turn("tool", "1", name="add"), GOOD]
    [fields] = pa.Table.from_pylist([{"messages": messages}]).to_pylist()
    assert read(fields).messages == messages


def test_a_null_in_json_text_is_kept():
    call = {"function": {"name": "add", "arguments": '{"a": null}'}}
    _, answer = read({"messages": [USER, turn("assistant", "", tool_calls=[call])]}).messages
    assert answer["tool_calls"][0]["function"]["arguments"] == {"a": None}


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_may_be_marked_to_carry_no_loss(mark):
    messages = read({"messages": [USER, BAD | mark, USER, GOOD | {"weight": 1}]}).messages
    assert messages == [USER, BAD | {"weight": 0}, USER, GOOD]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([USER, SYSTEM], "turn 2 .* may only come first"),
        ([USER, GOOD, USER, USER], "turn 4 .* is the user's, as is the one before"),
        ([USER, GOOD, BAD], "turn 3 .* is the assistant's, as is the one before"),
        ([SYSTEM, GOOD], "turn 2 .* the user has not spoken"),
        ([USER, GOOD, turn("tool", "1")], "turn 3 .* no tool call comes before"),
        ([turn("narrator", "Hi")], "turn 1 .* 'narrator', which is unknown"),
        (["Hi"], "turn 1 .* has no role"),
        ([{"role": "user", "body": "Hi"}], "turn 1 .* has no content"),
        ([turn("user", {"a": 1})], "content of turn 1 .* Make it text"),
        ([turn("user", [{"type": "image_url"}])], "turn 1 .* 'image_url'. Only text"),
        ([turn("user", "\ud83d")], "half of a surrogate pair"),
        ([USER, turn("gpt", "", tool_calls=[{"name": "f", "arguments": '{"a": "\\ud83d"}'}])], "surrogate"),
        ([USER, turn("gpt", "", tool_calls=[{"name": "f", "arguments": "{a"}])], "Make them a JSON object"),
        ([USER, turn("gpt", "", tool_calls=[{"arguments": {}}])], "turn 2 .* has no name"),
        ([USER, GOOD | {"weight": 0.5}], "turn 2 .* has weight 0.5"),
        ([], "has no turns"),
        ('[{"role": "user", ', "not a list of turns"),
    ],
)
def test_a_fault_is_named_with_its_place(messages, problem):
    with pytest.raises(InputError, match=f"^data.jsonl:7: .*{problem}"):
        read({"messages": messages})


@pytest.mark.parametrize(
    ("fields", "is_plain"),
    [
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}, True),
        ({"instruction": "Hi", "input": "", "output": "Hey", "chosen": "Hello", "rejected": "Go away"}, True),
        ({"question": "Hi", "chosen": "Hello", "rejected": "Go away"}, True),
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}, False),
        ({"conversations": [USER], "chosen": GOOD, "rejected": BAD}, False),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, False),
        ({"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}, False),
        ({"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]}, False),
        (
            {
                "chosen": "\n\nHuman: Hi\n\nAssistant: Hello",
                "rejected": "\n\nHuman: Hi\n\nAssistant: Go away",
            },
            False,
        ),
    ],
)
def test_each_form_gives_the_same_preference(fields, is_plain):
    texts = ("Hi", "Hello", "Go away") if is_plain else None
    assert preference(fields) == (([USER, GOOD], None, 1), ([USER, BAD], None, 1), texts)
    assert preference(fields | {"system": "Be brief."}).rejected == ([SYSTEM, USER, BAD], None, 2)


def test_an_implicit_prompt_ends_before_the_answers():
    start = [USER, GOOD, USER]
    assert preference({"chosen": [*start, GOOD], "rejected": [*start, BAD]}).chosen.prompt_length == 3
    assert preference({"chosen": [*start, GOOD], "rejected": [*start, GOOD]}).chosen.prompt_length == 3
    with pytest.raises(InputError, match="first differ in turn 1"):
        preference({"chosen": [USER, GOOD], "rejected": [turn("user", "Hey"), BAD]})
    with pytest.raises(InputError, match="no column for the prompt"):
        preference({"chosen": "Hello", "rejected": "Go away"})


def test_a_system_turn_is_added_or_merged():
    added = with_system(Conversation([USER, GOOD], None, 1), "Be brief.")
    assert added == Conversation([SYSTEM, USER, GOOD], None, 2)
    assert with_system(added, "Other") == added
    assert with_system_merged(added) == Conversation([turn("user", "Be brief.\n\nHi"), GOOD], None, 1)


def test_the_columns_that_are_read_are_known():
    def names(fields, *, preference):
        columns = columns_read(row(fields), ReaderConfig(), preference=preference)
        return {row(fields).find(column) for column in columns}

    alpaca = dict.fromkeys(["instruction", "input", "output", "chosen", "rejected"], "Hi")
    assert names(alpaca, preference=False) == {"instruction", "input", "output"}
    assert names(alpaca, preference=True) == {"instruction", "input", "chosen", "rejected"}
    assert names({"messages": [USER, GOOD], "answer": "Hello"}, preference=False) == {"messages"}
    for columns in (conversation_columns(ReaderConfig()), preference_columns(ReaderConfig())):
        assert len({column.role for column in columns}) == len(columns)


def test_real_data_is_read(shared):
    config = ReaderConfig()
    for path in [*(shared / "chat").iterdir(), *(shared / "alpaca").iterdir()]:
        for each in TableFile(path, config).rows():
            assert read_conversation(each, config, answered=True).messages[-1]["role"] == "assistant"
    for path in (shared / "preference").iterdir():
        for each in TableFile(path, config).rows():
            chosen, rejected, _ = read_preference(each, config)
            assert chosen.prompt_length == len(rejected.messages) - 1
