"""The log outlives kills, full disks and rotation."""

import bz2
import gzip
import lzma
import resource

import pytest

from actcache import UserError
from probes.serving.request_log import RequestLog, read_log
from tests.probes.serving.logs import request, write

RECORDS = [request(number, 0.5, id=f'{number}"\n{{\x1b\u2028\ud800') for number in range(4)]


def test_a_line_that_a_kill_tore_is_skipped_and_counted(tmp_path, caplog):
    path = write(tmp_path / "log.jsonl", RECORDS[:2])
    with path.open("a") as file:
        file.write('{"id": "cut sh')
    assert list(read_log(path)) == RECORDS[:2] and not caplog.text
    assert list(read_log(write(path, RECORDS[2:]))) == RECORDS
    assert "Skipped 1 torn line" in caplog.text


def test_a_short_write_is_an_error_and_costs_no_other_line(tmp_path):
    path = write(tmp_path / "log.jsonl", RECORDS[:1])
    log = RequestLog(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
    try:
        with pytest.raises(OSError):
            log.write(RECORDS[1])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    log.write(RECORDS[2])
    assert list(read_log(path)) == [RECORDS[0], RECORDS[2]]


def test_a_rotated_log_is_followed_and_only_its_owner_can_read_it(tmp_path):
    path = tmp_path / "log.jsonl"
    path.touch(0o644)
    log = RequestLog(path)
    assert path.stat().st_mode & 0o777 == 0o600 and list(read_log(path)) == []
    log.write(RECORDS[0])
    rotated = path.rename(tmp_path / "log.jsonl.1")
    log.write(RECORDS[1])
    assert (list(read_log(rotated)), list(read_log(path))) == (RECORDS[:1], RECORDS[1:2])
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_log_is_read_as_far_as_it_is_whole(tmp_path, suffix, library, caplog):
    packed = library.compress(write(tmp_path / "log.jsonl", RECORDS).read_bytes())
    path = tmp_path / f"log.jsonl.2.{suffix}"
    path.write_bytes(packed)
    assert list(read_log(path)) == RECORDS and not caplog.text
    path.write_bytes(packed[:-30])
    start = list(read_log(path))
    assert start == RECORDS[: len(start)] and "cut off" in caplog.text
    path.write_bytes(b"something else entirely")
    with pytest.raises(UserError, match="Cannot read the log"):
        list(read_log(path))


@pytest.mark.parametrize("text", ['{"id": "a", "text": "cat"}\n', "id,text\na,cat\n", "[1, 2]"])
def test_another_kind_of_file_is_refused(tmp_path, text):
    (tmp_path / "rows").write_text(text)
    with pytest.raises(UserError, match="actcache extract"):
        list(read_log(tmp_path / "rows"))
