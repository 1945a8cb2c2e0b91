"""Working out a text file's encoding, and decoding it to numbered lines."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from meshloom.errors import InputError, require
from meshloom.storage.files import open_bytes

log = logging.getLogger(__name__)

MAX_LINE = 64 << 20  # Characters.
_CHUNK = 1 << 20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NAME_IT = "If the file has another encoding, name it with --set data.encoding=NAME."


def marked_encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def check_encoding(name: str) -> None:
    try:
        "".encode(name)  # Unlike codecs.lookup, this also refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise InputError(f"data.encoding is {name!r}, which Python does not know. Try latin-1.") from None


def detect_encoding(path: Path, named: str | None = None) -> str:
    """A byte-order mark's encoding, else the named one, else UTF-8 or Windows-1252 by the evidence."""
    with open_bytes(path) as file:
        if known := marked_encoding(file.read(4)) or named:
            return known
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        valid = broken = crowded = unended = 0
        while chunk := file.read(_CHUNK):
            unended = 0 if b"\n" in chunk or b"\r" in chunk else unended + len(chunk)
            if unended > 4 * MAX_LINE:
                break  # That line is refused when it is read.
            text = decoder.decode(chunk)
            if text.isascii():
                continue
            stray = len(re.findall("[\udc80-\udcff]", text))
            broken += stray
            valid += len(text) - len(text.encode("ascii", "ignore")) - stray
            if not broken and valid > 1000:
                break  # Settled. A broken byte further on is reported when it is read.
            crowded += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", chunk)))
            if broken + valid > _CHUNK:
                break
    # Windows-1252 forms valid UTF-8 only by rare accident, as in a capital É before a closing ».
    if broken <= 20 * valid:
        return "utf-8"
    require(
        crowded <= broken // 4,  # Western text has its accents one or two at a time.
        f"{path}: the text is neither UTF-8 nor Windows-1252. {_NAME_IT}",
    )
    log.warning("%s is not UTF-8, and is read as Windows-1252. %s", path, _NAME_IT)
    return "cp1252"


def read_lines(
    path: Path, encoding: str, *, end: str = "", lone_cr: bool = True
) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. A line ends in LF, CRLF or CR, and `end` takes the place of that.

    Without `lone_cr`, only LF ends a line, and any CR is left in it.
    """
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=lone_cr)
    number = 1
    rest = ""
    with open_bytes(path) as file:
        while True:
            chunk = file.read(_CHUNK)
            try:
                text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
            except UnicodeDecodeError as error:
                before = newlines.decode(error.object[: error.start].decode(encoding, "replace"), final=True)
                line = number + before.count("\n")
                offset = file.tell() - len(error.object) + error.start
                raise InputError(
                    f"{path}:{line}: byte {offset:,} (0x{error.object[error.start]:02x}) is not valid "
                    f"{encoding.upper()}. Repair that line. {_NAME_IT}"
                ) from None
            except UnicodeError as error:
                raise InputError(f"{path}:{number}: not {encoding} ({error}). {_NAME_IT}") from None
            if "\0" in text:
                line = number + text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{path}:{line}: a NUL byte, so this is binary data and not text. {_NAME_IT}"
                )
            *lines, last = text.split("\n")
            require(
                len(rest) + len(lines[0] if lines else last) <= MAX_LINE,
                f"{path}:{number}: this line is longer than {MAX_LINE:,} characters. Break it into lines.",
            )
            if lines:
                lines[0] = rest + lines[0]
                rest = ""
            rest += last
            lines = [each + end for each in lines] if end else lines
            if not chunk and rest:
                lines.append(rest)
            for line_text in lines:
                yield number, line_text.removeprefix("\ufeff")  # On any line: `cat` keeps each file's mark.
                number += 1
            if not chunk:
                return
