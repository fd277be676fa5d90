"""Keeping exchanges within the model's context and the user's limit."""

from actcache.data.row import Row
from actcache.errors import UserError
from actcache.model.tokens import Tokens
from actcache.settings import LengthLimit

CHARACTERS_PER_TOKEN = 64  # above any real vocabulary's average


class TooLongError(UserError):
    pass


def check_characters(row: Row, context: int | None, limit: LengthLimit) -> None:
    """Refuse a row that cannot fit, without the wait for tokenising it."""
    characters = sum(len(message.content) for message in row.messages)
    if context and limit.too_long == "refuse" and characters > context * CHARACTERS_PER_TOKEN:
        raise _too_long(row, f"{characters:,} characters", f"the model's context of {context:,} tokens")


def within_limit(row: Row, tokens: Tokens, context: int | None, limit: LengthLimit, reserved: int = 0) -> Tokens:
    """`reserved` tokens of the context are kept free for a reply."""
    room = tokens.length
    if context:
        room = min(room, context - reserved - tokens.opening)
    if limit.max_tokens:
        room = min(room, limit.max_tokens)
    if room == tokens.length:
        return tokens
    if limit.too_long == "refuse" or room < 1:
        if room == limit.max_tokens:
            bound = f"--max-tokens {room}"
        elif reserved:
            bound = f"fit the model's context of {context:,} with a reply of {reserved:,}"
        else:
            bound = f"the model's context of {context:,}"
        raise _too_long(row, f"{len(tokens.ids):,} tokens", bound)
    return tokens.cut(room, keep_start=limit.too_long == "keep-start")


def _too_long(row: Row, size: str, bound: str) -> TooLongError:
    return TooLongError(
        f"The row '{row.id}' has {size}, more than {bound}. "
        "Remove such rows, or use a longer-context model. "
        "To extract or score them in part, pass --too-long keep-start or --too-long keep-end."
    )
