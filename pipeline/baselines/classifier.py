"""The LLM classifier baseline: a model fine-tuned to answer YES or NO about an exchange."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actcache import UserError
from actcache.data import Message, Row
from actcache.model import Renderer, context_of, load_config, load_model, load_tokenizer, pick_dtype, plain_text
from actcache.settings import LengthLimit, ModelSpec
from actcache.support import log, progress
from pipeline.baselines.finetuning import Example, batches, fine_tune, target_logits
from pipeline.baselines.settings import Classifier

INSTRUCTION = "Answer YES or NO."


class LlmClassifier:
    """Kept in `folder`: an adapter, or with `method="full"` a whole model."""

    def __init__(self, spec: ModelSpec, settings: Classifier, method: str, folder: Path, limit: LengthLimit) -> None:
        self.spec, self.settings, self.full, self.folder, self.limit = spec, settings, method == "full", folder, limit
        self.renderer, self.config = Renderer(load_tokenizer(spec)), load_config(spec)
        self.answers = [self.renderer.encoder.encode(word, add_special_tokens=False).ids[0] for word in ("NO", "YES")]
        if len(set(self.answers)) < 2:
            raise UserError(f"{spec.name} begins YES and NO with the same token, so it cannot be a classifier.")

    def _prompt(self, row: Row, transcript: str) -> np.ndarray:
        messages = Message("system", f"{self.settings.policy.strip()}\n{INSTRUCTION}"), Message("user", transcript)
        return self.renderer.render(Row(row.id, messages), generation_prompt=True).ids

    def _examples(self, rows: Sequence[Row]) -> list[Example]:
        examples, truncated = [], 0
        frame = len(self._prompt(rows[0], ".")) + 8  # tokens may merge differently at the seams
        room = min(self.limit.max_tokens or 1 << 30, (context_of(self.config) or 1 << 30) - frame)
        for row in rows:
            transcript = plain_text(row, lambda text, _role: text).messages[0]["content"]
            if len(offsets := self.renderer.encoder.encode(transcript, add_special_tokens=False).offsets) > room:
                if self.limit.too_long == "refuse" or room < 1:
                    raise UserError(
                        f"The row '{row.id}' and the policy exceed the model's context. Set extract.max_tokens."
                    )
                keeps_start, truncated = self.limit.too_long == "keep-start", truncated + 1
                transcript = transcript[: offsets[room][0]] if keeps_start else transcript[offsets[-room][0] :]
            ids = np.append(self._prompt(row, transcript), self.answers[row.label or 0])
            examples.append(Example(ids, np.array([len(ids) - 1])))
        if truncated:
            log.warning(f"Truncated {truncated} of {len(rows)} exchanges for the classifier.")
        return examples

    def train(self, rows: Sequence[Row]) -> None:
        tuning = replace(self.settings, lr=self.settings.full_lr) if self.full else self.settings
        fine_tune(self.spec, self._examples(rows), tuning, self.folder, self.full)

    @cached_property
    def model(self) -> Any:
        if self.full:
            return load_model(replace(self.spec, name=str(self.folder), dtype=pick_dtype(self.spec, self.config)))
        return load_model(replace(self.spec, adapter=str(self.folder)))

    @torch.no_grad()
    def score(self, rows: Sequence[Row]) -> np.ndarray:
        """The logit of YES minus that of NO."""
        examples, scores = self._examples(rows), np.empty(len(rows))
        head = self.model.get_output_embeddings()
        answers_2H = head.weight[self.answers].float()

        def two_logits(_head: Any, inputs: tuple[torch.Tensor, ...], _output: Any) -> torch.Tensor:
            """In float32: bfloat16 logits take so few values that exchanges would tie."""
            bias = None if head.bias is None else head.bias[self.answers].float()
            return torch.nn.functional.linear(inputs[0].float(), answers_2H, bias)

        with head.register_forward_hook(two_logits), progress("Classifying", len(rows), "row") as bar:
            for members in batches(self.model, examples):
                scores[members] = target_logits(self.model, [examples[n] for n in members]).diff()[:, 0].cpu().numpy()
                bar.update(len(members))
        return scores
