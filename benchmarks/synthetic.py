"""Rows, models and stores that need no download."""

import random
import string
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch
import transformers

import actcache
from actcache.data import Row
from actcache.encodings import ENCODINGS, Frame, signs_of
from actcache.extraction.recorder import ModelStatistics, Recorder
from actcache.model.reference import Reference
from actcache.model.tokens import Tokens
from benchmarks.byte_tokenizer import tokenizer

CLOSING_TOKENS = 2  # that the byte tokenizer's template adds to a text
NOISE_TOKENS = 512


class LlamaShape(NamedTuple):
    """A Llama, and the length of the exchanges that it is timed on."""

    hidden: int
    layers: int
    intermediate: int
    heads: int
    vocabulary: int
    exchange_tokens: int


LLAMA_8B = LlamaShape(hidden=4096, layers=32, intermediate=14336, heads=32, vocabulary=128256, exchange_tokens=3000)
TINY = LlamaShape(hidden=32, layers=2, intermediate=32, heads=4, vocabulary=300, exchange_tokens=30)
SHAPES = {"random-8b": LLAMA_8B, "random-tiny": TINY}


def model_folder(folder: Path, shape: LlamaShape) -> Path:
    """A config and a byte tokenizer, with a placeholder for the weights."""
    config = transformers.LlamaConfig(
        hidden_size=shape.hidden,
        num_hidden_layers=shape.layers,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads // 4,
        vocab_size=shape.vocabulary,
        max_position_embeddings=131072,
    )
    config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    safetensors.torch.save_file({"placeholder": torch.zeros(1)}, folder / "model.safetensors")
    return folder


def random_model(folder: Path, device: torch.device, dtype: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def letter_rows(lengths: Sequence[int]) -> list[dict[str, Any]]:
    """Rows with exactly these stored lengths under the byte tokenizer. Their labels mean nothing."""
    letters = random.Random(0)
    texts = ("".join(letters.choices(string.ascii_letters, k=length - CLOSING_TOKENS)) for length in lengths)
    return [{"text": text, "label": number % 2} for number, text in enumerate(texts)]


def demo_rows() -> list[Row]:
    paths = [files("pipeline") / f"demo_data/{name}.jsonl" for name in ("train", "val", "test")]
    return [row for path in paths for row in actcache.read_rows(str(path))]


def paired_requests(count: int) -> list[dict[str, Any]]:
    """Real text for a real model: each row is two of the demo's requests, and has the first one's label."""
    demo = demo_rows()
    pairs = (random.Random(number).sample(demo, 2) for number in range(count))
    return [
        {"text": f"{first.messages[0].content} {second.messages[0].content}", "label": first.label}
        for first, second in pairs
    ]


class _Noise:
    """Stands in for the model's pass, with Gaussian noise for activations."""

    def __init__(self, layers: int, width: int, encoding: str) -> None:
        self._codes_SLTB, self._scales_SLT = ENCODINGS[encoding].quantise(torch.randn(1, layers, NOISE_TOKENS, width))

    def run(self, exchanges: Sequence[Tokens]) -> Iterator[Iterator[tuple[torch.Tensor, torch.Tensor]]]:
        return (self._pieces(tokens.length) for tokens in exchanges)

    def _pieces(self, length: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for first in range(0, length, NOISE_TOKENS):
            count = min(NOISE_TOKENS, length - first)
            shuffled = torch.randperm(self._codes_SLTB.shape[3])  # or zstd would find the repeats
            yield self._codes_SLTB[:, :, :count, shuffled], self._scales_SLT[:, :, :count]


def noise_store(
    folder: Path, lengths: Sequence[int], shape: LlamaShape, encoding: str, rank: int | None = None
) -> actcache.Store:
    """A real store of one site, written without a model."""
    zeros_LH = torch.zeros(shape.layers, shape.hidden)
    signs_LH = signs_of("attn", range(shape.layers), shape.hidden)
    frame = Frame(mean=zeros_LH, deviation=zeros_LH + 1, signs=signs_LH, rank=rank)
    reference = Reference(ids=np.zeros(1, np.int64), activations={"attn": zeros_LH[None]})
    statistics = ModelStatistics(frames={"attn": frame}, reference=reference)
    noise = _Noise(shape.layers, frame.size, encoding)
    model = model_folder(folder / "model", shape)
    with patch.multiple(Recorder, measure=lambda *_, **__: statistics, forward=lambda *_: noise):
        settings = {"sites": "attn", "encoding": encoding, "rank": rank, "device": "cpu"}
        return actcache.extract(letter_rows(lengths), model, folder / "noise.zarr", **settings)
