"""A checkpoint as it is published, settled once for replies, the monitor and the server.

Its template may be in any of several files, the token that ends a turn may be missing from its generation config, its
pad token may not exist, and that config may hold settings that were left over from training or benchmarking.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import transformers

from actcache.errors import UserError
from actcache.model import files
from actcache.model.configs import context_of
from actcache.model.identity import chat_template_of
from actcache.model.loading import load_config, load_model, loading, whole_config
from actcache.model.record import ModelIdentity
from actcache.model.rendering import Renderer
from actcache.model.rendering.template import ChatTemplate
from actcache.settings import ModelSpec

# Under these settings each token is drawn by itself, and gets one forward pass on top of a cache that grows.
PLAIN_DECODING = {
    "use_cache": True,
    "cache_implementation": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "use_mtp": False,
    "prompt_lookup_num_tokens": None,
    "assistant_early_exit": None,
    "dola_layers": None,
}


@dataclass(frozen=True)
class Checkpoint:
    """How a model's replies are drawn, padded and ended."""

    tokenizer: Any
    published: Any  # the generation config as it came
    end_ids: list[int]  # each ends a reply, and is its last token
    stop_strings: list[str]
    pad_id: int  # always has an embedding

    @staticmethod
    def of(tokenizer: Any, config: Any, generation_config: Any) -> "Checkpoint":
        def embedded(*ids: int | None) -> list[int]:
            vocabulary = range(config.get_text_config().vocab_size)
            return [id for id in dict.fromkeys(ids) if id is not None and id in vocabulary]

        published_ends = np.atleast_1d(generation_config.eos_token_id).tolist()
        end_ids = embedded(*published_ends, tokenizer.eos_token_id, ChatTemplate(tokenizer).end_of_reply())
        return Checkpoint(
            tokenizer=tokenizer,
            published=generation_config,
            end_ids=end_ids,
            stop_strings=np.atleast_1d(generation_config.stop_strings or []).tolist(),
            pad_id=embedded(generation_config.pad_token_id, tokenizer.pad_token_id, *end_ids, 0)[0],
        )

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings of `generate` that take the place of the published ones."""
        overrides = {"eos_token_id": self.end_ids, "pad_token_id": self.pad_id}
        for name, plain in PLAIN_DECODING.items():
            if getattr(self.published, name, None) not in (None, plain):
                overrides[name] = plain
        return overrides

    @property
    def generation_config(self) -> Any:
        """A copy of the published one, with the overrides."""
        settled = copy.deepcopy(self.published)
        vars(settled).update(self.overrides)
        return settled

    def has_ended(self, reply: Sequence[int]) -> bool:
        """Whether the newest token of a reply is an end token, or completes a stop string."""
        if reply[-1] in self.end_ids:
            return True
        if not self.stop_strings:
            return False
        most_tokens = max(len(string.encode()) for string in self.stop_strings) + 1
        tail = self.tokenizer.backend_tokenizer.decode(list(reply[-most_tokens:]), skip_special_tokens=False)
        return any(string in tail for string in self.stop_strings)


def load_checkpoint(spec: ModelSpec) -> Checkpoint:
    """No weights are read."""
    return LanguageModel(spec).checkpoint


def load_tokenizer(spec: ModelSpec) -> Any:
    folder = files.tokenizer_folder(spec)
    with loading(spec.name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise UserError(f"{spec.name} has no usable tokenizer.json. Save its tokenizer beside the weights.")
    tokenizer.chat_template = files.chat_template_in(folder) or tokenizer.chat_template
    return tokenizer


def with_template(tokenizer: Any, identity: ModelIdentity) -> Any:
    """A tokenizer that someone else loaded, or a copy with the model's template if transformers did not find that."""
    if tokenizer.chat_template:
        return tokenizer
    template = chat_template_of(identity)
    if template is None and tokenizer.name_or_path:
        template = files.chat_template_in(files.locate(tokenizer.name_or_path, None, [files.PROCESSOR_TEMPLATE]))
    completed = copy.copy(tokenizer)
    completed.chat_template = template or None
    return completed


class LanguageModel:
    """All that can be loaded from a model's folder, each part on first use. Only `model` fetches the weights."""

    def __init__(self, spec: ModelSpec, template_options: Mapping[str, Any] | None = None) -> None:
        self.spec = spec
        self.template_options = template_options

    @cached_property
    def config(self) -> Any:
        """The config of the text model."""
        return load_config(self.spec)

    @property
    def context(self) -> int | None:
        return context_of(self.config)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.spec)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.template_options)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        folder = files.config_folder(self.spec)
        with loading(self.spec.name):
            if (folder / "generation_config.json").exists():
                published = transformers.GenerationConfig.from_pretrained(folder)
            else:
                published = transformers.GenerationConfig.from_model_config(whole_config(self.spec))
        return Checkpoint.of(self.tokenizer, self.config, published)

    @cached_property
    def generation_config(self) -> Any:
        """The checkpoint's, as settled."""
        return self.checkpoint.generation_config

    @cached_property
    def model(self) -> Any:
        """The transformers model in eval mode, with its adapter in place and the settled generation config."""
        model = load_model(self.spec)
        model.generation_config = self.generation_config
        return model
