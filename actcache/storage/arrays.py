"""Zarr v3 arrays as bytes.

zarr writes the metadata. Chunks go through numcodecs directly: that decodes into the caller's buffer from any
thread, and lets each file be synced and checked against its marker.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Zstd

Read = Callable[[str], bytes]  # from a file's key to its checked bytes

GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}'
_ZSTD = Zstd(level=1)
_SMALL_CHUNK = 1 << 22  # elements along the first axis of an array that is read whole


def with_checksum(data: bytes) -> bytes:
    # Unlike +, join lets go of the GIL, which the thread that feeds the GPU needs.
    return b"".join([data, google_crc32c.value(data).to_bytes(4, "little")])


def compress(array: np.ndarray) -> bytes:
    return with_checksum(_ZSTD.encode(array))


def decompress(data: bytes | memoryview, out: np.ndarray) -> np.ndarray:
    _ZSTD.decode(memoryview(data)[:-4], out)
    return out


def metadata(
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    dtype: Any,
    dimensions: tuple[str, ...],
    shards: tuple[int, ...] | None = None,
) -> bytes:
    """An array's zarr.json."""
    import zarr  # slow to import, and only a writer needs it
    from zarr.codecs import Crc32cCodec, ZstdCodec

    written: dict[str, Any] = {}
    zarr.create_array(
        written,
        shape=shape,
        chunks=chunks,
        shards=shards,
        dtype=dtype,
        dimension_names=dimensions,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        zarr_format=3,
    )
    return written["zarr.json"].to_bytes()


def chunk_key(path: str, *index: int) -> str:
    return f"{path}/c.{'.'.join(map(str, index))}"


def _small_chunk_key(path: str, number: int, ndim: int) -> str:
    other_axes = [0] * (ndim - 1)
    return chunk_key(path, number, *other_axes)


def dump_array(path: str, array: np.ndarray, *dimensions: str) -> dict[str, bytes]:
    """The files of an array that is always read whole."""
    step = min(len(array), _SMALL_CHUNK)
    chunk_shape = (step, *array.shape[1:])
    files = {f"{path}/zarr.json": metadata(array.shape, chunk_shape, array.dtype, dimensions)}
    for number, start in enumerate(range(0, len(array), step)):
        values = array[start : start + step]
        chunk = np.zeros(chunk_shape, array.dtype)
        chunk[: len(values)] = values
        files[_small_chunk_key(path, number, array.ndim)] = compress(chunk)
    return files


def load_chunks(path: str, read: Read) -> Iterator[np.ndarray]:
    """An array that `dump_array` wrote, piece by piece along its first axis."""
    described = json.loads(read(f"{path}/zarr.json"))
    length = described["shape"][0]
    chunk_shape = described["chunk_grid"]["configuration"]["chunk_shape"]
    for number, start in enumerate(range(0, length, chunk_shape[0])):
        chunk = np.empty(chunk_shape, described["data_type"])
        yield decompress(read(_small_chunk_key(path, number, chunk.ndim)), chunk)[: length - start]


def load_array(path: str, read: Read) -> np.ndarray:
    return np.concatenate(list(load_chunks(path, read)))


def dump_text(path: str, text: str) -> dict[str, bytes]:
    name = path.rpartition("/")[2]
    return dump_array(path, np.frombuffer(text.encode(), np.uint8), f"{name}_byte")


def load_text(path: str, read: Read) -> str:
    return load_array(path, read).tobytes().decode()
