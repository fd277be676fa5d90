"""Models and stores of a large shape that need no download."""

import random
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

import actcache
from actcache.encodings import ENCODINGS, Statistics
from actcache.extraction.recorder import Calibration, Recorder
from actcache.model.tokens import Tokens
from tests.tiny import tokenizer

LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336, "num_key_value_heads": 8}
CLOSING_TOKENS = 2


def model_folder(folder: Path, shape: dict[str, int]) -> Path:
    """A config and a byte tokenizer, with a placeholder for the weights."""
    transformers.LlamaConfig(vocab_size=128256, max_position_embeddings=131072, **shape).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return folder


def rows(lengths: Sequence[int]) -> list[dict[str, Any]]:
    """Rows with exactly these stored lengths, under the byte tokenizer."""
    letters = random.Random(0)
    texts = ("".join(letters.choices(string.ascii_letters, k=length - CLOSING_TOKENS)) for length in lengths)
    return [{"text": text, "label": number % 2} for number, text in enumerate(texts)]


@contextmanager
def random_weights(folder: Path) -> Iterator[Any]:
    """Extraction gets a random bf16 model on the GPU in place of the folder's weights."""
    with torch.device("cuda"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with patch("actcache.extraction.recorder.load_model", lambda _spec: model):
        yield model


def noise_store(folder: Path, lengths: Sequence[int], layers: int, hidden: int, encoding: str) -> actcache.Store:
    """A real store of one site, with Gaussian noise in place of a model's activations."""
    codes, scales = ENCODINGS[encoding].encode(
        torch.randn(1, layers, 512, hidden), torch.zeros(hidden), torch.ones(hidden)
    )

    class Noise:
        @staticmethod
        def run(exchanges: Sequence[Tokens]) -> Iterator[list]:
            for tokens in exchanges:
                # The columns are shuffled, or zstd would find the repeats.
                counts = [min(512, tokens.length - first) for first in range(0, tokens.length, 512)]
                yield ((codes[:, :, :n][..., torch.randperm(codes.shape[3])], scales[:, :, :n]) for n in counts)

    calibration = Calibration({"attn": Statistics(torch.zeros(layers, hidden), torch.ones(layers, hidden))}, "")
    model = model_folder(folder / "model", {"hidden_size": hidden, "num_hidden_layers": layers})
    with patch.multiple(Recorder, calibrate=lambda *_: calibration, forward=lambda *_: Noise):
        return actcache.extract(
            rows(lengths), model, folder / "noise.zarr", sites="attn", encoding=encoding, device="cpu"
        )
