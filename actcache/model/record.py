"""What stores and probe files record about their model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelIdentity:
    """A model by content. The names only say where to find it."""

    name: str
    revision: str | None  # hub commit
    weights: str  # digest of the config and the weights
    template: str  # digest of the tokenizer and its chat template
    adapter_name: str | None
    adapter: str | None  # digest of the adapter
