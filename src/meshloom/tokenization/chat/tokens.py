"""The tokens that a chat template needs of a tokenizer, and a template for models that have none."""

import contextlib
import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import tokenizers

from meshloom.errors import InputError
from meshloom.tokenization.chat.probes import probe
from meshloom.tokenization.chat.sandbox import Renderer
from meshloom.tokenization.special_tokens import special_tokens_of
from meshloom.tokenization.tokenizer import Tokenizer

CHATML = r"""{%- set has_system = messages[0].role == 'system' %}
{%- if has_system or tools %}
    {{- '<|im_start|>system\n' }}
    {%- if has_system %}
        {{- messages[0].content + ('\n\n' if tools else '') }}
    {%- endif %}
    {%- if tools %}
        {{- 'You can call these tools:\n' }}
        {%- for tool in tools %}
            {{- tool | tojson + '\n' }}
        {%- endfor %}
        {{- 'To call one, put its "name" and "arguments" as JSON between <tool_call> and </tool_call>.' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if has_system else messages) %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {%- if message.content or not loop.first %}
            {{- '\n' }}
        {%- endif %}
        {{- '<tool_call>\n{"name": ' + function.name | tojson + ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
"""

_SPELT_AS_TOKEN = re.compile(
    r"""
    <[|\uff5c][^\s<>|\uff5c]+[|\uff5c]>   # <|im_start|>, also with DeepSeek's wide bars
    | <(?:start|end)_of_\w+>              # <start_of_turn>
    | <extra_id_\d+>
    | \[/?[A-Z][A-Z_]{2,}\]               # [INST] and [/INST]
    """,
    re.VERBOSE,
)
"""Tags such as <think> and <tool_call> stay text, as answers hold them and templates look for them there."""


def with_template_tokens(tokenizer: Tokenizer, sources: Mapping[str, str], *, add: bool) -> Tokenizer:
    """One whose control tokens include the special tokens that the templates write.

    An added token that they spell as a token becomes special, and keeps its id. With `add`, so do the other
    such spellings, and those that the vocabulary lacks go at its end, in alphabetical order.
    If that changes the control tokens, `text_counts` starts anew, as it must look for them.
    """
    written = "\n".join(text for source in sources.values() for text in _texts_of(source, tokenizer))
    markers = frozenset(marker for marker in tokenizer.stated.markers if marker not in written)
    spelt = set(_SPELT_AS_TOKEN.findall(written)) - special_tokens_of(tokenizer.backend).keys()
    added = {token.content: token for token in tokenizer.backend.get_added_tokens_decoder().values()}
    new = [added.get(token, token) for token in sorted(spelt) if add or token in added]
    if markers == tokenizer.stated.markers and not new:
        return tokenizer
    backend = tokenizer.backend
    if new:
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.add_special_tokens(new)
    stated = replace(tokenizer.stated, markers=markers)
    return Tokenizer(backend, name=tokenizer.name, stated=stated, conventions=tokenizer.conventions)


def stopping_at(tokenizer: Tokenizer, ids: Sequence[int]) -> Tokenizer:
    stop_ids = tuple(dict.fromkeys((*tokenizer.stop_ids, *ids)))
    if stop_ids == tokenizer.stop_ids:
        return tokenizer
    stated = replace(tokenizer.stated, stop_ids=stop_ids)
    changed = Tokenizer(
        tokenizer.backend, name=tokenizer.name, stated=stated, conventions=tokenizer.conventions
    )
    changed.text_counts = tokenizer.text_counts
    return changed


def _texts_of(source: str, tokenizer: Tokenizer) -> list[str]:
    """Its literal text, and some renderings, as it may put a token together from a role's name."""
    renderer = Renderer(source, tokenizer, date=datetime.date(2000, 1, 1), variables={})
    texts = list(renderer.literals)
    for conversation in (probe("user", "assistant"), probe("system", "user", "assistant")):
        with contextlib.suppress(InputError):
            texts.append(renderer.render(conversation).text)
    return texts
