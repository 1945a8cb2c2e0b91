"""Templates that make one text of several columns, as in "{question}\\n{context}"."""

import logging
import re

from meshloom.readers.rows import Column, Row

log = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def template_columns(template: str | None) -> list[Column]:
    return [Column(f"field {name!r}", "", (), name) for name in _PLACEHOLDER.findall(template or "") if name]


def fill_template(template: str, row: Row, setting: str) -> str:
    def fill(placeholder: re.Match[str]) -> str:
        if placeholder[1] is None:  # A doubled brace.
            return placeholder[0][0]
        column = Column(f"field {placeholder[1]!r}", "", (), placeholder[1])
        if not row.has(column):
            columns = ", ".join(row.columns)
            raise row.error(f"the {setting} has {placeholder[0]}, but the columns are {columns}. Use those.")
        return row.text(column).strip()

    return _PLACEHOLDER.sub(fill, template)


def with_prompt(template: str | None, prompt: str) -> str:
    """A lone text fills a template that has one field."""
    fields = {name for name in _PLACEHOLDER.findall(template or "") if name}
    if len(fields) > 1:
        log.warning("The prompt is used as it is. Word it as the model's inputs were: %s", template)
    elif fields and template:
        return _PLACEHOLDER.sub(lambda match: prompt if match[1] else match[0][0], template)
    return prompt
