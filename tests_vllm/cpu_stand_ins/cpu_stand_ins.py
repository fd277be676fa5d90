"""Lets vLLM's CUDA wheel run on a CPU, for the tests.

Triton's interpreter runs the model runner's own kernels. The few compiled ones that the wheel lacks are replaced here
with plain torch. Caches are [blocks, heads, tokens of a block, head size].
"""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention

ENVIRONMENT = {
    # By default vLLM reports its usage, and contacts an outside address to learn its own.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
ASYNC_SCHEDULING = "STAND_IN_ASYNC_SCHEDULING"  # set this variable to schedule as vLLM does on a GPU


def store_keys_and_values(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    tokens = torch.nonzero(slot_mapping >= 0).flatten()
    block_size = key_cache.shape[2]
    blocks = slot_mapping[tokens] // block_size
    places = slot_mapping[tokens] % block_size
    key_cache[blocks, :, places] = key[tokens]
    value_cache[blocks, :, places] = value[tokens]


def paged_attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    assert options["causal"] and not options["softcap"]
    assert options["alibi_slopes"] is None and options["s_aux"] is None
    window = options["sliding_window"]
    block_size = key_cache.shape[2]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        first_query = length - (rows.stop - rows.start)
        first_key = max(first_query - window + 1, 0) if window > 0 else 0  # vLLM may have freed the blocks before it
        positions = torch.arange(first_key, length)
        blocks = block_table[request, positions // block_size].long()
        keys = key_cache[blocks, :, positions % block_size]
        values = value_cache[blocks, :, positions % block_size]
        ages = torch.arange(first_query, length)[:, None] - positions
        visible = (ages >= 0) & (ages < window) if window > 0 else ages >= 0
        heads_first = [tensor.transpose(0, 1) for tensor in (query[rows], keys, values)]
        attended = scaled_dot_product_attention(*heads_first, visible, scale=options["scale"], enable_gqa=True)
        output[rows] = attended.transpose(0, 1)


def apply_grammar(_worker, logits, input_batch, request_ids, bitmask):
    """The interpreter cannot run this one of vLLM's Triton kernels."""
    ids = torch.arange(logits.shape[1])
    for request_id, words in zip(request_ids, torch.from_numpy(bitmask), strict=True):
        is_allowed = (words[ids // 32] >> ids % 32) & 1
        row = input_batch.cu_num_logits_np[input_batch.req_ids.index(request_id)]
        logits[row, is_allowed == 0] = -torch.inf


def install():
    from triton.runtime.interpreter import InterpreterBuilder
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    StructuredOutputsWorker.apply_grammar_bitmask = apply_grammar
    _cpu_ops.cpu_attn_reshape_and_cache = store_keys_and_values
    _cpu_ops.cpu_attention_with_kv_cache = paged_attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    topk_topp_sampler.HAS_TRITON = False
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None

    attend = CPUAttentionBackendImpl.forward
    configure = CpuPlatform.check_and_update_config
    load = InterpreterBuilder.create_masked_load

    def attend_or_zero(self, layer, query, key, value, kv_cache, attn_metadata, output, **options):
        if attn_metadata is None:  # a warm-up, whose uninitialised output would upset the interpreter
            return output.zero_()
        return attend(self, layer, query, key, value, kv_cache, attn_metadata, output, **options)

    def configure_like_a_gpu(config):
        configure(config)
        config.scheduler_config.async_scheduling = bool(os.environ.get(ASYNC_SCHEDULING))

    def load_with_any_mask(self, pointers, mask, *arguments):
        mask.data = mask.data.astype(bool)  # the interpreter turns the n-gram drafter's mask into numbers
        return load(self, pointers, mask, *arguments)

    InterpreterBuilder.create_masked_load = load_with_any_mask
    CPUAttentionBackendImpl.forward = attend_or_zero
    CpuPlatform.check_and_update_config = staticmethod(configure_like_a_gpu)
