"""Fine-tuning a language model on chosen tokens: the one loop behind the classifier and the cipher adapters.

Shapes: R rows, T tokens, N targets, H hidden, V vocabulary.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.model import CPU_BATCH, GPU_BATCH, load_config, load_model, load_tokenizer, padded_ids, pick_dtype
from actcache.settings import ModelSpec
from actcache.support import cut_batches, import_extra, library_versions, log, progress
from pipeline.baselines.config import Tuning
from pipeline.baselines.tuned import Tuned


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


def fine_tune(spec: ModelSpec, examples: Sequence[Example], tuning: Tuning, out: Path, *, full: bool = False) -> None:
    """Write a LoRA adapter, or with `full` a whole model, to the folder `out`."""
    torch.manual_seed(0)
    dtype = pick_dtype(spec, load_config(spec))
    # Small updates vanish in bfloat16, so trained weights stay float32. PEFT sees to that for its own.
    model = load_model(replace(spec, dtype="float32" if full else dtype))
    if model.device.type == "cuda":
        model.gradient_checkpointing_enable()
    if not full:
        model = _with_lora(model, tuning)
    model.train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    steps = _steps(examples, tuning)
    optimiser = torch.optim.AdamW(weights, lr=tuning.lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=len(steps))
    losses = []
    start = time.perf_counter()
    for step in progress("Fine-tuning", unit="step", items=steps):
        loss = _backward(model, step, dtype)
        if not math.isfinite(loss):
            raise UserError("Fine-tuning diverged. Lower its lr.")
        torch.nn.utils.clip_grad_norm_(weights, max_norm=1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(loss)
    tuned = Tuned(
        parameters=sum(weight.numel() for weight in weights),
        seconds=time.perf_counter() - start,
        losses=losses,
        versions=library_versions(),
    )
    tuned.save(out, [model, load_tokenizer(spec)] if full else [model])


def _with_lora(model: Any, tuning: Tuning) -> Any:
    peft = import_extra("peft", "peft")
    dropout = tuning.dropout
    if dropout and _has_stacked_experts(model):
        log.warning("PEFT allows no dropout on the experts of a mixture, so this LoRA trains without dropout.")
        dropout = 0.0
    config = peft.LoraConfig(
        r=tuning.rank, lora_alpha=tuning.alpha, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def _has_stacked_experts(model: Any) -> bool:
    return any("experts" in name and weight.ndim == 3 for name, weight in model.named_parameters())


def _steps(examples: Sequence[Example], tuning: Tuning) -> list[list[Example]]:
    """The examples of each step. Every epoch has its own order."""
    steps_in_epoch = math.ceil(len(examples) / tuning.batch_size)
    wanted = tuning.steps or steps_in_epoch
    generator = np.random.default_rng(0)
    steps: list[list[Example]] = []
    while len(steps) < wanted:
        for indices in np.array_split(generator.permutation(len(examples)), steps_in_epoch):
            steps.append([examples[index] for index in indices])
    return steps[:wanted]


def _backward(model: Any, step: Sequence[Example], dtype: str) -> float:
    """Add the gradient of the step's mean loss, one batch at a time, and return that loss."""
    target_count = sum(len(example.targets) for example in step)
    total = 0.0
    for indices in batches(model, step):
        batch = [step[index] for index in indices]
        with torch.autocast(model.device.type, dtype=torch.bfloat16, enabled=dtype == "bfloat16"):
            logits = target_logits(model, batch)
        wanted_ids = np.concatenate([example.ids[example.targets] for example in batch])
        wanted = torch.tensor(wanted_ids, dtype=torch.long, device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits, wanted, reduction="sum") / target_count
        loss.backward()
        total += loss.item()
    return total
