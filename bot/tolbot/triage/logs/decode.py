"""Bytes to text, a piece at a time, in whatever encoding the log was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import BinaryIO, cast

from tolbot.model.errors import InputError

PIECE = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ARCHIVES = (b"PK\x03\x04", b"\xfd7zXZ\x00", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"BZh91AY")


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """What isn't UTF-8 is most often Windows-1252, where `±` is one byte."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("tolbot-windows", _as_windows_text)


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back. Standard input cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def text_pieces(stream: BinaryIO, source: str) -> Iterator[str]:
    try:
        data = stream.read(PIECE)
        if data.startswith(b"\x1f\x8b"):
            stream = cast(BinaryIO, gzip.GzipFile(fileobj=_Rewound(data, stream)))
            data = stream.read(PIECE)
        if data.startswith(_ARCHIVES):
            raise InputError(f"{source}: is an archive. Unpack it and name the logs inside, or pipe one to `-`.")
        encoding = _encoding(data[:4096])
        decoder = codecs.getincrementaldecoder(encoding)("tolbot-windows" if encoding == "utf-8" else "replace")
        while data:
            yield decoder.decode(data).replace("\ufeff", "").replace("\0", "")
            data = stream.read(PIECE)
        yield decoder.decode(b"", final=True)
    except (OSError, EOFError, zlib.error) as error:
        problem = getattr(error, "strerror", None) or error
        raise InputError(f"{source}: cannot be read: {problem}. Check the file, or download it again.") from None


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
