"""A chat template: a conversation's ids, and which of them are the assistant's."""

import contextlib
import datetime
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from meshloom.errors import InputError
from meshloom.readers.conversations import Conversation
from meshloom.tokenization.chat.encoder import Encoder, Tokens
from meshloom.tokenization.chat.probes import dropped_messages, probe, tag, tool_call_probe, tools_left_out
from meshloom.tokenization.chat.sandbox import OTHER_TEMPLATE, Renderer, Rendering, Span
from meshloom.tokenization.chat.turns import TurnFinder, marked_part
from meshloom.tokenization.tokenizer import Tokenizer


class Encoded(NamedTuple):
    ids: list[int]
    """Those of `apply_chat_template` in `transformers`."""
    turns: dict[int, range]
    """By the index of each assistant's message: its tokens, from after the header to the end token."""
    dropped: list[int]
    """The indices of the messages whose text the template left out altogether."""


class ChatTemplate:
    def __init__(
        self,
        sources: Mapping[str, str],
        tokenizer: Tokenizer,
        *,
        date: datetime.date,
        variables: Mapping[str, Any],
    ) -> None:
        """The `sources` are by name: "default", and perhaps "tool_use" for conversations that have tools."""
        self._renderers = {
            name: Renderer(source, tokenizer, date=date, variables=variables)
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        if "default" not in self._renderers:
            raise InputError(
                f"None of the chat templates is named default; there is {', '.join(sources) or 'none'}. "
                f"Give one that name, or {OTHER_TEMPLATE}."
            )
        self._finders = {name: TurnFinder(renderer) for name, renderer in self._renderers.items()}
        self._encoder = Encoder(tokenizer)
        self._parses_control_tokens = tokenizer.conventions.parse_control_tokens
        self.uses_date = any("strftime_now" in each.names for each in self._renderers.values())
        self.uses_tools = any("tools" in each.names for each in self._renderers.values())

    def encode(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> Encoded:
        """Its errors name no place, and are worded to follow one."""
        if conversation.tools and not self.uses_tools:
            raise tools_left_out("the list of tools")
        name = self._name_for(conversation)
        renderer = self._renderers[name]
        rendering = renderer.render(conversation, add_generation_prompt=add_generation_prompt)
        dropped = dropped_messages(renderer, conversation, add_generation_prompt=add_generation_prompt)
        tokens = self._tokens(renderer, conversation, rendering.text, add_generation_prompt)
        turns = {}
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                span = self._finders[name].find(conversation, rendering, index)
                turns[index] = self._turn(rendering, tokens, span, index)
        return Encoded(tokens.ids, turns, dropped)

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The control tokens that end an assistant's turn. A template of plain text has none."""
        probes = [probe("user", "assistant", "user", "assistant"), probe("user", "assistant")]
        found: list[int] = []
        for conversation in [*probes, tool_call_probe()] if self.uses_tools else probes:
            with contextlib.suppress(InputError):  # Real conversations will show what it refuses.
                closing = self._closing_ids(conversation)
                if set(found).isdisjoint(closing):
                    found += closing[-1:]
        return tuple(found)

    def _name_for(self, conversation: Conversation) -> str:
        return "tool_use" if conversation.tools is not None and "tool_use" in self._renderers else "default"

    def _tokens(
        self, renderer: Renderer, conversation: Conversation, text: str, add_generation_prompt: bool
    ) -> Tokens:
        if self._parses_control_tokens:
            return self._encoder.parse(text)
        disguised = Conversation(*self._encoder.disguised(tuple(conversation)))
        if disguised == conversation:
            return self._encoder.encode(text, text)
        disguised_text = renderer.render(disguised, add_generation_prompt=add_generation_prompt).text
        if len(disguised_text) != len(text):
            raise InputError(
                "a message spells a control token that the chat template acts on, so it cannot be kept as "
                "text. Remove it, or read such spellings as tokens with --set data.parse_control_tokens=true."
            )
        return self._encoder.encode(text, disguised_text)

    def _turn(self, rendering: Rendering, tokens: Tokens, span: Span, index: int) -> range:
        if any(block.stop > block.start for block in rendering.generated):
            return tokens.overlapping(marked_part(rendering, span, index))
        inside = self._after_header(tokens, span)
        ends = [position for position in inside if tokens.ids[position] in self.end_ids]
        if ends:
            return range(inside.start, ends[-1] + 1)
        following = self._following(rendering.text, tokens, span)
        if following is not None and tokens.ids[following] in self.end_ids:
            return range(inside.start, following + 1)
        return inside

    def _after_header(self, tokens: Tokens, span: Span) -> range:
        """A header's control token may have taken up the white space that starts the answer."""
        inside = tokens.overlapping(span)
        if inside and tokens.ids[inside.start] in self._encoder.control:
            start, stop = tokens.offsets[inside.start]
            is_header = (
                start < span.start and stop < span.stop and tokens.ids[inside.start] not in self.end_ids
            )
            return inside[1:] if is_header else inside
        return inside

    def _following(self, text: str, tokens: Tokens, span: Span) -> int | None:
        """The position of a control token that comes next, but for white space.

        Some templates end a turn only by starting the next.
        """
        start = len(text) - len(text[span.stop :].lstrip())
        positions = tokens.overlapping(Span(start, start + 1))
        return next((each for each in positions if tokens.ids[each] in self._encoder.control), None)

    def _closing_ids(self, conversation: Conversation) -> list[int]:
        """The control tokens after the answer in a probe's second turn."""
        name = self._name_for(conversation)
        rendering = self._renderers[name].render(conversation)
        span = self._finders[name].find(conversation, rendering, 1)
        tokens = self._encoder.parse(rendering.text)
        start = max(span.start, rendering.text.rfind(tag(1), *span))
        ids = [tokens.ids[position] for position in tokens.overlapping(Span(start, span.stop))]
        if closing := [id_ for id_ in ids if id_ in self._encoder.control]:
            return closing
        following = self._following(rendering.text, tokens, span)
        return [] if following is None else [tokens.ids[following]]
