"""A store behind a URL, through zarr's remote store. Credentials come from the environment only."""

import asyncio
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore

from actcache.errors import UserError
from actcache.storage.files import LOCK, ByteRange, Entry, Files
from actcache.support.extras import import_extra

EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
CONNECTIONS = 32
LEASE_SECONDS = 60
SETTLE_SECONDS = 0.5


class Bucket(Files):
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.password:
            raise UserError("A store's URL must not carry credentials or a query. Set them in the environment.")
        if parts.scheme in EXTRAS:
            import_extra(*EXTRAS[parts.scheme])
        self.location = url.rstrip("/")
        self._lease_lost = False
        options: dict[str, Any] = {"use_listings_cache": False}
        if parts.scheme == "s3":
            # With any concurrency inside one read, s3fs first asks for the object's size, which doubles the requests.
            options["max_concurrency"] = 1
            options["config_kwargs"] = {"max_pool_connections": CONNECTIONS}  # botocore's own limit is 10
        try:
            self._store = FsspecStore.from_url(self.location, storage_options=options)
        except (ValueError, ImportError) as error:
            raise UserError(f"Cannot open {self.location}: {error}") from error
        self._prefix = self._store.path.rstrip("/") + "/"

    def _run(self, request: Coroutine) -> Any:
        try:
            return sync(request)
        except Exception as error:  # each backend has its own error classes
            raise OSError(
                f"Cannot use {self.location}: {error}. Check the bucket's name, the credentials and the endpoint."
            ) from error

    def read(self, key: str) -> bytes | None:
        buffer = self._run(self._store.get(key, default_buffer_prototype()))
        return None if buffer is None else buffer.to_bytes()

    def _read_spans(self, key: str, spans: Sequence[ByteRange]) -> list[bytes] | None:
        answers = self._run(self._read_together(key, spans))
        return None if None in answers else answers

    async def _read_together(self, key: str, spans: Sequence[ByteRange]) -> list[bytes | None]:
        return await asyncio.gather(*(self._read_span(key, span) for span in spans))

    async def _read_span(self, key: str, span: ByteRange) -> bytes | None:
        try:
            return await self._store.fs._cat_file(self._prefix + key, start=span.start, end=span.stop)
        except FileNotFoundError:
            return None
        except Exception:
            # A range that starts past the end is an error, which each backend words differently.
            if await self._store.fs._size(self._prefix + key) <= span.start:
                return b""
            raise

    def write(self, key: str, data: bytes) -> None:
        if self._lease_lost:
            raise self.busy()
        self._run(self._store.set(key, default_buffer_prototype().buffer.from_bytes(data)))

    def sync(self, keys: Iterable[str]) -> None:
        """An object is durable once its upload returns."""

    def delete(self, key: str) -> None:
        self._run(self._store.delete(key))

    def entries(self) -> Iterator[tuple[str, Entry]]:
        for path, details in self._run(self._store.fs._find(self._prefix, detail=True)).items():
            # A web console makes a folder by writing an empty object whose name ends in a slash.
            if details["type"] != "file" or path.endswith("/") or not path.startswith(self._prefix):
                continue
            modified = details.get("LastModified") or details.get("mtime") or 0
            seconds = modified.timestamp() if hasattr(modified, "timestamp") else modified
            yield path.removeprefix(self._prefix), Entry(details["size"], seconds)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """A lease that its holder renews: a bucket has no lock that ends with a process."""
        holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        other = self._lease()
        is_dead = other.get("host") == holder["host"] and not psutil.pid_exists(other["pid"])
        if other.get("until", 0) > time.time() and not is_dead:
            raise UserError(f"{self.busy()} A dead writer's lock ends within {LEASE_SECONDS} seconds.")
        self._renew(holder)
        time.sleep(SETTLE_SECONDS)  # of two that began together, the later write wins
        if self._lease().get("id") != holder["id"]:
            raise self.busy()

        done = threading.Event()
        keeper = threading.Thread(target=self._keep_lease, args=(holder, done), daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            if not self._lease_lost:
                self.delete(LOCK)

    def _lease(self) -> dict[str, Any]:
        return json.loads(self.read(LOCK) or "{}")

    def _renew(self, holder: dict[str, Any]) -> None:
        self.write(LOCK, json.dumps({**holder, "until": time.time() + LEASE_SECONDS}).encode())

    def _keep_lease(self, holder: dict[str, Any], done: threading.Event) -> None:
        while not self._lease_lost and not done.wait(LEASE_SECONDS / 4):
            with suppress(OSError, UserError):
                self._lease_lost = self._lease().get("id") != holder["id"]
                self._renew(holder)
