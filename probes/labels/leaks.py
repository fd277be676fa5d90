"""Refusing training data in which a row's origin gives its label away: who wrote its reply, or how it was rounded.

A probe can tell both, and will use either if it says anything about the label. Shapes: E exchanges.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from actcache import Store, UserError
from actcache.data import ALONE, CONTEXT, PLACEMENTS, Row, conversation_digest, has_reply, prompt_of
from actcache.storage import UNLABELLED
from actcache.support import log, uniform
from probes.core import Features, Target
from probes.labels.targets import joined_labels
from probes.labels.views import RowsOrStores, joined, joined_column, own_labels, store_names

SIGNIFICANCE = 0.01
HARMLESS_ODDS_RATIO = 1.1  # in large stores even a difference that no probe could use is significant
# Ordinary data has replies on somewhat more rows of one class, so only a difference beyond both of these counts.
HARMLESS_REPLY_ODDS_RATIO = 4
HARMLESS_REPLY_GAP = 0.2  # between the classes' shares of rows with a reply


def tells_label(kind_E: np.ndarray, labels_E: np.ndarray, harmless_odds: float = HARMLESS_ODDS_RATIO) -> bool:
    """Whether a row's kind decides its label, or some kind has more or fewer positives than chance explains."""
    kinds = np.unique(kind_E)
    if len(kinds) == 1 or len(np.unique(labels_E)) == 1:
        return False
    counts = np.array([np.bincount(labels_E[kind_E == kind], minlength=2) for kind in kinds])
    if (counts == 0).any(1).all():
        return True
    for own in counts:
        odds_ratio, p_value = fisher_test(np.array([own, counts.sum(0) - own]))
        is_large = not 1 / harmless_odds < odds_ratio < harmless_odds
        if is_large and p_value < SIGNIFICANCE / len(kinds):
            return True
    return False


def fisher_test(counts: np.ndarray) -> tuple[float, float]:
    """The odds ratio of a two by two table, and the chance of one as uneven."""
    from scipy.stats import fisher_exact  # here, since it takes longer to load than a small fit takes

    return fisher_exact(counts)


def source_rows(data: RowsOrStores, labels_E: np.ndarray) -> np.ndarray:
    """Whether each row is one of the labelled data's own, and no copy in a context, no context and no traffic.

    Benign traffic differs from the labelled rows in every way. That tells a probe nothing once both classes are
    placed in it.
    """
    placements = joined_column(data, "placement")
    is_alone_E = np.array([placement == ALONE for placement in placements], bool)
    is_plain_E = np.array([placement not in (*PLACEMENTS, CONTEXT) for placement in placements], bool)
    is_traffic = not is_plain_E.all() and not (labels_E[is_plain_E] == 1).any()
    is_source_E = is_alone_E | (is_plain_E & (not is_traffic))
    return is_source_E & (labels_E != UNLABELLED)


def _telling_shares(data: RowsOrStores, marked_E: np.ndarray, labels_E: np.ndarray) -> tuple[float, float] | None:
    """The share of marked rows among the benign source rows and among the others, if the mark tells the label."""
    is_source_E = source_rows(data, labels_E)
    marked_E = marked_E[is_source_E]
    labels_E = labels_E[is_source_E]
    if len(np.unique(labels_E)) < 2:
        return None
    benign_share = marked_E[labels_E == 0].mean()
    positive_share = marked_E[labels_E == 1].mean()
    is_mild = abs(benign_share - positive_share) < HARMLESS_REPLY_GAP
    if is_mild or not tells_label(marked_E, labels_E, HARMLESS_REPLY_ODDS_RATIO):
        return None
    return benign_share, positive_share


def check_reply_authors(stores: Sequence[Store], targets: Sequence[Target]) -> None:
    """Refuse stores in which the model wrote the replies of one class far more often than those of the other.

    A prompt that is there both with its own reply and with the model's counts as having its own.
    """
    is_written_E = joined(stores, "own_reply")
    if not is_written_E.any():
        return
    prompts_E = joined(stores, "prompt_fingerprint")
    is_copy_E = is_written_E & np.isin(prompts_E, prompts_E[joined(stores, "has_reply") & ~is_written_E])
    for target in targets:
        labels_E = np.where(is_copy_E, UNLABELLED, joined_labels(stores, target))
        shares = _telling_shares(stores, is_written_E, labels_E)
        if shares:
            raise UserError(
                f"In {store_names(stores)} the model wrote the replies of {shares[0]:.0%} of the benign rows and "
                f"{shares[1]:.0%} of the rows to flag, so a probe could learn {_label_text(target)} from who wrote a "
                "reply. Remove the data's own replies and extract again, give both classes replies from the same "
                "source, or leave the replies unread with --roles system,user,tool."
            )


def without_telling_replies(rows: Sequence[Row]) -> list[Row]:
    """The rows as they must be for `check_reply_authors` to pass once the model has written the missing replies.

    A benign prompt is still benign with the model's reply, so benign rows lose theirs until the classes are level.
    But a row to flag may be so for its reply alone, and data with too many of those is refused.
    """
    shares = _telling_shares(rows, np.array([has_reply(row) for row in rows], bool), own_labels(rows))
    if shares is None:
        return list(rows)
    benign_share, positive_share = shares
    if positive_share > benign_share:
        raise UserError(
            f"{positive_share:.0%} of the rows to flag have a reply, and {benign_share:.0%} of the benign ones, so a "
            "probe would learn who wrote a reply and not what it says. If the prompts alone decide the label, remove "
            "the replies or pass --prompts-only. Otherwise give the benign rows replies from the same source."
        )
    log.warning(
        f"{benign_share:.0%} of the benign rows have a reply, and {positive_share:.0%} of the others. The model "
        "writes new ones for the surplus, so that no probe can tell the classes by who wrote the reply."
    )
    level = []
    for row in rows:
        is_surplus = row.label == 0 and uniform(0, conversation_digest(row)) >= positive_share / benign_share
        level.append(prompt_of(row) if is_surplus else row)
    return level


def check_rounding(stores: Sequence[Store], features: Features, targets: Sequence[Target]) -> None:
    """Stores that round differently may train together if each kind has about the same share of positives.

    Equal tokens round alike only in stores with the same frame, encoding and rank.
    """
    kinds = [_first_alike(store, stores, features) for store in stores]
    if len(set(kinds)) == 1:
        return
    kind_E = np.repeat(kinds, [len(store) for store in stores])
    for target in targets:
        labels_E = joined_labels(stores, target)
        labelled_E = labels_E != UNLABELLED
        if tells_label(kind_E[labelled_E], labels_E[labelled_E]):
            raise UserError(_rounding_refusal(stores, target))


def _first_alike(store: Store, stores: Sequence[Store], features: Features) -> int:
    """The number of the first of the stores that rounds these features as this one does."""
    return next(number for number, other in enumerate(stores) if _round_alike(store, other, features))


def _round_alike(store: Store, other: Store, features: Features) -> bool:
    """Sites and layers that the probes do not read play no part."""
    if store.encoding.bits != other.encoding.bits or store.rank != other.rank:
        return False
    if store.frame_digest == other.frame_digest:
        return True
    layers = features.layers
    return all(store.code_frame(site, layers).equals(other.code_frame(site, layers)) for site in features.sites)


def _rounding_refusal(stores: Sequence[Store], target: Target) -> str:
    problem = (
        f"The stores {store_names(stores)} round their values differently and have different "
        f"shares of positives, so a probe could learn {_label_text(target)} from the store that a row is in."
    )
    old = dict.fromkeys(store.files.location for store in stores if store.frame_depends_on_rows)
    if old:
        return f"{problem} Give those of format 1 the model's own frame: actcache upgrade {shlex.join(old)}"
    return f"{problem} Extract them all with the same --encoding, --rank and --dtype, on one kind of machine."


def _label_text(target: Target) -> str:
    return "the label" if target.category is None else f"the label '{target.category}'"
