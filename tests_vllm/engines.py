"""Starting vLLM on the CPU, in this process."""

import gc
import os
from contextlib import contextmanager
from unittest import mock

import cpu_stand_ins

CONTEXT = 192
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": CONTEXT,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 48,  # so that most prompts come in chunks
    "block_size": 32,
    "kv_cache_memory_bytes": 2**24,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}


@contextmanager
def engine(asynchronous=False, **options):
    from vllm import LLM

    gc.freeze()  # vLLM collects garbage several times as it starts, which takes seconds among so many modules
    with mock.patch.dict(os.environ, {cpu_stand_ins.ASYNC_SCHEDULING: "1" if asynchronous else ""}):
        llm = LLM(**OPTIONS | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def generate(llm, prompts, sampling, **options):
    """`prompts` are lists of ids, and `sampling` is a dict of settings for all of them, or one for each."""
    from vllm import SamplingParams

    each = [sampling] * len(prompts) if isinstance(sampling, dict) else sampling
    params = [SamplingParams(**{"seed": 0, "max_tokens": 8} | settings) for settings in each]
    return llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False, **options)
