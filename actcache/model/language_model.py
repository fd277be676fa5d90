"""One object for everything that can be loaded from a model's folder."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from actcache.model.configs import context_of
from actcache.model.loading import load_config, load_generation_config, load_model, load_tokenizer
from actcache.model.rendering import Renderer
from actcache.settings import ModelSpec


class LanguageModel:
    """Each part is loaded on first use, and only `model` fetches the weights."""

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
    def generation_config(self) -> Any:
        return load_generation_config(self.spec)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.spec)

    @cached_property
    def renderer(self) -> Renderer:
        return Renderer(self.tokenizer, self.template_options)

    @cached_property
    def model(self) -> Any:
        """The transformers model in eval mode, with its adapter in place."""
        return load_model(self.spec)
