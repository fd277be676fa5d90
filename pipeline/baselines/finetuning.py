"""Fine-tuning a language model on chosen tokens: the one loop behind the classifier and the cipher adapters."""

import json
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.model import CPU_BATCH, GPU_BATCH, load_config, load_model, load_tokenizer, padded_ids, pick_dtype
from actcache.settings import ModelSpec
from actcache.support import cut_batches, import_extra, progress
from pipeline.baselines.settings import Tuning

FACTS = "training.json"


class Example(NamedTuple):
    ids: np.ndarray
    targets: np.ndarray  # the positions of the tokens to predict, none of them 0


def batches(model: Any, examples: Sequence[Example]) -> Iterator[list[int]]:
    order = sorted(range(len(examples)), key=lambda number: -len(examples[number].ids))
    limits = CPU_BATCH if model.device.type == "cpu" else GPU_BATCH
    return (order[run] for run in cut_batches([len(examples[number].ids) for number in order], *limits))


def target_logits(model: Any, examples: Sequence[Example]) -> Tensor:
    """[targets, vocabulary]. The LM head runs on those positions alone."""
    rows = np.repeat(np.arange(len(examples)), [len(example.targets) for example in examples])
    positions = np.concatenate([example.targets for example in examples]) - 1

    def select(_head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][rows, positions][None]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        ids_RT = padded_ids([example.ids[:-1] for example in examples]).to(model.device)
        return model(input_ids=ids_RT, use_cache=False).logits[0].float()


def _trainable(spec: ModelSpec, tuning: Tuning, full: bool) -> tuple[Any, AbstractContextManager]:
    if spec.adapter:
        raise UserError("Fine-tuning starts from a model without an adapter. Merge it, or leave it out.")
    peft, dtype = None if full else import_extra("peft", "peft"), pick_dtype(spec, load_config(spec))
    # Small updates vanish in bfloat16, so trained weights stay float32.
    model = load_model(replace(spec, dtype="float32" if full else dtype))
    if model.device.type == "cuda":
        model.gradient_checkpointing_enable()
    if peft:
        lora = {"r": tuning.rank, "lora_alpha": tuning.alpha, "lora_dropout": tuning.dropout}
        model = peft.get_peft_model(model, peft.LoraConfig(**lora, target_modules="all-linear", task_type="CAUSAL_LM"))
    return model.train(), torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == "bfloat16")


def fine_tune(spec: ModelSpec, examples: Sequence[Example], tuning: Tuning, out: Path, full: bool = False) -> None:
    """Write a LoRA adapter, or with `full` a whole model, to the new folder `out`, which appears only when done."""
    torch.manual_seed(0)
    model, precision = _trainable(spec, tuning, full)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    per_epoch, random = math.ceil(len(examples) / tuning.batch_size), np.random.default_rng(0)
    steps = tuning.steps or per_epoch
    order = [
        rows
        for _ in range(math.ceil(steps / per_epoch))
        for rows in np.array_split(random.permutation(len(examples)), per_epoch)
    ]
    optimiser = torch.optim.AdamW(weights, tuning.lr, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    losses, start = [], time.perf_counter()
    for rows in progress("Fine-tuning", steps, "step", order[:steps]):
        step = [examples[row] for row in rows]
        targets, total = sum(len(example.targets) for example in step), 0.0
        for members in batches(model, step):
            batch = [step[member] for member in members]
            wanted = torch.from_numpy(np.concatenate([example.ids[example.targets] for example in batch])).long()
            with precision:
                logits = target_logits(model, batch)
            loss = torch.nn.functional.cross_entropy(logits, wanted.to(logits.device), reduction="sum") / targets
            loss.backward()
            total += loss.item()
        if not math.isfinite(total):
            raise UserError("Fine-tuning diverged. Lower its lr.")
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        losses.append(total)
    facts = {"parameters": sum(map(torch.numel, weights)), "seconds": time.perf_counter() - start, "losses": losses}
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        model.save_pretrained(staged := Path(scratch, "model"))
        if full:
            load_tokenizer(spec).save_pretrained(staged)
        (staged / FACTS).write_text(json.dumps(facts))
        staged.rename(out)


def training_facts(folder: Path) -> dict[str, Any]:
    """The trained parameters, the seconds taken, and the loss at each step."""
    return json.loads((folder / FACTS).read_bytes())
