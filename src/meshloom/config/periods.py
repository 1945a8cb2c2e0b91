"""Settings that are steps or time: `500`, `10m`, `1h30m`, and lists of steps such as `7,120-130`."""

import re
import time
from dataclasses import dataclass

from meshloom.errors import InputError, require

MAX_STEPS = 2**31 - 2
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|d)(?:ec|in|ay|our|r)?s? ?"


@dataclass(frozen=True)
class Period:
    """A number of steps, or a time. With neither, it never passes."""

    steps: int | None = None
    seconds: float | None = None

    def has_passed(self, *, since: float) -> bool:
        """Whether it is a time, and that long has gone by on the monotonic clock."""
        return self.seconds is not None and time.monotonic() - since > self.seconds


def parse_period(name: str, value: int | str | None, *, allow_steps: bool = True) -> Period:
    text = str(value).strip().lower()
    if value is None:
        return Period()
    if allow_steps and re.fullmatch(r"\d{1,10}", text) and int(text) > 0:
        return Period(steps=int(text))
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, text))
    if re.fullmatch(f"(?:{_AMOUNT})+", text) and seconds > 0:
        return Period(seconds=seconds)
    steps = "a number of steps, or " if allow_steps else ""
    raise InputError(f"{name} is {value!r}. It must be {steps}a time such as 90s, 10m or 1h30m.")


def parse_steps(name: str, value: int | str | None) -> tuple[range, ...]:
    ranges = []
    for part in str(value).split(",") if value is not None else ():
        match = re.fullmatch(r"\s*(\d{1,10})(?:[-:](\d{1,10}))?\s*", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        require(
            0 < first <= last <= MAX_STEPS, f"{name} is {value!r}. Give steps from 1, as in 7 or 120-130."
        )
        ranges.append(range(first, last + 1))
    return tuple(ranges)
