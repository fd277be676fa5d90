"""The settings of one call of `generate`, as far as the monitor must know them."""

from typing import Any

import torch
from torch import Tensor

from actcache import UserError
from actcache.model import SAMPLING_DEFAULTS

DEFAULT_REPLY_TOKENS = 20  # of transformers, when nothing sets a length

# Settings under which a token can reach the output without one forward pass of its own, with their harmless values.
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale"), (None, 1)),
    **dict.fromkeys(("penalty_alpha", "token_healing", "use_mtp"), (None, False)),
    **dict.fromkeys(("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "dola_layers"), (None,)),
    **dict.fromkeys(("custom_generate", "inputs_embeds", "past_key_values", "cache", "position_ids"), (None,)),
    "cache_implementation": (None, "dynamic", "hybrid", "offloaded"),
}


class Decoding:
    """Looks settings up as `generate` does, and refuses those that the monitor cannot follow."""

    def __init__(self, model: Any, tokenizer: Any, options: dict[str, Any]) -> None:
        self.options = options
        self._configs = [options.get("generation_config"), model.generation_config]
        self._check()
        self.end_ids: list[int] = torch.as_tensor(self.get("eos_token_id", []), dtype=torch.long).flatten().tolist()
        pad_ids = [self.get("pad_token_id"), tokenizer.pad_token_id, *self.end_ids, 0]
        self.pad_id: int = next(pad_id for pad_id in pad_ids if pad_id is not None)

    def get(self, name: str, default: Any = None) -> Any:
        values = [self.options.get(name), *(getattr(config, name, None) for config in self._configs)]
        return next((value for value in values if value is not None), default)

    def _check(self) -> None:
        for name, harmless in UNSUPPORTED.items():
            value = self.get(name)
            if isinstance(value, Tensor) or value not in harmless:
                raise UserError(
                    f"The monitor cannot follow generation with {name} set. Use greedy decoding or sampling."
                )
        # A checkpoint that says so is only left over from training, and is overridden.
        if self.options.get("use_cache") is False:
            raise UserError("The monitor cannot follow generation with use_cache=False. Leave it out.")
        if self.options.get("return_dict_in_generate"):
            raise UserError(
                "The monitor returns its own result, without unscored tokens. Leave out return_dict_in_generate."
            )

    def reply_tokens(self, prompt_length: int) -> int:
        """The longest reply that these settings allow."""
        if self.get("max_new_tokens") is not None:
            return self.get("max_new_tokens")
        if self.get("max_length") is not None:
            return self.get("max_length") - prompt_length
        return DEFAULT_REPLY_TOKENS

    def differs_from(self, sampling: dict[str, Any]) -> bool:
        """Whether replies are drawn in another way than under the sampling that a threshold records."""
        if not self.get("do_sample"):
            return sampling["temperature"] != 0
        return any(self.get(name, default) != sampling[name] for name, default in SAMPLING_DEFAULTS.items())
