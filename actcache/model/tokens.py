"""An exchange as token ids."""

import hashlib
from typing import NamedTuple

import numpy as np

from actcache.data.row import OwnStart
from actcache.settings import ROLES

ASSISTANT = ROLES.index("assistant")
NO_MESSAGE = -1  # of tool definitions, and of a reply that is not among the row's messages


class Tokens(NamedTuple):
    """A rendered exchange. `messages` and `offsets` are None if the ids were not rendered from a row."""

    ids: np.ndarray  # int32: all that the model reads
    roles: np.ndarray  # uint8: for each id, an index into ROLES
    opening: int  # leading tokens that are the template's own, and are not stored
    messages: np.ndarray | None = None  # int32: for each id, an index into `row.messages`, or NO_MESSAGE
    # int32 [ids, 2]: the characters of that message's content that each token covers, end excluded.
    # (0, 0) for a token that covers none, as in a header, a closing, a call or a `reasoning` field.
    offsets: np.ndarray | None = None
    truncated: bool = False
    text_forms: tuple[str, ...] = ()  # how the row was rewritten, if the template refused it as it was
    dropped: tuple[str, ...] = ()  # the kinds of piece that the template left out

    @property
    def length(self) -> int:
        return len(self.ids) - self.opening

    @property
    def fingerprint(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.ids[self.opening :].tobytes(), digest_size=7).digest())

    def cut(self, length: int, keep_start: bool) -> "Tokens":
        """The opening, and the first or last `length` tokens of the rest."""
        first = self.opening if keep_start else len(self.ids) - length
        kept = np.r_[: self.opening, first : first + length]
        return self._replace(
            ids=self.ids[kept],
            roles=self.roles[kept],
            messages=None if self.messages is None else self.messages[kept],
            offsets=None if self.offsets is None else self.offsets[kept],
            truncated=True,
        )

    def after_context(self, start: OwnStart | None) -> "Tokens":
        """With the context that the row was placed in counted as its opening, but for the lead-in."""
        if start is None or self.messages is None or self.offsets is None:
            return self
        is_own = self.messages == start.message
        if start.character:  # the turn's header belongs to the context
            is_own &= self.offsets[:, 1] > start.character
        first = int(np.argmax(is_own | (self.messages > start.message)))
        return self._replace(opening=max(self.opening, first - start.lead_in))

    def with_reply(self, reply: np.ndarray) -> "Tokens":
        """This prompt, followed by the ids that the model wrote."""

        def extended(values: np.ndarray, fill: int | np.ndarray) -> np.ndarray:
            added = np.full((len(reply), *values.shape[1:]), fill, values.dtype)
            return np.concatenate([values, added])

        return self._replace(
            ids=extended(self.ids, reply),
            roles=extended(self.roles, ASSISTANT),
            messages=None if self.messages is None else extended(self.messages, NO_MESSAGE),
            offsets=None if self.offsets is None else extended(self.offsets, 0),
        )


def prompt_length(roles: np.ndarray) -> int:
    """The prompt is an exchange's tokens up to the last that is not an assistant's."""
    others = np.flatnonzero(np.asarray(roles) != ASSISTANT)
    return int(others[-1]) + 1 if len(others) else 0
