"""A text file in whichever encoding it was saved."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from strop.core.errors import UsageError

log = logging.getLogger("strop")

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Nearly any bytes decode as Windows-1252. These show that the result would be garbage: a byte that it lacks,
# a word in another script, or UTF-8's form of an accented letter or a punctuation mark.
NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}")


def as_text(file: BinaryIO, name: str) -> TextIO:
    """The file decoded, with every kind of line end read as a newline."""
    encoding = _encoding(file, name)
    file.seek(0)
    return io.TextIOWrapper(file, encoding)


def _encoding(file: BinaryIO, name: str) -> str:
    start = next(_chunks(file), b"")[:1024]
    for mark, encoding in MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) / 4:  # UTF-16 without a mark: half of each Latin letter is zero
        return "utf-16-be" if start[0::2].count(0) > start[1::2].count(0) else "utf-16-le"
    line = _first_line_not_utf8(file)
    if line is None:
        return "utf-8"
    if any(NOT_WESTERN.search(chunk) for chunk in _chunks(file)):
        raise UsageError(
            f"{name}, line {line}: the encoding is not UTF-8, UTF-16 or Windows-1252, or is a mix of them. "
            "Save the file as UTF-8."
        )
    log.warning("%s, line %d: the encoding is not UTF-8, so the file is read as Windows-1252.", name, line)
    return "cp1252"


def _first_line_not_utf8(file: BinaryIO) -> int | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    line = 1
    try:
        for chunk in _chunks(file):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(1 << 20), b"")
