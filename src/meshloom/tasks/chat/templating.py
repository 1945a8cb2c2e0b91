"""What `chat` and `dpo` share: choosing a chat template, and putting conversations through it."""

import datetime
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, TypeVar

from meshloom import settings
from meshloom.errors import InputError, require
from meshloom.mesh import processes
from meshloom.models.config import Head
from meshloom.pretrained.kept_files import KeptFiles, chat_templates, find_chat_templates, with_chat_templates
from meshloom.readers.conversations import Conversation, with_system, with_system_merged
from meshloom.readers.text import read_lines
from meshloom.settings import DECIDED_ONCE, NOT_EXPORTED
from meshloom.storage.paths import locate
from meshloom.tasks.features import Features, Records
from meshloom.tokenization.chat.template import ChatTemplate, Encoded
from meshloom.tokenization.chat.tokens import CHATML, stopping_at, with_template_tokens
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class TemplateConfig:
    chat_template: Annotated[str | None, NOT_EXPORTED] = None
    """In place of the model's own: chatml, a Jinja file, or a model that has one."""
    system: str | None = None
    """For the conversations that have no system turn."""
    merge_system: bool = False
    """Whether the system turn's text goes into the first user's turn, for templates that have none."""
    template_variables: tuple[str, ...] = settings.words(())
    """Each is NAME=JSON, as in enable_thinking=false."""
    date: Annotated[str, DECIDED_ONCE, NOT_EXPORTED] = "auto"
    """For templates that write one. With "auto", the day on which the run began."""

    def __post_init__(self) -> None:
        _ = self.variables, self.day

    @property
    def variables(self) -> dict[str, Any]:
        try:
            return {
                name.strip(): json.loads(x) for name, x in (x.split("=", 1) for x in self.template_variables)
            }
        except ValueError:
            raise InputError(
                f"task.template_variables is {','.join(self.template_variables)!r}. "
                "Give each as NAME=JSON, as in enable_thinking=false."
            ) from None

    @property
    def day(self) -> datetime.date:
        try:
            return datetime.date.today() if self.date == "auto" else datetime.date.fromisoformat(self.date)
        except ValueError:
            raise InputError(f"task.date is {self.date!r}. Write it like 2025-07-26.") from None


T = TypeVar("T", bound=TemplateConfig)


class TemplatedFeatures(Features[T]):
    def starting_from(self, files: KeptFiles) -> Self:
        if self.config.chat_template:
            files = with_chat_templates(files, _named_templates(self.config.chat_template))
        return replace(self, kept_files=files)

    @property
    def adds_tokens(self) -> bool:
        return bool(self.config.chat_template)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        if not self.sources:
            return tokenizer
        tokenizer = with_template_tokens(tokenizer, self.sources, add=self.adds_tokens)
        return stopping_at(tokenizer, self.template(tokenizer).end_ids)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        if not self.sources:
            return self
        template = self.template(tokenizer)
        if not template.end_ids:
            log.warning(
                "The chat template ends a turn with no special token, so the model will not learn to stop. "
                "For one that does, add --set task.chat_template=chatml."
            )
        if not template.uses_date:
            return self
        return self.with_config(replace(self.config, date=processes.on_leader(self.config.day.isoformat)))

    @property
    def sources(self) -> dict[str, str]:
        return chat_templates(self.kept_files)

    def template(self, tokenizer: Tokenizer) -> ChatTemplate:
        require(
            self.sources,
            f"{tokenizer.name} has no chat template. To train with one, add --set task.chat_template=chatml, "
            "or name a Jinja file or a model there. To continue a text without one, use `meshloom generate`.",
        )
        return ChatTemplate(self.sources, tokenizer, date=self.config.day, variables=self.config.variables)

    def prepared(self, conversation: Conversation) -> Conversation:
        """With the system turn that the settings ask for."""
        if self.config.system is not None:
            conversation = with_system(conversation, self.config.system)
        return with_system_merged(conversation) if self.config.merge_system else conversation


def encode(
    template: ChatTemplate,
    conversation: Conversation,
    location: str,
    notes: Counter[str],
    *,
    as_prompt: bool = False,
) -> Encoded:
    try:
        encoded = template.encode(conversation, add_generation_prompt=as_prompt)
    except InputError as error:
        has_system = conversation.messages[0]["role"] == "system" and "system" in str(error).lower()
        advice = " To put the system turn into the user's, add --set task.merge_system=true." * has_system
        raise InputError(f"{location}: {error}{advice}") from None
    for role in {conversation.messages[index]["role"] for index in encoded.dropped}:
        advice = " (--set task.merge_system=true keeps it)" if role == "system" else ""
        notes[f"with a {role} turn that the template drops{advice}"] += 1
    return encoded


def message_texts(conversation: Conversation) -> Iterator[str]:
    """To train a tokenizer on."""
    return (f"{message['role']}\n{message.get('content') or ''}" for message in conversation.messages)


def _named_templates(name: str) -> dict[str, str]:
    if name.lower() == "chatml":
        return {"default": CHATML}
    path = locate(name)
    if path.is_file():
        require(
            path.stat().st_size <= _MAX_TEMPLATE_BYTES and path.suffix != ".json",
            f"{path}: this is no chat template. Name a Jinja file of at most 1 MB, or a model's folder.",
        )
        return {"default": "\n".join(line for _, line in read_lines(path))}
    advice = "Give chatml, a Jinja file, or a model that has a template."
    require(not name.endswith((".jinja", ".j2")), f"task.chat_template: there is no file {name}. {advice}")
    try:
        templates = chat_templates(find_chat_templates(name))
    except InputError as error:
        raise InputError(f"task.chat_template: {error} {advice}") from None
    require(templates, f"task.chat_template: {name} has no chat template. {advice}")
    return templates
