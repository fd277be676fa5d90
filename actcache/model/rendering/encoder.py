"""Text to token ids, such that a control string that came from the data stays text."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from actcache.errors import UserError
from actcache.model.rendering.template import ChatTemplate

_BOUNDARY = uuid.uuid4().hex  # in no one's text


@dataclass(frozen=True)
class EncodedText:
    """Token ids, and the characters of the text that each covers. Several tokens may cover one character."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __getitem__(self, tokens: slice) -> "EncodedText":
        return EncodedText(ids=self.ids[tokens], starts=self.starts[tokens], ends=self.ends[tokens])


def _encoded(encoding: Any, shift: int = 0) -> EncodedText:
    offsets = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2)
    # A token that the tokenizer itself puts at the end says that it is at 0.
    offsets = np.maximum.accumulate(offsets) + shift
    return EncodedText(ids=np.array(encoding.ids, np.int32), starts=offsets[:, 0], ends=offsets[:, 1])


class TextEncoder:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self.adds_specials = template.is_plain  # a template writes its own
        self.unknown_id = tokenizer.unk_token_id
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        if not self.adds_specials:
            self.backend.post_processor = None  # all that it would still do is trim spaces off the offsets
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = [id for id, token in added.items() if token.special]
        # Control tokens are the special ones and those that the template writes, such as Qwen's <tool_call>.
        self.control_ids = {
            token.content: id
            for id, token in added.items()
            if token.special or (token.content.strip() and token.content in template.source)
        }

    @cached_property
    def _speller(self) -> Tokenizer:
        """The same tokenizer, but it spells control strings out."""
        described = json.loads(self.backend.to_str())
        for token in described["added_tokens"]:
            token["special"] = token["content"] in self.control_ids
        speller = Tokenizer.from_str(json.dumps(described))
        speller.add_tokens([AddedToken(_BOUNDARY, normalized=False)])
        speller.encode_special_tokens = True
        return speller

    def encode(self, text: str, typed: Sequence[range]) -> EncodedText:
        """`typed` are the places of the control strings that must stay text."""
        usual = _encoded(self.backend.encode(text, add_special_tokens=self.adds_specials))
        if not typed:
            return usual
        is_control = np.isin(usual.ids, list(self.control_ids.values()))
        is_typed = np.zeros(len(usual.ids), bool)
        for place in typed:
            first = np.searchsorted(usual.ends, place.start, "right")
            stop = np.searchsorted(usual.starts, place.stop)
            is_typed[first:stop] = True
        if self.unknown_id is not None:  # which stands for other text, unless the text is its own name
            is_control &= (usual.ids != self.unknown_id) | is_typed
        forged = is_control & is_typed

        # The tokenizer treats each stretch between real control tokens by itself, so one can be encoded anew.
        parts = []
        real = np.flatnonzero(is_control & ~is_typed).tolist()
        for before, after in pairwise([-1, *real, len(usual.ids)]):
            stretch = usual[before + 1 : after]
            if forged[before + 1 : after].any():
                start = usual.ends[before] if before >= 0 else 0
                stretch = self._spell(text, int(start), int(stretch.ends[-1]))
            parts += [stretch, usual[after : after + 1]]
        return EncodedText(
            ids=np.concatenate([part.ids for part in parts]),
            starts=np.concatenate([part.starts for part in parts]),
            ends=np.concatenate([part.ends for part in parts]),
        )

    def _spell(self, text: str, start: int, stop: int) -> EncodedText:
        # SentencePiece puts a space before a text's first word, so a later stretch is encoded behind a token.
        lead = _BOUNDARY if start else ""
        encoding = self._speller.encode(lead + text[start:stop], add_special_tokens=False)
        spelt = _encoded(encoding, shift=start - len(lead))[1 if lead else 0 :]
        if set(self.control_ids.values()).intersection(spelt.ids.tolist()) - {self.unknown_id}:
            raise UserError("This tokenizer cannot spell a control token as text. Remove it from the data.")
        return spelt
