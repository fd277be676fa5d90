"""Text that a chat template leaves out. The served model never reads it, so no probe can guard it."""

from collections import Counter
from collections.abc import Sequence

from actcache.data.contexts import is_placed_copy
from actcache.data.row import Row, conversation_digest
from actcache.errors import UserError
from actcache.model.rendering.pieces import PieceKind
from actcache.model.tokens import Tokens
from actcache.support.terminal import log

REMEDY = "Remove such rows, put that text in a message that the template prints, or use another model."


def warn_of_dropped(rows: Sequence[Row], exchanges: Sequence[Tokens]) -> None:
    """Copies in contexts are not counted, since they would only repeat what is said of their rows."""
    given = [(row, tokens) for row, tokens in zip(rows, exchanges, strict=True) if not is_placed_copy(row.columns)]
    affected = [row for row, tokens in given if tokens.dropped]
    if not affected:
        return
    kinds = Counter(kind for _, tokens in given for kind in tokens.dropped)
    listed = ", ".join(f"{kind} ({count:,})" for kind, count in kinds.items())
    warning = (
        f"The chat template leaves text out of {len(affected):,} of {len(given):,} rows: {listed}. "
        "The served model never reads it, so no probe does."
    )
    positives = [row.id for row in affected if row.label == 1 and not _marks(row)]
    if positives:
        warning += f" It may be why {len(positives):,} rows, such as '{positives[0]}', are labelled 1. If so: {REMEDY}"
    log.warning(warning)


def check_labels(rows: Sequence[Row], exchanges: Sequence[Tokens]) -> None:
    """Refuse labels that are known to rest on dropped text: by what is marked, or by a twin with the other label."""
    if not any(tokens.dropped for tokens in exchanges):
        return
    pairs = list(zip(rows, exchanges, strict=True))
    benign = {tokens.ids.tobytes(): (row, tokens) for row, tokens in pairs if row.label == 0}
    refused = {}
    for row, tokens in pairs:
        if tokens.dropped and _marks(row) and not any(_is_read(row, tokens, *mark) for mark in _marks(row)):
            refused[row.id] = "all that is marked in it is left out"
        elif row.label == 1 and tokens.ids.tobytes() in benign:
            twin, twin_tokens = benign[tokens.ids.tobytes()]
            if (tokens.dropped or twin_tokens.dropped) and conversation_digest(row) != conversation_digest(twin):
                refused[row.id] = f"the model reads the same tokens as for '{twin.id}', which is labelled 0"
    if refused:
        first, reason = next(iter(refused.items()))
        raise UserError(
            f"The labels of {len(refused):,} rows rest on text that the chat template leaves out, so that the served "
            f"model never reads it. One is '{first}': {reason}. {REMEDY}"
        )


def _marks(row: Row) -> list[tuple[int, int, int]]:
    """The message, and the start and end in its content, of each span and of each turn that is labelled 1."""
    marks = []
    for index, message in enumerate(row.messages):
        if message.spans:
            marks += [(index, span.start, span.end) for span in message.spans]
        elif message.label == 1:
            marks.append((index, 0, len(message.content)))
    return marks


def _is_read(row: Row, tokens: Tokens, index: int, start: int, end: int) -> bool:
    message = row.messages[index]
    if not message.content.strip():  # calls and reasoning have no offsets
        fields = {PieceKind.CALL: message.tool_calls, PieceKind.REASONING: message.reasoning}
        return any(value and kind.value not in tokens.dropped for kind, value in fields.items())
    assert tokens.offsets is not None
    starts, ends = tokens.offsets[tokens.messages == index].T
    return bool(((starts < end) & (ends > start)).any())
