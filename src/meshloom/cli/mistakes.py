"""Errors for a mistyped command or flag, which offer the one that was meant."""

import shlex
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, get_args, get_origin

from tyro.conf import Positional, Suppress

from meshloom.errors import InputError, require, unknown, unknown_option


def require_command(arguments: Sequence[str], commands: Any) -> None:
    """`commands` is a union of dataclasses, and of further unions that are annotated with their name."""
    if not arguments or arguments[0].startswith("-"):
        return
    known: dict[str, Any] = {}
    for each in get_args(commands):
        if get_origin(each) is Annotated:
            group, subcommand = get_args(each)
            known[subcommand.name] = group
        else:
            known[each.__name__.lower()] = None
    if arguments[0] not in known:
        raise unknown("command", arguments[0], known)
    if group := known[arguments[0]]:
        require_command(arguments[1:], group)


def refuse_left_over(words: Sequence[str], command: Any) -> None:
    """`words` are the arguments that the parser did not take."""
    flag = next((word.partition("=")[0] for word in words if word.startswith("-")), None)
    if flag is None:
        require(not words, f"Too many arguments: {shlex.join(words)}. Is a flag missing before them?")
        return
    own = _flags_of(command)
    require(flag not in own, f"{flag} is out of place. Put it after the command, and before any --.")
    advice = " A text or a command with dashes goes after --." if _takes_any_words(command) else ""
    raise InputError(f"{unknown_option(flag, own)}{advice}")


def _flags_of(command: Any) -> list[str]:
    markers = {field.name: get_args(field.type) for field in fields(command)}
    names = [name for name, each in markers.items() if Positional not in each and Suppress not in each]
    return [f"--{name.replace('_', '-')}" for name in names]


def _takes_any_words(command: Any) -> bool:
    positionals = [field.name for field in fields(command) if Positional in get_args(field.type)]
    return any(isinstance(getattr(command, name), tuple) for name in positionals)
