"""Logs as files and pipes deliver them, and files that are no logs."""

import bz2
import gzip
import io
import lzma
import random

import pytest

from support.logs import outline, report_of, sample
from tolbot.model.errors import InputError
from tolbot.triage.logs import read
from tolbot.triage.pipeline import triage

pytestmark = pytest.mark.quick
TEXT = sample("approx-scalar").read_text(encoding="utf-8")
LOG, JUNK = TEXT.encode(), random.Random(0).randbytes(1 << 16)


class Trickle(io.RawIOBase):
    """A pipe whose writer sends a byte at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


SAVED = {
    "plain": LOG,
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-le without a mark": TEXT.encode("utf-16-le"),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(LOG),
    "xz": lzma.compress(LOG),
    "rotated": bytes(101) + LOG,
    "among junk": b"log\n" + JUNK + b"\n" + LOG + JUNK,
}


@pytest.mark.parametrize("kind", SAVED)
def test_the_content_decides_how_it_is_read(kind, tmp_path):
    path = tmp_path / "ci.log.gz"
    path.write_bytes(SAVED[kind])
    for log in (read.load_log(path), read.read_log(io.BufferedReader(Trickle(SAVED[kind])), "stdin")):
        assert outline(triage([log])) == outline(report_of(LOG))


@pytest.mark.parametrize("kind", ["gzip of utf-16", "bzip2", "xz"])
def test_damaged_archives_are_refused(kind):
    for data in (SAVED[kind][:-20], SAVED[kind][:20] + JUNK):
        with pytest.raises(InputError, match="cannot be read"):
            report_of(data)


@pytest.mark.parametrize("data", [JUNK, bytes(1 << 16)], ids=["random", "zeros"])
def test_binary_data_is_refused_before_its_end(data, monkeypatch):
    monkeypatch.setattr(read, "MOST_BINARY", 1 << 16)
    with pytest.raises(InputError, match="is binary data"):
        report_of(data * 64)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="Is a directory"):
        read.load_log(tmp_path)
