"""The LLM classifier baseline: a model fine-tuned to answer YES or NO about an exchange."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache import UserError
from actcache.data import Message, Row
from actcache.model import LanguageModel, load_model, pick_dtype, transcript
from actcache.settings import LengthLimit
from actcache.support import log, progress
from pipeline.baselines.config import Classifier
from pipeline.baselines.finetuning import Example, batches, fine_tune, target_logits

INSTRUCTION = "Answer YES or NO."
ANSWERS = ("NO", "YES")  # for the labels 0 and 1
SEAM_TOKENS = 8  # spare room, since tokens may merge differently where a transcript meets the template


class LlmClassifier:
    """Its weights are kept in `folder`: an adapter, or with `method="full"` a whole model."""

    def __init__(
        self, language: LanguageModel, settings: Classifier, *, method: str, folder: Path, limit: LengthLimit
    ) -> None:
        self.language = language
        self.spec = language.spec
        self.settings = settings
        self.is_full = method == "full"
        self.folder = folder
        self.limit = limit
        self._model: Any = None
        self.answer_ids = [self._encode(word).ids[0] for word in ANSWERS]
        if len(set(self.answer_ids)) < len(ANSWERS):
            raise UserError(f"{self.spec.name} begins YES and NO with the same token, so it cannot be a classifier.")

    def train(self, rows: Sequence[Row]) -> None:
        """Fine-tune on those rows that have a label."""
        labels = [row.label for row in rows if row.label is not None]
        if not labels:
            raise UserError("No training row has a label for the classifier. Label the rows, or set label_column.")
        prompts = self._prompts([row for row in rows if row.label is not None])
        examples = [self._example(prompt, label) for prompt, label in zip(prompts, labels, strict=True)]
        lr = self.settings.full_lr if self.is_full else self.settings.lr
        fine_tune(self.spec, examples, self.settings.model_copy(update={"lr": lr}), self.folder, full=self.is_full)

    def load(self) -> Any:
        """The trained model, which stays loaded."""
        if self._model is None and self.is_full:
            # The folder holds float32, which would otherwise decide the dtype.
            dtype = pick_dtype(self.spec, self.language.config)
            self._model = load_model(replace(self.spec, name=str(self.folder), dtype=dtype))
        elif self._model is None:
            self._model = load_model(replace(self.spec, adapter=str(self.folder)))
        return self._model

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> np.ndarray:
        """The logit of YES minus that of NO."""
        # The model never reads an example's last token, so either answer will do.
        examples = [self._example(prompt, label=0) for prompt in self._prompts(rows)]
        scores = np.empty(len(rows))
        model = self.load()
        head = model.get_output_embeddings()
        with head.register_forward_hook(self._answer_logits), progress("Classifying", len(rows), "row") as bar:
            for indices in batches(model, examples):
                logits = target_logits(model, [examples[index] for index in indices])
                no, yes = logits.cpu().numpy().T
                scores[indices] = yes - no
                bar.update(len(indices))
        return scores

    def _answer_logits(self, head: Any, inputs: tuple[Tensor, ...], _output: Tensor) -> Tensor:
        """The two answers' logits in float32: bfloat16 takes so few values that exchanges would tie."""
        weight = head.weight[self.answer_ids].float()
        bias = None if head.bias is None else head.bias[self.answer_ids].float()
        return torch.nn.functional.linear(inputs[0].float(), weight, bias)

    def _example(self, prompt: np.ndarray, label: int) -> Example:
        return Example(ids=np.append(prompt, self.answer_ids[label]), targets=np.array([len(prompt)]))

    def _prompts(self, rows: Sequence[Row]) -> list[np.ndarray]:
        prompts = []
        truncated = 0
        for row in rows:
            whole = transcript(row)
            kept = self._within_limit(whole, row.id)
            if kept != whole:
                truncated += 1
            prompts.append(self._prompt(kept))
        if truncated:
            log.warning(f"Truncated {truncated} of {len(rows)} exchanges for the classifier.")
        return prompts

    def _prompt(self, text: str) -> np.ndarray:
        policy = Message("system", f"{self.settings.policy.strip()}\n{INSTRUCTION}")
        row = Row("classifier", (policy, Message("user", text)))
        return self.language.renderer.render(row, generation_prompt=True, live=False).ids

    @cached_property
    def _room(self) -> int:
        """How many tokens a transcript may have."""
        context = self.language.context or sys.maxsize
        beside_policy = context - len(self._prompt(".")) - SEAM_TOKENS
        return min(beside_policy, self.limit.max_tokens or sys.maxsize)

    def _within_limit(self, text: str, row_id: str) -> str:
        token_starts = [start for start, _ in self._encode(text).offsets]
        if len(token_starts) <= self._room:
            return text
        if self.limit.too_long == "refuse" or self._room < 1:
            raise UserError(f"The row '{row_id}' and the policy exceed the model's context. Set extract.max_tokens.")
        if self.limit.too_long == "keep-start":
            return text[: token_starts[self._room]]
        return text[token_starts[-self._room] :]

    def _encode(self, text: str) -> Any:
        return self.language.renderer.encoder.encode(text, add_special_tokens=False)
