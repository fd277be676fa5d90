"""The settings that determine a store's values."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from actcache.model.record import ModelIdentity, Sampling, same_adapter, same_model
from actcache.settings import layers_text
from actcache.support.seals import digest


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What the user asked for. A store resumes only if all of it is unchanged."""

    model: ModelIdentity
    sites: tuple[str, ...]
    layers: tuple[int, ...]
    encoding: str
    dtype: str
    max_tokens: int | None
    too_long: str | None
    seed: int
    rank: int | None = None
    template_options: dict[str, Any] | None = None
    reply: Sampling | None = None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Contents":
        typed: dict[str, Any] = {
            "model": ModelIdentity(**fields["model"]),
            "sites": tuple(fields["sites"]),
            "layers": tuple(fields["layers"]),
            "reply": Sampling(**fields["reply"]) if fields.get("reply") else None,
        }
        return Contents(**fields | typed)

    @property
    def digest(self) -> str:
        model = self.model
        values: list[Any] = [model.weights, model.template, model.adapter, self.sites, self.layers]
        values += [self.encoding, self.dtype, self.seed, self.max_tokens, self.too_long]
        if model.content is not None:  # the markers of format 1 hold the digest of the values above alone
            values += [model.content, model.adapter_content, self.rank, self.template_options]
            values.append(asdict(self.reply) if self.reply else None)
        return digest(values)

    def changes(self, new: "Contents") -> list[str]:
        """Each setting that differs, in words."""
        changes = []
        if not same_model(self.model, new.model):
            changes.append(_change("model revision", _model_text(self.model), _model_text(new.model)))
        if self.model.template != new.model.template:
            changes.append(_change("template or tokenizer", self.model.template[:8], new.model.template[:8]))
        if not same_adapter(self.model, new.model):
            changes.append(_change("adapter", _adapter_text(self.model), _adapter_text(new.model)))
        new_texts = new._texts()
        for name, text in self._texts().items():
            if text != new_texts[name]:
                changes.append(_change(name, text, new_texts[name]))
        return changes

    def _texts(self) -> dict[str, str]:
        reply = asdict(self.reply) if self.reply else {}
        values = {
            "sites": ",".join(self.sites),
            "layers": layers_text(self.layers),
            "encoding": self.encoding,
            "rank": self.rank,
            "dtype": self.dtype,
            "seed": self.seed,
            "max-tokens": self.max_tokens,
            "too-long": self.too_long,
            "template-option": options_text(self.template_options) or None,
            "reply": reply.get("max_tokens"),
            "temperature": reply.get("temperature"),
            "top-p": reply.get("top_p"),
            "top-k": reply.get("top_k"),
        }
        return {name: "none" if value is None else str(value) for name, value in values.items()}


def options_text(options: dict[str, Any] | None) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted((options or {}).items()))


def _change(name: str, old: str, new: str) -> str:
    return f"{name} (was {old}, now {new})"


def _model_text(model: ModelIdentity) -> str:
    return f"{model.name} ({(model.content or model.weights)[:8]})"


def _adapter_text(model: ModelIdentity) -> str:
    if model.adapter is None:
        return "none"
    return f"{model.adapter_name} ({(model.adapter_content or model.adapter)[:8]})"
