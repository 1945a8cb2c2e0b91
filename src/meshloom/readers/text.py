"""Text files: telling them from binary ones, and decoding them to numbered lines."""

import codecs
import functools
import io
import itertools
import logging
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from bs4.dammit import EncodingDetector, UnicodeDammit

from meshloom.errors import InputError, require
from meshloom.storage.files import open_bytes

log = logging.getLogger(__name__)

MAX_LINE = 64 << 20  # Characters.
_CHUNK = 1 << 20
_SAMPLE = 100  # How many non-ASCII characters tell a file's encoding.
_NON_ASCII = re.compile(rb"[\x80-\xff][\x80-\xbf]{0,3}")  # Never cuts a character of UTF-8.
_NAME_IT = "If the file has another encoding, name it with --set data.encoding=NAME."
_BINARY_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a workbook",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file",
    rb"%PDF-": "a PDF",
    rb"(?s).{257}ustar(\0| {2}\0)": "a tar archive",
}


def first_bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        head = file.read(8192)
    require(head, f"{path}: the file is empty. Remove it from the data, or write it again.")
    return head


def refuse_binary(path: Path, head: bytes, encoding: str | None) -> None:
    fix = "Give text, CSV, TSV, JSON, .xlsx, Parquet or TFRecords, which may be in gzip, bzip2, xz or zstd."
    for magic, kind in _BINARY_FORMATS.items():
        require(not re.match(magic, head), f"{path}: this binary file is {kind}, not text. {fix}")
    if encoding or _bom_encoding(head):
        return
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x19]", head))
    if b"\0" in head or controls > 2 + len(head) // 50:
        raise InputError(
            f"{path}: this is a binary file, not text. {fix} "
            "If it is UTF-16 without a byte-order mark, use --set data.encoding=utf-16-le."
        )


def read_lines(
    path: Path, encoding: str | None = None, *, end: str = "", lone_cr: bool = True
) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. A line ends in LF, CRLF or CR, and `end` takes the place of that.

    A byte-order mark overrides `encoding`, and with neither the encoding is detected.
    Without `lone_cr`, only LF ends a line, and any CR is left in it.
    """
    number = 1
    unfinished = ""
    for text in _decode(path, encoding, lone_cr=lone_cr):
        lines = text.split("\n")
        lines[0] = unfinished + lines[0]
        _check_length(lines[0], path, number)
        unfinished = lines.pop()
        for line in lines:
            yield number, line.removeprefix("\ufeff") + end  # On any line: `cat` keeps each file's mark.
            number += 1
    if unfinished:
        yield number, unfinished.removeprefix("\ufeff")


def lines_as_written(path: Path, encoding: str | None) -> Iterator[str]:
    """Each with its own line break, which inside a quoted cell is part of the text."""
    count = 0
    unfinished = ""
    for text in _decode(path, encoding, lone_cr=False):
        lines = io.StringIO(text, newline="").readlines() or [""]
        lines[0] = unfinished + lines[0]
        _check_length(lines[0], path, count + 1)
        unfinished = "" if lines[-1].endswith(("\n", "\r")) else lines.pop()
        yield from (line.removeprefix("\ufeff") for line in lines)
        count += len(lines)
    if unfinished:
        yield unfinished.removeprefix("\ufeff")


def take(lines: Iterator[str], size: int) -> list[str]:
    """The next lines, until they have `size` characters."""
    taken = []
    for line in lines:
        taken.append(line)
        size -= len(line) + 1
        if size <= 0:
            break
    return taken


def _check_length(line: str, path: Path, number: int) -> None:
    require(
        len(line) <= MAX_LINE,
        f"{path}:{number}: this line is longer than {MAX_LINE:,} characters. Break it into lines.",
    )


def _decode(path: Path, encoding: str | None, *, lone_cr: bool) -> Iterator[str]:
    """A file's text, a chunk at a time."""
    newlines = io.IncrementalNewlineDecoder(None, translate=lone_cr)
    line = 1
    with open_bytes(path) as file:
        encoding = _bom_encoding(file.read(4)) or encoding
        is_detected = encoding is None
        file.seek(0)
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        while True:
            chunk = file.read(_CHUNK)
            # ASCII reads the same either way, so nothing is read ahead to look for the first other byte.
            if encoding is None and not chunk.isascii():
                chunk += file.read(_CHUNK)
                encoding = _detect_encoding(path, chunk, line=line, offset=file.tell() - len(chunk))
                decoder = codecs.getincrementaldecoder(encoding)()
            elif is_detected and encoding == "cp1252":
                require(
                    not _is_mostly_utf8(chunk, at_least=5),  # Fewer may be so by accident.
                    f"{path}: this is UTF-8 after line {line:,}, but not before. Repair it. {_NAME_IT}",
                )
            try:
                text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
            except UnicodeDecodeError as error:
                assert encoding is not None
                before = error.object[: error.start].decode(encoding, "replace")
                line += newlines.decode(before, final=True).count("\n")
                offset = file.tell() - len(error.object) + error.start
                raise InputError(
                    f"{path}:{line}: byte {offset:,} (0x{error.object[error.start]:02x}) is not valid "
                    f"{encoding.upper()}. Repair that line. {_NAME_IT}"
                ) from None
            except UnicodeError as error:
                raise InputError(f"{path}:{line}: not {encoding} ({error}). {_NAME_IT}") from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise InputError(
                    f"{path}:{line}: a NUL byte, so this is binary data and not text. {_NAME_IT}"
                )
            yield text
            if not chunk:
                return
            line += text.count("\n")


def _bom_encoding(head: bytes) -> str | None:
    _, encoding = EncodingDetector.strip_byte_order_mark(head.ljust(4))  # It overlooks a shorter head.
    return codecs.lookup(encoding).name if encoding else None


def _detect_encoding(path: Path, chunk: bytes, *, line: int, offset: int) -> str:
    """`line` and `offset` say where the chunk starts."""
    if _is_mostly_utf8(chunk):
        return "utf-8"
    start = next(_NON_ASCII.finditer(chunk)).start()
    line += chunk.count(b"\n", 0, start)
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", chunk)))
    require(
        in_runs <= len(re.findall(rb"[\x80-\xff]", chunk)) // 4,  # Western accents come one or two at a time.
        f"{path}:{line}: byte {offset + start:,} starts text that is neither UTF-8 nor Windows-1252. "
        f"{_NAME_IT}",
    )
    excerpt = chunk[max(start - 20, 0) : start + 20].decode("cp1252", "replace")
    _warn_once(f"{path} is not UTF-8, and is read as Windows-1252, which gives {excerpt!r}. {_NAME_IT}")
    return "cp1252"


def _is_mostly_utf8(chunk: bytes, *, at_least: int = 1) -> bool:
    """By character, as one broken byte would make the library take all of a UTF-8 file for Windows-1252."""
    sample = itertools.islice(_NON_ASCII.finditer(chunk), _SAMPLE)
    # Latin-1 fits any byte, so the answer never comes from whichever other detector is installed.
    candidates = ["utf-8", "cp1252", "latin-1"]
    # The space keeps a stray byte-order mark from being stripped.
    guesses = [
        UnicodeDammit(b" " + match[0], user_encodings=candidates).original_encoding for match in sample
    ]
    return len(guesses) >= at_least and statistics.mode(guesses) == "utf-8"


@functools.cache
def _warn_once(message: str) -> None:
    """A file is read several times: to recognise it, to train a tokenizer, and to encode it."""
    log.warning("%s", message)
