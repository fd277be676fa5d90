"""A store behind a URL, through zarr's remote store. Credentials come from the environment only."""

import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore

from actcache.errors import UserError
from actcache.storage.files import LOCK, Entry, Files
from actcache.support.extras import import_extra

EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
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
        # With any concurrency inside one read, s3fs first asks for the object's size, which doubles the requests.
        options = {"use_listings_cache": False} | ({"max_concurrency": 1} if parts.scheme == "s3" else {})
        try:
            self._store = FsspecStore.from_url(self.location, storage_options=options)
        except (ValueError, ImportError) as error:
            raise UserError(f"Cannot open {self.location}: {error}") from error

    def _run(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return sync(action(*args, **kwargs))
        except Exception as error:  # each backend has its own error classes
            raise OSError(
                f"Cannot use {self.location}: {error}. Check the bucket's name, the credentials and the endpoint."
            ) from error

    def read(self, key: str) -> bytes | None:
        buffer = self._run(self._store.get, key, default_buffer_prototype())
        return None if buffer is None else buffer.to_bytes()

    def write(self, key: str, data: bytes) -> None:
        if self._lease_lost:
            raise self.busy()
        self._run(self._store.set, key, default_buffer_prototype().buffer.from_bytes(data))

    def sync(self, keys: Iterable[str]) -> None:
        """An object is durable once its upload returns."""

    def delete(self, key: str) -> None:
        self._run(self._store.delete, key)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        prefix = self._store.path.rstrip("/") + "/"
        for path, details in self._run(self._store.fs._find, prefix, detail=True).items():
            if details["type"] == "file" and path.startswith(prefix):
                modified = details.get("LastModified") or details.get("mtime")
                seconds = modified.timestamp() if hasattr(modified, "timestamp") else modified or 0
                yield path.removeprefix(prefix), Entry(details["size"], seconds)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """A lease that its holder renews: a bucket has no lock that ends with a process."""
        holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": psutil.Process().pid}
        done = threading.Event()

        def lease() -> dict[str, Any]:
            return json.loads(self.read(LOCK) or "{}")

        def renew() -> None:
            self.write(LOCK, json.dumps({**holder, "until": time.time() + LEASE_SECONDS}).encode())

        def keep() -> None:
            while not self._lease_lost and not done.wait(LEASE_SECONDS / 4):
                with suppress(OSError, UserError):
                    self._lease_lost = lease().get("id") != holder["id"]
                    renew()

        other = lease()
        dead = other.get("host") == holder["host"] and not psutil.pid_exists(other["pid"])
        if other.get("until", 0) > time.time() and not dead:
            raise UserError(f"{self.busy()} A dead writer's lock ends within {LEASE_SECONDS} seconds.")
        renew()
        time.sleep(SETTLE_SECONDS)  # of two that began together, the later write wins
        if lease().get("id") != holder["id"]:
            raise self.busy()
        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            if not self._lease_lost:
                self.delete(LOCK)
