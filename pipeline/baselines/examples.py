"""Token sequences of which some tokens are to be predicted, and a model's logits for those.

Shapes: R rows, T tokens, N targets, H hidden, V vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from actcache.model import CPU_BATCH, GPU_BATCH, padded_ids
from actcache.support import cut_batches


@dataclass(frozen=True)
class Example:
    ids: np.ndarray
    targets: np.ndarray  # the positions of the tokens to predict, none of them 0


def batches(model: Any, examples: Sequence[Example]) -> list[list[int]]:
    """The examples' indices, in batches of similar length that fit the model's device."""
    longest_first = sorted(range(len(examples)), key=lambda index: -len(examples[index].ids))
    lengths = [len(examples[index].ids) for index in longest_first]
    limits = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    return [longest_first[batch] for batch in cut_batches(lengths, *limits)]


def target_logits(model: Any, examples: Sequence[Example]) -> Tensor:
    """[N, V]. The LM head runs on those positions alone, which saves most of its memory."""
    target_counts = [len(example.targets) for example in examples]
    rows_N = np.repeat(np.arange(len(examples)), target_counts)
    # A token is predicted at the position before it.
    positions_N = np.concatenate([example.targets for example in examples]) - 1

    def keep_targets(_head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        hidden_RTH = inputs[0]
        return hidden_RTH[rows_N, positions_N].unsqueeze(0)

    ids_RT = padded_ids([example.ids[:-1] for example in examples]).to(model.device)
    with model.get_output_embeddings().register_forward_pre_hook(keep_targets):
        [logits_NV] = model(input_ids=ids_RT, use_cache=False).logits
    return logits_NV.float()
