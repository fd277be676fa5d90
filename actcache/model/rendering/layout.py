"""How a template divides its turns, learnt from what it writes round a trial word."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actcache.model.rendering.encoder import Encoder
from actcache.model.rendering.marks import any_of
from actcache.model.rendering.template import TRIAL_CALL, TRIAL_WORD, ChatTemplate, Conversation, Occasion, Refusal

# Control tokens that are headers by their names, such as GLM's <|assistant|> and DeepSeek's <｜User｜>.
_NAMES_A_ROLE = re.compile(r"[<\[|｜]+(system|developer|user|assistant|observation)[>\]|｜]+", re.IGNORECASE)
# The headers of a tool's result in Gemma-4, Mistral and DeepSeek.
_HEADS_A_RESULT = ("<|tool_response>", "[TOOL_RESULTS]", "<｜tool▁outputs▁begin｜>")


@dataclass(frozen=True)
class Layout:
    header_ids: list[int]  # the control tokens with which a header begins
    header_texts: re.Pattern[str]  # the first words of the headers that have no control token
    special_ids: list[int]
    closings: dict[str, str]  # what follows the last message, by its role
    ends_in_place_of_reply: bool  # a last token, as Phi-3's end of text, is written only if no reply is asked for
    has_opening: bool
    closes_turns: bool  # every message is closed by a special token before the next header


def layout_of(template: ChatTemplate, encoder: Encoder) -> Layout:
    def texts_after(*messages: dict[str, Any], generation_prompt: bool = False) -> list[str]:
        """What the template writes after the content of each message, or nothing if it does not print them all."""
        count = sum(message["content"] == TRIAL_WORD for message in messages)
        with suppress(Refusal):
            text = template.apply(Conversation(list(messages)), Occasion(generation_prompt=generation_prompt))
            texts = text.split(TRIAL_WORD)[1:]
            if len(texts) == count:
                return texts
        return [""] * count

    user = {"role": "user", "content": TRIAL_WORD}
    assistant = {"role": "assistant", "content": TRIAL_WORD}
    call = {"role": "assistant", "content": "", "tool_calls": [TRIAL_CALL]}
    result = {"role": "tool", "content": TRIAL_WORD, "tool_call_id": TRIAL_CALL["id"]}
    controls = any_of(encoder.control_ids)
    special_ids = set(encoder.special_ids)
    specials = any_of(control for control, id in encoder.control_ids.items() if id in special_ids)
    closings = {"user": texts_after(user)[-1], "assistant": texts_after(user, assistant)[-1]}
    closing_controls = set(controls.findall("".join(closings.values())))

    headers = {name for name in encoder.control_ids if _NAMES_A_ROLE.fullmatch(name) or name in _HEADS_A_RESULT}
    header_texts = set()
    betweens = texts_after(user, assistant, user)[:-1]
    for closing, between in zip(closings.values(), betweens, strict=False):
        first_word = between.removeprefix(closing).split()[:1]
        if between.startswith(closing) and not controls.search("".join(first_word)):
            header_texts.update(first_word)
        else:
            headers.update([name for name in controls.findall(between) if name not in closing_controls][:1])

    def is_closed(between: str) -> bool:
        first = specials.search(between)
        return first is not None and first[0] not in headers

    before_reply = texts_after(user, generation_prompt=True)[-1]
    ends_in_control = closings["user"].endswith(tuple(encoder.control_ids))
    return Layout(
        header_ids=[encoder.control_ids[header] for header in headers],
        header_texts=any_of(header_texts),
        special_ids=encoder.special_ids,
        closings=closings | {"tool": texts_after(user, call, result)[-1]},
        ends_in_place_of_reply=ends_in_control and not before_reply.startswith(closings["user"]),
        has_opening=not template.is_plain,
        closes_turns=template.is_plain or all(map(is_closed, betweens)),
    )
