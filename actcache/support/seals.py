"""Digests, and JSON that carries its own."""

import hashlib
import json
from typing import Any


def digest(*values: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()


def uniform(*values: Any) -> float:
    """A number from 0 to 1 that depends only on these JSON values."""
    return int(digest(*values)[:13], 16) / 16**13


def seal(content: dict[str, Any]) -> dict[str, Any]:
    return {**content, "seal": digest(content)}


def unseal(sealed: Any) -> dict[str, Any] | None:
    """The content, or None if it is not what was sealed."""
    if not isinstance(sealed, dict):
        return None
    content = {key: value for key, value in sealed.items() if key != "seal"}
    return content if sealed.get("seal") == digest(content) else None


def parse(data: bytes | str | None) -> Any:
    """Parsed JSON, or None for anything else."""
    try:
        return json.loads(data or "")
    except (ValueError, RecursionError):
        return None
