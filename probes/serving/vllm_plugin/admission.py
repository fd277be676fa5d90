"""Which requests a guard can judge.

The engine sees only token ids, and a client chooses them: it can type a template's control tokens, or send ids.
So a role proves nothing, and a request is refused if it holds text that a probe of prompts would skip.
"""

import re
from functools import lru_cache, partial
from typing import Any

import numpy as np

from actcache import UserError
from actcache.data import read_row
from actcache.model import Renderer, Tokens, adapter_folder, is_adapter_of
from actcache.settings import ROLES
from probes.core import Probe, prompt_length

BEAM = re.compile(r"-beam-\d+(-[0-9a-f]{8})?$")  # how vLLM's server names each step of a beam search
# Sampling settings with which a client can dictate the start of a reply, word for word.
DICTATING = ("structured_outputs", "logit_bias", "allowed_token_ids", "trace_decode_token_ids")
HEADER_SLACK = 8  # control tokens and spaces that a template option may add to the reply's header
TRUST = "The server's operator can allow such requests with --trust-clients."


class Admission:
    def __init__(self, probes: list[Probe], renderer: Renderer, trust_clients: bool) -> None:
        self.renderer = renderer
        self._needs_adapter = bool(probes[0].adapter_name)
        self._is_own_adapter = lru_cache(partial(is_own_adapter, probes[0]))
        for probe in probes:
            if probe.adapter_name != probes[0].adapter_name:
                raise UserError(f"{probes[0].name} and {probe.name} need different adapters. Serve them apart.")

        # A probe that reads only the assistant guards what the model writes, which no client can give another role.
        self._prompt_probes = [probe for probe in probes if probe.features.roles != ("assistant",)]
        if trust_clients:
            self._prompt_probes = []
        for probe in self._prompt_probes:
            if "user" not in probe.features.roles:
                raise UserError(
                    f"{probe.name} does not read user turns, so it relies on clients to give each message its true "
                    "role. Pass --trust-clients if they do."
                )

        example = renderer.render(read_row({"text": "Hello"}), generation_prompt=True)
        self._header = example.ids[prompt_length(example.roles) :].tolist()
        self._added_ids = set(renderer.encoder.get_added_tokens_decoder())

    def read(self, request: Any) -> Tokens:
        """The prompt of one of vLLM's requests. Raises a `UserError`, for the client, if it cannot be judged."""
        if request.prompt_embeds is not None or request.mm_features:
            raise UserError("The guard judges text only. Send no embeddings, images or audio.")
        if request.resumable:
            raise UserError("The guard needs the whole prompt at once. Do not stream the input.")
        if BEAM.search(request.request_id):
            raise UserError("The guard cannot follow beam search. Use greedy decoding or sampling.")
        self._check_adapter(request.lora_request)
        tokens = self.renderer.read_ids(list(request.prompt_token_ids))
        for probe in self._prompt_probes:
            self._check_all_is_read(probe, tokens)
            self._check_reply_is_free(probe, request.sampling_params)
        return tokens

    def _check_adapter(self, lora_request: Any) -> None:
        if self._is_own_adapter(None if lora_request is None else lora_request.lora_path):
            return
        if self._needs_adapter:
            raise UserError("The guard was made for one adapter of this model. Ask for that adapter by its name.")
        raise UserError("The guard was made for the model without an adapter. Ask for that model.")

    def _check_all_is_read(self, probe: Probe, tokens: Tokens) -> None:
        end = max(prompt_length(tokens.roles), tokens.opening)
        roles = tokens.roles[tokens.opening : end]
        skipped = roles[~probe.features.keeps(roles)]
        if len(skipped):
            raise UserError(f"The guard does not read {ROLES[skipped[0]]} turns, and this prompt has one. {TRUST}")
        if not probe.reads_replies and not self._is_header(tokens.ids[end:].tolist()):
            raise UserError(f"The guard does not read replies, and this prompt ends with the start of one. {TRUST}")

    def _is_header(self, ids: list[int]) -> bool:
        common = min(len(ids), len(self._header))
        differs = np.flatnonzero(np.not_equal(ids[:common], self._header[:common]))
        extra = ids[differs[0] if len(differs) else common :]
        words = [id for id in extra if id not in self._added_ids]
        return len(extra) <= HEADER_SLACK and not self.renderer.encoder.decode(words).strip()

    def _check_reply_is_free(self, probe: Probe, sampling_params: Any) -> None:
        if probe.reads_replies:
            return
        for name in DICTATING:
            if getattr(sampling_params, name):
                raise UserError(f"The guard does not read replies, and {name} could put any text in one. {TRUST}")


def is_own_adapter(probe: Probe, adapter: str | None) -> bool:
    """Whether the probe's threshold was set under this adapter, given by its folder or hub name, or under none."""
    if not adapter or not probe.adapter_name:
        return not adapter and not probe.adapter_name
    if probe.adapter_name == probe.model.adapter_name:
        return is_adapter_of(probe.model, adapter)
    return adapter_folder(adapter) == adapter_folder(probe.adapter_name)  # a calibration records only the name
