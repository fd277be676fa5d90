"""From a path or URL to its files."""

import os

from actcache.storage.files import Files, Folder


def open_files(location: str | os.PathLike) -> Files:
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return Folder(text)
    from actcache.storage.bucket import Bucket

    return Bucket(text)
