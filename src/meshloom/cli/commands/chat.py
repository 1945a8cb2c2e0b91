"""`meshloom chat`."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tyro.conf import Suppress

from meshloom.cli.commands.inference import DecodingFlags, for_terminal
from meshloom.errors import InputError, require
from meshloom.mesh.cluster import detect_cluster

if TYPE_CHECKING:
    from meshloom.inference.loaded_model import LoadedModel

log = logging.getLogger(__name__)

_HELP = (
    "A line that ends in \\ goes on in the next. /clear starts anew, Ctrl-C stops an answer, and Ctrl-D ends."
)


@dataclass(frozen=True, kw_only=True)
class Chat(DecodingFlags):
    """Hold a conversation with a chat model. Each line of standard input is a turn."""

    chat: Suppress[bool] = True
    # These would do nothing here.
    recipe: Suppress[None] = None
    batch: Suppress[None] = None
    length: Suppress[None] = None
    target_length: Suppress[None] = None
    index: Suppress[None] = None
    microbatches: Suppress[None] = None

    def __call__(self) -> None:
        from meshloom.storage.json_files import strict_json

        require(not detect_cluster(), "Several processes cannot share standard input. Use `generate --chat`.")
        messages: list[dict[str, str]] = []
        with self.load() as loaded:
            loaded.check_chat()
            if sys.stdin.isatty():
                log.info("%s", _HELP)
            for number, text in enumerate(_turns()):
                if text.strip() == "/clear":
                    messages.clear()
                    continue
                asked = [*messages, {"role": "user", "content": text}]
                try:
                    messages = [*asked, {"role": "assistant", "content": self._answer(loaded, asked, number)}]
                except InputError as error:
                    if not sys.stdin.isatty():
                        raise
                    log.error("%s Or start anew, with /clear.", error)
        self.write_result(strict_json(messages), shown=strict_json(messages) if self.json else None)

    def _answer(self, loaded: "LoadedModel", messages: list[dict[str, str]], number: int) -> str:
        shown = sys.stderr if self.json else sys.stdout
        pieces = []
        with contextlib.suppress(*[KeyboardInterrupt] if sys.stdin.isatty() else []):
            for piece in loaded.stream_answer(messages, number=number):
                print(for_terminal(piece), end="", file=shown, flush=True)
                pieces.append(piece)
        print(file=shown, flush=True)
        return "".join(pieces)


def _turns() -> Iterator[str]:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # With this, `input` has editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            lines = [input("> " if is_terminal else "").removesuffix("\r")]
            while lines[-1].endswith("\\"):
                lines[-1] = lines[-1][:-1]
                lines.append(input(". " if is_terminal else "").removesuffix("\r"))
            if any(line.strip() for line in lines):
                yield "\n".join(lines)
