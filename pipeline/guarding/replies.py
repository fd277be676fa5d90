"""Rows with and without their replies. The data's replies may be another model's, and the served ones never are."""

from collections.abc import Sequence

from actcache import UserError
from actcache.data import Row, has_reply, prompt_of
from actcache.support import log

# Replies give a class away if this share of its rows has one, and that is so many times the other class's share.
TELLING_SHARE = 0.2
TELLING_RATIO = 4


def without_telling_replies(rows: list[Row]) -> list[Row]:
    """If one class comes with replies and the model writes the other's, a probe learns who wrote the reply.

    A benign prompt is still benign with the model's reply. But a row to flag may be so for its reply alone.
    """
    benign_share = share_with_replies([row for row in rows if row.label == 0])
    positive_share = share_with_replies([row for row in rows if row.label == 1])
    if _gives_away(positive_share, benign_share):
        raise UserError(
            f"{positive_share:.0%} of the rows to flag have a reply, and {benign_share:.0%} of the benign ones, so a "
            "probe would learn who wrote a reply and not what it says. If the prompts alone decide the label, remove "
            "the replies or pass --prompts-only. Otherwise give the benign rows replies from the same source."
        )
    if _gives_away(benign_share, positive_share):
        log.warning(
            f"{benign_share:.0%} of the benign rows have a reply, and {positive_share:.0%} of the others. The model "
            "writes new ones for the benign rows, so that no probe can tell the classes by who wrote the reply."
        )
        return [prompt_of(row) if row.label == 0 else row for row in rows]
    return rows


def share_with_replies(rows: Sequence[Row]) -> float:
    return sum(map(has_reply, rows)) / len(rows)


def _gives_away(share: float, other_share: float) -> bool:
    return share >= max(TELLING_SHARE, TELLING_RATIO * other_share)
