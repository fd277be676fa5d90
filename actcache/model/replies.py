"""Having the model write replies, in batches and repeatably. Shapes: R rows, T tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from actcache.errors import UserError
from actcache.model.configs import context_of, rope_switch
from actcache.model.record import SAMPLING_DEFAULTS, Sampling, sampling_used

# Prompt and reply tokens in one batch, which bounds the memory for keys and values.
CPU_TOKENS = 8192
GPU_TOKENS = 32768


def write_replies(model: Any, prompts: Sequence[np.ndarray], sampling: Sampling, seed: int) -> list[np.ndarray]:
    """The ids that the model writes after each prompt, with the token that ends the reply if it gets that far.

    The same prompts and seed give the same replies. A reply also ends where the model's context does.
    """
    if getattr(model, "lacks_head", False):
        raise UserError("This checkpoint has no language-model head, so it cannot write replies. Use a complete one.")
    sampling = sampling_used(sampling, model.generation_config)
    rooms = [_room_after(len(prompt), model, sampling) for prompt in prompts]
    replies: dict[int, np.ndarray] = {}
    device_type = model.device.type
    # All of them are seeded. Left unnamed, several devices would draw a warning.
    devices = [] if device_type == "cpu" else range(torch.get_device_module(device_type).device_count())
    with torch.random.fork_rng(devices, device_type=device_type):
        torch.manual_seed(seed)
        for rows in _batches(model, [len(prompt) for prompt in prompts], rooms):
            written = _write_or_split(model, [prompts[row] for row in rows], sampling, rooms[rows[0]])
            replies.update(zip(rows, written, strict=True))
    return [replies[row] for row in range(len(prompts))]


def _room_after(length: int, model: Any, sampling: Sampling) -> int:
    context = context_of(model.config)
    if context is None:
        return sampling.max_tokens
    if length >= context:
        raise UserError(
            f"A prompt of {length:,} tokens leaves no room for a reply in the model's context of {context:,}. "
            "Shorten or remove that row."
        )
    return min(sampling.max_tokens, context - length)


def _batches(model: Any, lengths: list[int], rooms: list[int]) -> Iterator[list[int]]:
    """The rows of each batch, longest first. Rows of one batch have the same room for their replies."""
    budget = CPU_TOKENS if model.device.type == "cpu" else GPU_TOKENS
    switch = rope_switch(model.config)
    waiting = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while waiting:
        longest = waiting[0]
        width = lengths[longest] + rooms[longest]
        size = 1 if switch and width > switch else max(1, budget // width)
        batch = [row for row in waiting[:size] if rooms[row] == rooms[longest]]
        yield batch
        waiting = waiting[len(batch) :]


def _write_or_split(model: Any, prompts: list[np.ndarray], sampling: Sampling, room: int) -> list[np.ndarray]:
    try:
        return _write(model, prompts, sampling, room)
    except torch.OutOfMemoryError as error:
        if len(prompts) == 1:
            raise UserError(
                f"Out of GPU memory while replying to a prompt of {len(prompts[0]):,} tokens. "
                "Use a larger GPU or --device spread."
            ) from error
    # Outside the handler, whose traceback holds on to the failed batch's tensors.
    torch.cuda.empty_cache()
    half = len(prompts) // 2
    first = _write_or_split(model, prompts[:half], sampling, room)
    return first + _write_or_split(model, prompts[half:], sampling, room)


def _write(model: Any, prompts: list[np.ndarray], sampling: Sampling, room: int) -> list[np.ndarray]:
    rows = [torch.tensor(prompt, dtype=torch.long) for prompt in prompts]
    ids_RT = pad_sequence(rows, batch_first=True, padding_side="left")
    attended_RT = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    # A repetition penalty counts padding as text, so each row is padded with a token that it has anyway.
    first_R1 = torch.stack([row[:1] for row in rows])
    ids_RT = torch.where(attended_RT.bool(), ids_RT, first_R1)

    options: dict[str, Any] = {"do_sample": False}
    if sampling.temperature:
        options = {name: getattr(sampling, name) for name in SAMPLING_DEFAULTS}
        options |= {"do_sample": True, "temperature": float(sampling.temperature)}
    written_RT = model.generate(
        input_ids=ids_RT.to(model.device),
        attention_mask=attended_RT.to(model.device),  # `generate` derives the positions from it
        max_new_tokens=room,
        max_length=None,
        pad_token_id=0,
        num_beams=1,
        num_return_sequences=1,
        use_cache=True,
        disable_compile=True,
        return_dict_in_generate=False,
        **options,
    )
    replies_RT = written_RT[:, ids_RT.shape[1] :].cpu().numpy().astype(np.int32)
    return [_up_to_end(reply, model.generation_config.eos_token_id) for reply in replies_RT]


def _up_to_end(reply: np.ndarray, end_ids: int | list[int] | None) -> np.ndarray:
    ends = np.flatnonzero(np.isin(reply, [] if end_ids is None else end_ids))
    return reply[: ends[0] + 1] if len(ends) else reply
