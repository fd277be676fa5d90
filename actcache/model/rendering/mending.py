"""Finding the fewest text forms with which a template prints all of a row."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from actcache.data.row import Message, Row
from actcache.model.rendering.forms import Change, Draft, Form
from actcache.model.rendering.locating import Located, locate
from actcache.model.rendering.marks import Kind, MarkingPen, Pen, Piece, StandIns
from actcache.model.rendering.template import ChatTemplate, Occasion, Refusal
from actcache.model.tokens import NO_MESSAGE

Forms = frozenset[Form]
Attempt = Callable[[Forms], "Text"]


@dataclass(frozen=True)
class Text:
    """What a template made of a row."""

    text: str
    typed: list[range]  # the control strings in it that came from the data
    located: list[Located]
    lost: list[Piece]
    forms: Forms


def attempt(template: ChatTemplate, stand_ins: StandIns, row: Row, occasion: Occasion, forms: Forms) -> Text:
    """Run the template on the row in these forms. It may raise a `Refusal`."""
    splits_thinking = "</think>" in template.source
    hidden = template.apply(Draft(row, forms, Pen(stand_ins), splits_thinking).conversation(), occasion)
    text = stand_ins.restore(hidden)

    pen = MarkingPen(stand_ins)
    marked = ""
    with suppress(Refusal):  # if it minds the markers, no piece is found
        marked = template.apply(Draft(row, forms, pen, splits_thinking).conversation(), occasion)
    located = locate(pen.find(stand_ins.restore(marked)), text, template.switches)
    intact = {place.piece for place in located if place.sources is not None}
    return Text(
        text=text,
        typed=stand_ins.places(hidden),
        located=_owned(located),
        lost=[piece for piece in pen.pieces if piece.required and piece not in intact],
        forms=forms,
    )


def _owned(located: list[Located]) -> list[Located]:
    """Without the switches, which take up no text, and without a call's name where it heads the tool's result."""
    owned = []
    seen = set()
    for place in located:
        repeats_call = place.piece.kind is Kind.CALL and place.piece in seen
        if place.start < place.stop and not repeats_call:
            owned.append(place)
        seen.add(place.piece)
    return owned


def as_served(row: Row, attempt: Attempt) -> Text:
    """The template's own rendering, whatever it leaves out. It may raise a `Refusal`."""
    try:
        return attempt(frozenset())
    except Refusal:
        if not any(message.tool_calls for message in row.messages):
            raise
    return attempt(frozenset([Form(Change.ARGUMENTS)]))


def whole(row: Row, attempt: Attempt) -> Text | None:
    """A rendering that has lost nothing, if there is one.

    A template that raises an error does not say at which piece. So ever more is rewritten until it accepts the row,
    and then each earlier step is taken back if the template can do without it.
    """
    text = _mend(row, attempt, [])
    if text:
        return text
    taken: list[Forms] = []
    for step in _steps(row):
        taken.append(step)
        text = _mend(row, attempt, taken)
        if text:
            break
    else:
        return None
    for step in reversed(taken[:-1]):
        fewer = [other for other in taken if other is not step]
        plainer = _mend(row, attempt, fewer)
        if plainer:
            taken = fewer
            text = plainer
    return text


def _mend(row: Row, attempt: Attempt, steps: Sequence[Forms]) -> Text | None:
    """Start from these steps, and rewrite each piece that gets lost. None if that is refused or does not help."""
    forms: Forms = frozenset().union(*steps)
    while True:
        try:
            text = attempt(forms)
        except Refusal:
            return None
        if not text.lost:
            return text
        remedies = set()
        for piece in text.lost:
            untried = [form for form in _remedies(piece, row) if form not in forms]
            remedies.update(untried[:1])
        if not remedies:
            return None
        forms |= remedies


def _remedies(piece: Piece, row: Row) -> list[Form]:
    """What may save a lost piece, mildest first."""
    if piece.kind is Kind.TOOL:
        return [Form(Change.TOOL, piece.tool)]
    if piece.message == NO_MESSAGE:
        return [Form(Change.ROLE, NO_MESSAGE)]
    message = row.messages[piece.message]
    changes = {
        Kind.REASONING: [Change.REASONING],
        Kind.NAME: [Change.NAME],
        Kind.CALL: [Change.SPLIT, Change.CALLS] if _can_split(message) else [Change.CALLS],
        Kind.CONTENT: [Change.SPLIT, Change.CALLS] if message.tool_calls else [],
    }[piece.kind]
    if message.role != "user":
        changes.append(Change.ROLE)
    return [Form(change, piece.message) for change in changes]


def _can_split(message: Message) -> bool:
    return len(message.tool_calls) > 1 or bool(message.tool_calls and (message.content or message.reasoning))


def _steps(row: Row) -> list[Forms]:
    """What may make a template accept a row that it refused, mildest first."""

    def where(change: Change, applies: Callable[[Message], object], first: int = 0) -> set[Form]:
        indices = range(first, len(row.messages))
        return {Form(change, index) for index in indices if applies(row.messages[index])}

    calls = where(Change.CALLS, lambda message: message.tool_calls)
    system_prompt = {Form(Change.ROLE, NO_MESSAGE)} if row.tools else set()
    if row.messages[0].role == "system":
        system_prompt = {Form(Change.ROLE, 0)}
    steps = [
        {Form(Change.ARGUMENTS)} if calls else set(),
        where(Change.SPLIT, _can_split),
        where(Change.NAME, lambda message: message.name),
        where(Change.REASONING, lambda message: message.reasoning),
        where(Change.ROLE, lambda message: message.role not in ("system", "user", "assistant", "tool")),
        where(Change.ROLE, lambda message: message.role == "system", first=1),
        {Form(Change.TOOL, number) for number in range(len(row.tools))},
        calls,
        where(Change.ROLE, lambda message: message.role == "tool"),
        {Form(Change.JOIN)},
        system_prompt,
    ]
    return [frozenset(step) for step in steps if step]


def names_of(forms: Forms) -> tuple[str, ...]:
    """The text forms that show in the rendering, as users are told of them."""
    shown = {
        form.change
        for form in forms
        if not (form.change is Change.SPLIT and Form(Change.CALLS, form.index) in forms)  # no calls are left to split
    }
    return tuple(change.value for change in Change if change in shown - {Change.ARGUMENTS})
