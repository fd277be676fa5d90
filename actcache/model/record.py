"""What stores and probe files record about their model. Importing this needs neither torch nor transformers."""

from dataclasses import dataclass, field, replace
from typing import Any

from actcache.errors import UserError
from actcache.settings import check_positive

# Goes up whenever some row would get other token ids or roles than before.
RENDERING = 3
# What transformers uses where a generation config is silent.
SAMPLING_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}


@dataclass(frozen=True)
class ModelIdentity:
    """A model by content. The names only say where to find it."""

    name: str
    revision: str | None  # hub commit
    weights: str  # digest of the config and of samples of the weights
    template: str  # digest of the tokenizer and its chat template
    adapter_name: str | None
    adapter: str | None  # digest of the adapter, or of samples of a large one
    content: str | None = None  # digest of every byte of the config, weights and code; format 1 has none
    adapter_content: str | None = None  # the same for the adapter
    # Its text, or several by their names. It is empty if the model has none, and None in a file that does not say.
    chat_template: str | dict[str, str] | None = field(default=None, compare=False, repr=False)


def same_model(first: ModelIdentity, second: ModelIdentity) -> bool:
    """Whether the base models are the same, by the best digest that both have."""
    if first.content and second.content:
        return first.content == second.content
    return first.weights == second.weights


def same_adapter(first: ModelIdentity, second: ModelIdentity) -> bool:
    """Whether both have the same adapter, or both have none."""
    if first.adapter_content and second.adapter_content:
        return first.adapter_content == second.adapter_content
    return first.adapter == second.adapter


@dataclass(frozen=True)
class Sampling:
    """How replies are written. A setting that is None is left to the model's own generation config."""

    max_tokens: int
    temperature: float | None = None  # 0 is greedy decoding
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token

    def __post_init__(self) -> None:
        check_positive(**{"The length of a reply": self.max_tokens})
        if self.temperature is not None and not 0 <= self.temperature < float("inf"):
            raise UserError(f"The temperature must be 0, for greedy decoding, or above, not {self.temperature}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"top-k must be 0, to keep every token, or above, not {self.top_k}.")

    def other_kind(self) -> "Sampling":
        """Greedy if this samples, and sampled at temperature 1 if this is greedy. Nothing may be left open."""
        return replace(self, temperature=0.0 if self.temperature else 1.0)


def sampling_used(sampling: Sampling, generation_config: Any) -> Sampling:
    """The same sampling with nothing left open: what to record beside the replies."""
    values: dict[str, Any] = {}
    for name, default in SAMPLING_DEFAULTS.items():
        candidates = [getattr(sampling, name), getattr(generation_config, name, None), default]
        values[name] = next(value for value in candidates if value is not None)
    nothing_asked = all(getattr(sampling, name) is None for name in SAMPLING_DEFAULTS)
    if nothing_asked and not generation_config.do_sample:
        values["temperature"] = 0.0
    return Sampling(max_tokens=sampling.max_tokens, **values)
