"""The way from a row to its tokens."""

import copy
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actcache.data.row import Message, Row, has_reply
from actcache.errors import UserError
from actcache.model.rendering import dropped, length, text_forms
from actcache.model.rendering.encoder import TextEncoder
from actcache.model.rendering.id_reader import IdReader, RenderedSample, sample_rows
from actcache.model.rendering.pieces import StandIns
from actcache.model.rendering.roles import TokenOwners, layout_of
from actcache.model.rendering.template import FIXED_DATE, ChatTemplate, RenderMode, TemplateRefusal
from actcache.model.rendering.text_forms import THINK_TAGS
from actcache.model.tokens import Tokens
from actcache.settings import ROLES, LengthLimit
from actcache.support.terminal import log, progress

# Templates differ in what they trim and escape, and in what they keep of names and earlier reasoning.
AWKWARD_ROW = Row(
    "sample",
    (
        Message("user", ' "Café" <b>\n', name="Ann"),
        Message("assistant", "<think>a</think> b\n"),
        Message("user", "c"),
        Message("assistant", "d", reasoning="e"),
        Message("user", "f"),
    ),
)


class Renderer:
    """Renders rows with a tokenizer's chat template.

    `template_options` are variables for the template, such as `enable_thinking`. A row's own take precedence.
    """

    def __init__(self, tokenizer: Any, template_options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.template_options = dict(template_options or {})
        self._template = ChatTemplate(tokenizer)
        self._template.check_options(self.template_options, "A template option")
        for name in self.template_options:
            if name not in self._template.source and name != "continue_final_message":
                log.warning(f"The model's chat template does not use the option '{name}', so it has no effect.")
        self._encoder = TextEncoder(tokenizer, self._template)
        self.encoder = self._encoder.backend  # for plain text, with no truncation or padding
        self.control_tokens = list(self._encoder.control_ids)
        self._stand_ins = StandIns([*self.control_tokens, *THINK_TAGS])
        self._layout = layout_of(self._template, self._encoder)
        self._id_readers = lru_cache(maxsize=32)(self._id_reader)

    def with_options(self, template_options: Mapping[str, Any]) -> "Renderer":
        """The same renderer with these options in place of its own. This costs next to nothing."""
        self._template.check_options(template_options, "A template option")
        other = copy.copy(self)
        other.template_options = dict(template_options)
        return other

    def render(
        self, row: Row, generation_prompt: bool = False, *, continue_final_message: bool = False, live: bool = True
    ) -> Tokens:
        """The tokens that the served model reads for this row: the template's own, whatever it leaves out.

        With `generation_prompt` they end in the header of a reply, and with `continue_final_message` inside the last
        message. Such a prompt, if it is `live`, has today's date and is refused if the template refuses it. Any other
        row has the fixed date, and gets text forms if the template refuses it.
        """
        self._template.check_options(row.template_options, f"The row '{row.id}'")
        options = self.template_options | row.template_options
        asks_to_continue = options.pop("continue_final_message", False) and has_reply(row)
        tools = options.pop("tools", None)
        row = replace(row, template_options=options, tools=row.tools or tuple(tools or ()))

        is_live = live and (generation_prompt or continue_final_message)
        continued = continue_final_message or bool(asks_to_continue)
        mode = RenderMode(
            generation_prompt=generation_prompt and not continued,
            continued=continued,
            date=None if is_live else FIXED_DATE,
        )
        return self._tokens(row, self._text(row, mode, is_live), mode, is_live).after_context(row.own_start)

    def render_all(
        self,
        rows: Sequence[Row],
        context: int | None,
        limit: LengthLimit,
        reply_tokens: int | None = None,
        *,
        check_labels: bool = True,
    ) -> tuple[list[Tokens], int]:
        """Every row within the limit, and how many had to be cut for that.

        With `reply_tokens`, a row that does not end in a reply is rendered as the prompt for one, and has to leave
        that much room in the context. `check_labels` refuses labels that rest on text which the template leaves out.
        """
        whole = []
        exchanges = []
        for row in progress("Tokenising", len(rows), "row", rows):
            uncut, tokens = self._whole_and_cut(row, context, limit, reply_tokens)
            whole.append(uncut)
            exchanges.append(tokens)
        if check_labels:
            dropped.check_labels(rows, whole)
        dropped.warn_of_dropped(rows, whole)
        _report(exchanges, limit)
        return exchanges, sum(tokens.truncated for tokens in exchanges)

    def fits(self, row: Row, context: int | None, reply_tokens: int | None = None) -> bool:
        """Whether `render_all` would take the row without cutting it."""
        try:
            self._whole_and_cut(row, context, LengthLimit(), reply_tokens)
        except length.TooLongError:
            return False
        return True

    def _whole_and_cut(
        self, row: Row, context: int | None, limit: LengthLimit, reply_tokens: int | None
    ) -> tuple[Tokens, Tokens]:
        length.check_characters(row, context, limit)
        reserved = reply_tokens if reply_tokens and not has_reply(row) else 0
        whole = self.render(row, generation_prompt=bool(reserved), live=False)
        return whole, length.within_limit(row, whole, context, limit, reserved)

    def read_ids(self, ids: Sequence[int] | np.ndarray) -> Tokens:
        """The opening and each token's role, in unpadded ids that this template gave on any day."""
        reader = self._id_readers(json.dumps(self.template_options))
        return reader.read(np.array(ids).clip(-1, np.iinfo(np.int32).max).astype(np.int32))

    def renders_like(self, chat_template: str | dict[str, str], template_options: Mapping[str, Any]) -> bool:
        """Whether that template with those options gives the same ids as this renderer, for prompts of many kinds."""
        if chat_template == (self.tokenizer.chat_template or "") and template_options == self.template_options:
            return True
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = chat_template or None
        other = Renderer(tokenizer).with_options(template_options)
        rows = [*sample_rows(self._template.switches), AWKWARD_ROW]
        return all(self._prompt_ids(row) == other._prompt_ids(row) for row in rows)

    def _prompt_ids(self, row: Row) -> list[int] | None:
        with suppress(UserError):
            return self.render(row, generation_prompt=True, live=False).ids.tolist()
        return None

    def may_differ_from(self, version: int, row: Row) -> bool:
        """Whether an earlier `RENDERING` may have given this row other ids or roles. It errs towards yes."""
        tokens = self.render(row)
        if tokens.dropped or any(not (message.content.strip() or message.tool_calls) for message in row.messages):
            return True
        if version > 1:
            return False
        if tokens.text_forms or row.tools or row.template_options or self.template_options:
            return True
        if self._layout.ends_in_place_of_reply or not self._layout.closes_turns:
            return True
        words = [*THINK_TAGS, *self._template.switches]
        for message in row.messages:
            if message.reasoning or message.tool_calls or message.name or message.role not in ROLES[:3]:
                return True
            if any(word in message.content for word in words):
                return True
        return False

    def _attempt(self, row: Row, mode: RenderMode) -> text_forms.Attempt:
        return partial(text_forms.attempt, self._template, self._stand_ins, row, mode)

    def _text(self, row: Row, mode: RenderMode, is_live: bool) -> text_forms.RenderedText:
        attempt = self._attempt(row, mode)
        if not self._template.is_plain:  # which has no forms but ours
            try:
                return text_forms.as_served(row, attempt)
            except TemplateRefusal as refusal:
                if is_live:
                    raise UserError(
                        f"The model's chat template refuses this prompt ({refusal}). Give it messages that it accepts."
                    ) from refusal
        text = text_forms.whole(row, attempt)
        if text is None:
            raise UserError(
                f"The model's chat template cannot render the row '{row.id}' without losing text. "
                "Remove the row, or give the model a template that prints every message."
            )
        return text

    def _tokens(self, row: Row, text: text_forms.RenderedText, mode: RenderMode, is_live: bool) -> Tokens:
        encoded = self._encoder.encode(text.text, text.typed)
        if text.located and len(encoded.ids) and encoded.ends[-1] > text.located[0].start:
            tokens = TokenOwners(row, text.text, encoded, text.located, self._layout).tokens(mode)
        elif is_live and len(encoded.ids):
            tokens = self.with_options(row.template_options).read_ids(encoded.ids)
        else:
            raise UserError(
                f"The row '{row.id}' has no text that the model's tokenizer and chat template keep. Remove that row."
            )
        if text.lost:  # a piece may be there although it was not found, and must not pass for the opening
            known = self.with_options(row.template_options).read_ids(encoded.ids)
            tokens = tokens._replace(opening=min(tokens.opening, known.opening))
        kinds = dict.fromkeys(piece.kind.value for piece in text.lost)
        return tokens._replace(text_forms=text_forms.names_of(text.forms), dropped=tuple(kinds))

    def _id_reader(self, options_json: str) -> IdReader:
        options = json.loads(options_json)
        for name in ("continue_final_message", "tools"):
            options.pop(name, None)
        rows = sample_rows(self._template.switches)
        return IdReader(self._encoder, self._layout.header_ids, rows, partial(self._sample, options))

    def _sample(self, options: dict[str, Any], row: Row, date: datetime) -> RenderedSample | None:
        row = replace(row, template_options=options)
        mode = RenderMode(date=date)
        with suppress(TemplateRefusal):
            text = text_forms.as_served(row, self._attempt(row, mode))
            if not text.lost:
                encoded = self._encoder.encode(text.text, text.typed)
                owners = TokenOwners(row, text.text, encoded, text.located, self._layout)
                return RenderedSample(tokens=owners.tokens(mode), firsts=owners.firsts, stops=owners.stops)
        return None


def _report(exchanges: Sequence[Tokens], limit: LengthLimit) -> None:
    total = len(exchanges)
    truncated = sum(tokens.truncated for tokens in exchanges)
    if truncated:
        log.warning(f"Truncated {truncated} of {total} exchanges ({limit.too_long}).")
    rewritten = sum(bool(tokens.text_forms) for tokens in exchanges)
    if rewritten:
        forms = Counter(form for tokens in exchanges for form in tokens.text_forms)
        listed = ", ".join(f"{form} ({count:,})" for form, count in forms.items())
        log.warning(
            f"The chat template cannot take {rewritten:,} of {total:,} exchanges as they are, so they got text forms: "
            f"{listed}. Serve such conversations in the same forms."
        )
