"""What a check finds."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["skipped", "ok", "note", "failed"]
"""From the least to the most serious. A note is worth knowing, but is no fault."""


@dataclass(frozen=True)
class Finding:
    status: Status
    detail: str
    fix: str | None = None
    figures: dict[str, float] = field(default_factory=dict)
