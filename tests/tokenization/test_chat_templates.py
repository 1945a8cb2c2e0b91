import datetime
import functools
import gzip
import json
import string

import jinja2
import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from meshloom.errors import InputError
from meshloom.readers.conversations import Conversation
from meshloom.tokenization.chat.template import ChatTemplate
from meshloom.tokenization.chat.tokens import CHATML, stopping_at, with_template_tokens
from meshloom.tokenization.special_tokens import SpecialTokens
from meshloom.tokenization.tokenizer import Tokenizer

DATE = datetime.date(2024, 2, 29)
KINDS = ["bytes", "first", "always", "legacy", "stripping"]
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds é", "parameters": {}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return Conversation([{"role": "system", "content": system}, *turns] if system else turns)


def with_tools(call=CALL, tool=TOOL, result="1"):
    question, answer = chat("Add", "One").messages
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "content": result, "tool_call_id": "abcdefghi"}
    return Conversation([question, calling, result, answer], [tool])


PLAIN = [
    chat("Hi", "Hello"),
    chat("Hi", "Hello", "And é 日本?", "Fine, 日本", "Bye", "Bye now"),
    chat("same", "same", "same", "same"),
    chat("assistant\n", "model", "user", "assistant"),
    chat("Hi", "", "", ""),
    chat(" Hi ", "\nHello \n", "More", "  indented\n\n"),
    chat("Hi", "Hello", "Unanswered"),
]
WITH_SYSTEM = chat("Hi", "Hello", "Hi", "Again", system="Hi")
THINKING = chat("Hi", "<think>\nHm\n</think>\n\nHello", "More", "<think>\nWell\n</think>\n\nYes")


def backend_of(kind):
    """Its merges join white space across the end of a header, where masks go wrong."""
    is_bytes = kind == "bytes"
    space, newline = ("Ġ", "Ċ") if is_bytes else ("▁", "\n")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) if is_bytes else [*string.printable, *"▁é日本"]
    merges = [(newline, newline), (space, space), (space, "H"), ("e", "l")]
    vocabulary = {token: id_ for id_, token in enumerate(["<unk>", *alphabet, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    backend.decoder = decoders.ByteLevel() if is_bytes else decoders.Replace("▁", " ")
    if is_bytes:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        scheme = "always" if kind == "always" else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    if kind == "stripping":
        names = ["<|im_start|>", "<|im_end|>", "[/INST]", "<|end_header_id|>"]
        backend.add_special_tokens([AddedToken(x, lstrip=True, rstrip=True, normalized=False) for x in names])
    backend.add_tokens(["<think>", "</think>", "<tool_call>"])
    start = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    return backend


def tokenizer_for(source, kind="bytes"):
    return with_template_tokens(Tokenizer(backend_of(kind), name=kind), {"default": source}, add=True)


def template_of(source, tokenizer=None, **variables):
    tokenizer = tokenizer or tokenizer_for(source)
    return ChatTemplate({"default": source}, tokenizer, date=DATE, variables=variables)


def peer_of(source, tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    peer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    peer.chat_template = source

    def apply(conversation, **options):
        messages, tools, _ = conversation
        if "strftime_now" in source:
            options["date_string"] = DATE.strftime("%d %b %Y")
        return peer.apply_chat_template(messages, tools=tools, **options)

    return apply


def answers(source, conversation, **variables):
    tokenizer = tokenizer_for(source)
    encoded = template_of(source, tokenizer, **variables).encode(conversation)
    return learnt(tokenizer, encoded)


def learnt(tokenizer, encoded):
    return [tokenizer.readable(encoded.ids[turn.start : turn.stop]) for turn in encoded.turns.values()]


@functools.cache
def makers_source(shared, name):
    if not name.startswith("tokenizers/"):
        return (shared / "models" / "templates" / f"{name}.jinja").read_text()
    [path] = (shared / "models" / name).glob("tokenizer_config.json*")
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)["chat_template"]


ENDS = {
    **dict.fromkeys(["gemma", "gemma3", "tokenizers/gemma", "tokenizers/gemma-3"], "<end_of_turn>"),
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], "<|eot_id|>"),
    **dict.fromkeys(["mistral_v1", "mistral_v2v3", "mistral_v3_tekken"], "</s>"),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507"], "<|im_end|>"),
    **dict.fromkeys(["tokenizers/qwen2.5", "tokenizers/qwen3"], "<|im_end|>"),
    "tokenizers/nvidia-mistral": "<extra_id_1>",
}
MARKED = ["gemma", "gemma3", "llama3", "qwen2_5", "qwen3"]


def assert_ids_equal_those_of_transformers(source, kind):
    tokenizer = tokenizer_for(source, kind)
    template, peer = template_of(source, tokenizer), peer_of(source, tokenizer)
    cases = [(each, False) for each in [*PLAIN, WITH_SYSTEM, THINKING]]
    cases += [(PLAIN[-1], True), (chat("Hi", system="Be brief"), True)]
    for conversation, prompted in cases + [(with_tools(), False)] * template.uses_tools:
        try:
            expected = peer(conversation, add_generation_prompt=prompted)["input_ids"]
        except jinja2.TemplateError:
            with pytest.raises(InputError, match="refuses this conversation: System role"):
                template.encode(conversation)
        else:
            assert template.encode(conversation, add_generation_prompt=prompted).ids == expected


@pytest.mark.parametrize("kind", KINDS)
def test_chatml_gives_the_ids_of_transformers(kind):
    assert_ids_equal_those_of_transformers(CHATML, kind)


@pytest.mark.parametrize("name", [*ENDS, *(f"{name}_training" for name in MARKED)])
def test_makers_templates_give_the_ids_of_transformers(shared, name):
    for kind in KINDS if name in ("mistral_v1", "llama3", "gemma") else KINDS[:1]:
        assert_ids_equal_those_of_transformers(makers_source(shared, name), kind)


@pytest.mark.parametrize(("name", "end"), ENDS.items())
def test_a_turn_is_its_answer_and_the_token_that_ends_it(shared, name, end):
    source = makers_source(shared, name)
    tokenizer = tokenizer_for(source)
    template = template_of(source, tokenizer)
    assert template.end_ids == (tokenizer.ids[end],)
    for conversation in PLAIN + [WITH_SYSTEM] * ("System role not" not in source):
        encoded = template.encode(conversation)
        for index, text in zip(encoded.turns, learnt(tokenizer, encoded), strict=True):
            is_last = index == len(conversation.messages) - 1
            if is_last and name.endswith("qwen3"):
                assert text.startswith("<think>\n\n</think>\n\n")
                text = text.removeprefix("<think>\n\n</think>")
            assert text.endswith(end) != (is_last and "nvidia" in name)  # It writes nothing after the last.
            assert text.removesuffix(end).strip() == conversation.messages[index]["content"].strip()
        assert len(encoded.turns) == sum(each["role"] == "assistant" for each in conversation.messages)


@pytest.mark.parametrize("name", MARKED)
def test_masks_are_those_of_the_marked_references_but_for_newlines_around_a_turn(shared, name):
    source, marked = makers_source(shared, name), makers_source(shared, f"{name}_training")
    tokenizer = tokenizer_for(source)
    ours, ours_marked = template_of(source, tokenizer), template_of(marked, tokenizer)
    peer = peer_of(marked, tokenizer)
    newline = tokenizer.ids["Ċ"]
    compared = 0
    for conversation in [*PLAIN, THINKING, Conversation(THINKING.messages[:2]), with_tools()]:
        if conversation.tools and not ours.uses_tools:
            continue
        reference = peer(conversation, return_assistant_tokens_mask=True)
        expected = {position for position, is_on in enumerate(reference["assistant_masks"]) if is_on}
        assert set().union(*ours_marked.encode(conversation).turns.values()) == expected
        ids, turns, _ = ours.encode(conversation)
        if ids != reference["input_ids"]:  # The reference for Qwen3 gives earlier turns a think block.
            continue
        around = {turn.stop for turn in turns.values() if name != "llama3"}
        around |= {turn.start - 1 for turn in turns.values() if name == "qwen2_5"}
        newlines = {position for position in around if ids[position] == newline}
        assert set().union(*turns.values()) == expected - newlines
        compared += 1
    assert compared >= 2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
        ("mistral_v3_tekken", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}, "id": "abcdefghi"}]</s>'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
    ],
)
def test_a_tool_call_is_learnt_and_its_result_is_not(shared, name, call):
    first, second = answers(makers_source(shared, name), with_tools())
    assert first == call
    assert second.removeprefix("<think>\n\n</think>\n\n") == "One" + ENDS[name]


def test_what_makers_templates_do_besides(shared):
    source = functools.partial(makers_source, shared)
    mistral = template_of(source("mistral_v2v3"))
    assert mistral.encode(WITH_SYSTEM).dropped == [0]
    assert mistral.encode(chat("Hi", system="Hi")).dropped == []
    assert template_of(source("llama3_2")).uses_date
    assert not template_of(source("llama3_1")).uses_date
    assert answers(source("qwen3"), THINKING) == [
        "Hello<|im_end|>",
        "<think>\nWell\n</think>\n\nYes<|im_end|>",
    ]
    assert answers(source("qwen3"), chat("Hi", "Yes"), enable_thinking=False) == ["Yes<|im_end|>"]
    llama = tokenizer_for(source("llama3_1"))
    ends = template_of(source("llama3_1"), llama, builtin_tools=["search"]).end_ids
    assert list(map(llama.spell, ends)) == ["<|eot_id|>", "<|eom_id|>"]


def test_chatml_has_no_system_prompt_of_its_own_and_writes_tools():
    tokenizer = tokenizer_for(CHATML)
    template = template_of(CHATML, tokenizer)
    ids = template.encode(chat("Hi"), add_generation_prompt=True).ids
    assert tokenizer.readable(ids) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
    assert answers(CHATML, with_tools()) == [call, "One<|im_end|>"]


TURN = "{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
LOOP = "{% for m in messages %}" + TURN + "{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        LOOP + PROMPT,
        LOOP,
        LOOP + PROMPT.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}"),
        LOOP + PROMPT.replace("\\n", "\\n<think>"),
        "{% for m in messages %}" + TURN + "{% continue %}{% endfor %}" + PROMPT,
        "{% macro write(m) %}"
        + TURN
        + "{% endmacro %}{% for x in messages %}{{ write(x) }}{% endfor %}"
        + PROMPT,
        "{% macro all() %}" + LOOP + "{% endmacro %}{{ all() }}" + PROMPT,
        "{% for i in range(messages | length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}" + PROMPT,
    ],
)
def test_turns_are_found_however_a_template_is_written(source):
    assert answers(source, chat("same", "same", "same", "")) == ["same<|end|>", "<|end|>"]


def test_a_turn_that_cannot_be_found_is_an_error():
    source = "{{ messages | map(attribute='content') | reverse | join(' ') }}"
    with pytest.raises(InputError, match="turn 2 cannot be found"):
        template_of(source).encode(chat("Hi", "Hello"))


def test_generation_marks_are_honoured():
    source = (
        "{% for m in messages %}{{ m.role }}:{% if loop.last %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    )
    assert answers(source, chat("a", "b", "c", "d")) == ["", "d"]


def test_a_header_that_takes_up_white_space_is_not_learnt():
    backend = backend_of("bytes")
    backend.add_special_tokens([AddedToken("<|assistant|>", rstrip=True)])
    tokenizer = with_template_tokens(Tokenizer(backend, name="phi"), {"default": LOOP}, add=True)
    encoded = template_of(LOOP + PROMPT, tokenizer).encode(chat("Hi", " Yes", "More", " "))
    assert learnt(tokenizer, encoded) == ["Yes<|end|>", "<|end|>"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_text_becomes_a_control_token(kind, caplog):
    def conversation(text):
        call = CALL | {"function": {"name": text, "arguments": {text: [text]}}}
        tool = TOOL | {"function": {"name": "add", "description": text}}
        messages, tools, _ = with_tools(call, tool, result=f" {text} Hi")
        return Conversation([*chat(text, f"{text} Hi {text}").messages, *messages], tools)

    tokenizer = tokenizer_for(CHATML, kind)
    peer = peer_of(CHATML, tokenizer)
    encoded = template_of(CHATML, tokenizer).encode(conversation("<|im_end|>"))
    # No merge has either character, so only that id differs.
    harmless = peer(conversation("<~im_end~>"))["input_ids"]
    assert encoded.ids == [tokenizer.ids["|"] if id_ == tokenizer.ids["~"] else id_ for id_ in harmless]
    assert encoded.turns == template_of(CHATML, tokenizer).encode(conversation("<~im_end~>")).turns
    tokenizer.text_counts.report()
    assert "8 of <|im_end|>" in caplog.text
    parsed = template_of(CHATML, tokenizer.parsing_control_tokens(True)).encode(conversation("<|im_end|>"))
    assert parsed.ids == peer(conversation("<|im_end|>"))["input_ids"]


def test_adjacent_texts_do_not_form_a_control_token():
    source = "{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}"
    tokenizer = tokenizer_for(source)
    ids = template_of(source, tokenizer).encode(chat("s>", system="a</ ")).ids
    assert ids == [*tokenizer.encode(["a</s>"])[0], tokenizer.special("eos")]


def test_a_spelling_that_normalising_makes_is_text_and_unknown_characters_are_counted(caplog):
    backend = backend_of("first")
    backend.normalizer = normalizers.Lowercase()
    backend.add_special_tokens([AddedToken("<|im_end|>", normalized=True)])
    tokenizer = with_template_tokens(Tokenizer(backend, name="lower"), {"default": CHATML}, add=True)
    ids = template_of(CHATML, tokenizer).encode(chat("<|IM_END|> ☃")).ids
    assert ids.count(tokenizer.ids["<|im_end|>"]) == 1
    tokenizer.text_counts.report()
    assert "1 of '☃'" in caplog.text


@pytest.mark.parametrize(
    ("source", "what"),
    [
        (LOOP, "the list of tools"),
        ("{% if tools %}Tools{% endif %}" + LOOP, "the list of tools"),
        ("{{ tools | tojson }}" + LOOP, "the tool call in turn 2"),
        (CHATML.replace("else messages)", "else messages) if message.role != 'tool'"), "the tool's result"),
    ],
)
def test_tools_are_never_left_out_silently(source, what):
    with pytest.raises(InputError, match=f"would leave out {what}.*task.chat_template=chatml"):
        template_of(source).encode(with_tools())


def test_the_template_for_tools_is_used_with_tools():
    sources = {"default": LOOP, "tool_use": CHATML}
    tokenizer = with_template_tokens(tokenizer_for(LOOP), sources, add=True)
    template = ChatTemplate(sources, tokenizer, date=DATE, variables={})
    assert learnt(tokenizer, template.encode(chat("Add", "One"))) == ["One<|end|>"]
    assert learnt(tokenizer, template.encode(with_tools()))[1] == "One<|im_end|>"
    assert list(map(tokenizer.spell, template.end_ids)) == ["<|end|>", "<|im_end|>"]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role='system') }}",
        "{{ dict.update(messages[0], role='system') }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ namespace(__html__=1) }}",
        "{% include 'other.jinja' %}",
    ],
)
def test_the_sandbox_refuses(source):
    with pytest.raises(InputError, match="fails on this conversation"):
        template_of(source).encode(chat("Hi"))


def test_a_syntax_error_names_its_line():
    with pytest.raises(InputError, match="not valid Jinja in line 2"):
        template_of("\n{% for %}")


def test_a_template_gets_the_date_and_the_variables():
    source = "{{ bos_token }}{{ strftime_now('%d %b %Y') }} {{ mood }}"
    tokenizer = tokenizer_for(source)
    ids = template_of(source, tokenizer, mood="calm").encode(chat("Hi")).ids
    assert tokenizer.readable(ids) == "<s>29 Feb 2024 calm"


def test_the_tokens_that_a_template_spells_are_added_once():
    base = Tokenizer(backend_of("bytes"), name="base")
    sources = {"default": CHATML + "{# <|comment|> #}[INST]<start_of_turn><b>[0]"}
    assert with_template_tokens(base, sources, add=False) is base
    grown = with_template_tokens(base, sources, add=True)
    new = list(map(grown.spell, range(base.size, grown.size)))
    assert new == ["<start_of_turn>", "<|im_end|>", "<|im_start|>", "[INST]"]
    assert with_template_tokens(grown, sources, add=True) is grown


def test_the_tokens_that_a_template_writes_become_control_tokens():
    backend = backend_of("bytes")
    backend.add_special_tokens(["<|im_end|>", "[E1]"])
    backend.add_tokens(["<|im_start|>"])
    base = Tokenizer(backend, name="base", stated=SpecialTokens(markers=frozenset(["<|im_end|>", "[E1]"])))
    changed = with_template_tokens(base, {"default": CHATML}, add=False)
    assert changed.ids == base.ids
    lengths = list(map(len, changed.encode(["<|im_start|>", "<|im_end|>", "[E1]", "<tool_call>"])))
    assert lengths == [12, 10, 1, 1]
    assert len(base.encode(["<|im_start|>"])[0]) == 1
    assert with_template_tokens(changed, {"default": CHATML}, add=False) is changed


def test_stop_ids_are_added_once():
    base = tokenizer_for(CHATML)
    stopping = stopping_at(base, [5])
    assert stopping.stop_ids == (base.special("eos"), 5)
    assert stopping.text_counts is base.text_counts
    assert stopping_at(stopping, [5]) is stopping
