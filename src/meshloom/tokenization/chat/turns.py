"""Where each of the assistant's turns is in a rendered conversation."""

import functools
import itertools
import os
from collections.abc import Sequence

from meshloom.errors import InputError
from meshloom.readers.conversations import Conversation
from meshloom.tokenization.chat.probes import has_text, probe, tag
from meshloom.tokenization.chat.sandbox import OTHER_TEMPLATE, Renderer, Rendering, Span


class TurnFinder:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def find(self, conversation: Conversation, rendering: Rendering, index: int) -> Span:
        """All that the template writes for an assistant's message, after its header."""
        span = self._from_loop(conversation, rendering, index)
        span = span or self._from_prefixes(conversation, rendering.text, index)
        if span is None:
            raise InputError(
                f"the assistant's answer in turn {index + 1} cannot be found in what the chat template "
                "writes. Have the template write each turn in one pass of a loop over the messages, "
                f"or {OTHER_TEMPLATE}."
            )
        return span

    def _from_loop(self, conversation: Conversation, rendering: Rendering, index: int) -> Span | None:
        span = _pass_of(rendering, index)
        if span is None:
            return None
        if span.start == span.stop and has_text(conversation.messages[index]):
            return None
        for header in self._headers:
            if rendering.text.startswith(header, *span):
                return Span(span.start + len(header), span.stop)
        return None

    def _from_prefixes(self, conversation: Conversation, text: str, index: int) -> Span | None:
        """For a template with no plain loop. It takes two renderings, which must both start the whole."""
        earlier = conversation._replace(messages=conversation.messages[:index])
        including = conversation._replace(messages=conversation.messages[: index + 1])
        prompt = self._renderer.render(earlier, add_generation_prompt=True).text
        answered = self._renderer.render(including).text
        if text.startswith(answered) and answered.startswith(prompt) and answered != prompt:
            return Span(len(prompt), len(answered))
        return None

    @functools.cached_property
    def _headers(self) -> Sequence[str]:
        """What may come before an answer, the longest first. None do if loops do not show the turns.

        A generation prompt may go on to an empty think block, which earlier turns lack.
        """
        try:
            rendering = self._renderer.render(probe("user", "assistant", "user", "assistant"))
            prompt = self._generation_prompt().lstrip()
        except InputError:
            return ()
        span = _pass_of(rendering, 1)
        turn = rendering.text[slice(*span)] if span else ""
        if tag(1) not in turn or tag(0) in turn or tag(2) in turn:
            return ()
        before, _, _ = turn.partition(tag(1))
        if not prompt:
            return [before.rstrip(" ")]  # A space belongs to the answer's first token.
        indent = before.removesuffix(before.lstrip())
        shared = _common_start(before.lstrip(), prompt)
        return [indent + prompt, indent + shared, indent + shared.rstrip()] if shared else ()

    def _generation_prompt(self) -> str:
        plain = self._renderer.render(probe("user"))
        prompted = self._renderer.render(probe("user"), add_generation_prompt=True)
        start = len(_common_start(plain.text, prompted.text))
        # Without the prompt some templates write an end token, which may begin as the prompt does.
        if user := _pass_of(prompted, 0):
            start = min(start, user.stop)
        return prompted.text[start:]


def marked_part(rendering: Rendering, turn: Span, index: int) -> Span:
    """What `{% generation %}` marks of a turn."""
    blocks = [each for each in rendering.generated if each.start < turn.stop and each.stop > turn.start]
    if any(first.stop < second.start for first, second in itertools.pairwise(blocks)):
        raise InputError(
            f"the chat template marks turn {index + 1} with several {{% generation %}} blocks that have text "
            "between them. Make them one block, or remove the marks."
        )
    return Span(blocks[0].start, blocks[-1].stop) if blocks else Span(turn.start, turn.start)


def _pass_of(rendering: Rendering, index: int) -> Span | None:
    """The one pass that wrote the message. Other loops only check the roles, or look for a system turn."""
    passes = rendering.passes.get(index, ())
    written = [span for span in passes if rendering.text[slice(*span)].strip()]
    if len(written) > 1 or not passes:
        return None
    return written[0] if written else passes[-1]


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071
