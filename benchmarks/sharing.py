"""Writing replies, and reading a log of chats, each beside the plain way in which rows share nothing."""

from collections.abc import Sequence

import numpy as np
import torch

from actcache.data.row import prompt_of
from actcache.model import Sampling, Tokens, attention_kernels
from actcache.model.replies import Prompt, write_replies
from actcache.settings import LengthLimit
from benchmarks import recomputing
from benchmarks.timing import seconds
from benchmarks.workbench import Workbench

PROMPTS = 128
REPLY_TOKENS = 384
TEMPERATURE = 0.7
FIXED_BATCH_TOKENS = {"cpu": 8192, "cuda": 32768}  # of prompts and their longest replies
CHATS = 12
TURNS = 5


def replies(bench: Workbench) -> None:
    """The two ways draw other replies, so each is timed by the token."""
    source = bench.source
    rows = [prompt_of(row) for row in bench.rows[:: max(1, len(bench.rows) // PROMPTS)][:PROMPTS]]
    exchanges, _ = source.renderer.render_all(rows, source.context, LengthLimit(), REPLY_TOKENS)
    prompts = [tokens.ids for tokens in exchanges]
    backbone = bench.backbone
    asked = [Prompt(ids, Sampling(REPLY_TOKENS, temperature=TEMPERATURE)) for ids in prompts]
    ours: list[tuple[int, list[int]]] = []
    plain: list[int] = []
    our_time = seconds(lambda: ours.extend(write_replies(backbone, source.checkpoint, asked, seed=0)))
    plain_time = seconds(lambda: plain.extend(_reply_lengths_of_generate(bench, prompts)))
    our_rate = bench.sheet.rate("Writing replies", sum(len(reply) for _, reply in ours), our_time)
    plain_rate = bench.sheet.rate("generate in fixed batches", sum(plain), plain_time)
    bench.sheet.figure("Writing replies / generate in fixed batches", our_rate / plain_rate)


def _reply_lengths_of_generate(bench: Workbench, prompts: Sequence[np.ndarray]) -> list[int]:
    """Sorted by length, in batches that run until their longest reply ends."""
    model = bench.backbone.model
    checkpoint = bench.source.checkpoint
    options = checkpoint.overrides | {"do_sample": True, "temperature": TEMPERATURE, "max_new_tokens": REPLY_TOKENS}
    waiting = sorted(prompts, key=len, reverse=True)
    lengths = []
    torch.manual_seed(0)
    while waiting:
        longest = len(waiting[0])
        size = max(1, FIXED_BATCH_TOKENS[bench.device] // (longest + REPLY_TOKENS))
        batch, waiting = waiting[:size], waiting[size:]
        padded = np.stack([np.pad(ids, (longest - len(ids), 0), constant_values=-1) for ids in batch])
        ids_RT = torch.from_numpy(padded).long().to(model.device)
        with attention_kernels():
            written_RT = model.generate(input_ids=ids_RT.clamp(min=0), attention_mask=ids_RT >= 0, **options)
        for reply in written_RT[:, longest:].tolist():
            lengths.append(next((place for place, id in enumerate(reply, 1) if id in checkpoint.end_ids), len(reply)))
    return lengths


def prefixes(bench: Workbench) -> None:
    """A chat is some exchanges one after another, and the log has a request for each of its turns."""
    exchanges = bench.exchanges[: CHATS * TURNS]
    requests = []
    for first in range(0, len(exchanges), TURNS):
        chat = exchanges[first : first + TURNS]
        ids = np.concatenate([chat[0].ids, *(tokens.ids[tokens.opening :] for tokens in chat[1:])])
        for stop in chat[0].opening + np.cumsum([tokens.length for tokens in chat]):
            requests.append(Tokens(ids[:stop], roles=np.zeros(stop, np.uint8), opening=chat[0].opening))
    backbone = bench.backbone
    recomputing.shared_opening(backbone, requests[:2])
    shared = seconds(lambda: recomputing.shared_opening(backbone, requests))
    whole = seconds(lambda: recomputing.plain_hooks(backbone, requests))
    bench.sheet.figure("A log of chats, with shared prefixes / each request whole", whole / shared)
