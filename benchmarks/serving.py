"""What the vLLM guard adds to one step of decoding, at Llama-3.1-8B's shape. It needs neither vLLM nor a model.

python -m benchmarks.serving
"""

import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import click
import numpy as np
import torch
from torch import Tensor, nn

from actcache.model import ModelIdentity, Tokens
from actcache.settings import ROLES
from actcache.support import table
from probes.aggregators import AGGREGATORS
from probes.core import Features, Probe
from probes.core.projection import Projection
from probes.serving import Scorer
from probes.serving.release import ReleaseRule
from probes.serving.vllm_plugin.hooks import ProjectingHooks
from probes.serving.vllm_plugin.scoring import (
    HeldOutput,
    PrefixCursor,
    PrefixLogitCache,
    ProjectedTokens,
    RequestScorer,
)

CONFIG = SimpleNamespace(model_type="llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32)
STREAMS = (1, 64, 256)
BLOCK_SIZE = 16
PROMPT_TOKENS = 32
STEPS = 10 * BLOCK_SIZE  # a step that completes a block costs more


def random_probe(kind: str) -> Probe:
    """On the `mlp` site of every layer, with a threshold that nothing reaches."""
    aggregator = AGGREGATORS[kind]()
    layers = tuple(range(CONFIG.num_hidden_layers))
    no_rows = torch.zeros(0, dtype=torch.long)
    return Probe(
        name=kind,
        variant=kind,
        seed=0,
        aggregator=aggregator,
        features=Features("mlp", layers),
        model=ModelIdentity("random", None, "", "", None, None),
        signature="",
        weight=torch.randn(aggregator.columns, len(layers), CONFIG.hidden_size),
        bias=torch.zeros(aggregator.columns),
        head=aggregator.initial_head(torch.Generator()),
        trained_on=no_rows,
        validated_on=no_rows,
        calibration={"threshold": 1e9},
    )


def scoring_ms(probe: Probe, streams: int) -> float:
    """CPU time in vLLM's scheduler: keeping the logits for the prefix cache, scoring, holding and releasing."""
    prefixes = PrefixLogitCache(BLOCK_SIZE, capacity=10**6, is_cached=lambda _block: True)
    scorer = RequestScorer(Scorer(probe, rows=0), prefixes)
    prompt = Tokens(ids=np.zeros(PROMPT_TOKENS, np.int32), roles=np.full(PROMPT_TOKENS, ROLES.index("user")), opening=0)
    blocks = (PROMPT_TOKENS + STEPS) // BLOCK_SIZE
    cursors = [PrefixCursor([(stream, block) for block in range(blocks)]) for stream in range(streams)]
    states = [scorer.open(prompt, cursor, ReleaseRule([probe.threshold])) for cursor in cursors]
    sums_RTC = np.random.default_rng(0).normal(size=(streams, PROMPT_TOKENS + STEPS, len(probe.bias))).astype("float32")
    scorer.read([ProjectedTokens(state, 0, sums_RTC[row, :PROMPT_TOKENS]) for row, state in enumerate(states)])

    start = time.process_time()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + STEPS):
        scorer.read(
            [ProjectedTokens(state, position, sums_RTC[row, position, None]) for row, state in enumerate(states)]
        )
        for state in states:
            if not state.must_stop:
                state.release()
            state.held.append(HeldOutput(output=None, needs=position + 2))
    return 1000 * (time.process_time() - start) / STEPS


class Layer(nn.Module):
    """A decoder layer without attention over the cache, so a real step takes longer."""

    def __init__(self, attention: list[nn.Module], mlp: list[nn.Module]) -> None:
        super().__init__()
        self.self_attn = nn.Sequential(*attention)
        self.mlp = nn.Sequential(*mlp)

    def forward(self, hidden_NH: Tensor) -> Tensor:
        return self.mlp(self.self_attn(hidden_NH))


def layers_of(attention: list[nn.Module], mlp: list[nn.Module]) -> nn.ModuleList:
    """They share their weights, which are far too large for any cache of the device."""
    return nn.ModuleList(Layer(attention, mlp) for _ in range(CONFIG.num_hidden_layers))


def step_of(layers: nn.ModuleList, hidden_NH: Tensor) -> Callable[[], None]:
    def step() -> None:
        for layer in layers:
            layer(hidden_NH)

    return step


def cpu_hooks_ms(probe: Probe, streams: int) -> float:
    """CPU time of the hooks alone, on layers that compute nothing."""
    layers = layers_of(attention=[], mlp=[])
    ProjectingHooks(layers, CONFIG, Projection([probe]), max_tokens=streams)
    step = step_of(layers, torch.randn(streams, CONFIG.hidden_size, dtype=torch.bfloat16))
    step()
    start = time.process_time()
    for _ in range(20):
        step()
    return 1000 * (time.process_time() - start) / 20


def graph_of(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    step()  # libraries set themselves up on their first call, which a graph cannot record
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def gpu_ms(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        step()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / 10


def cuda_graph_row(probe: Probe, streams: int) -> list[str]:
    """A step as a CUDA graph, bare and with the hooks and their copy to the host."""

    def linear(inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=torch.bfloat16)

    hidden = CONFIG.hidden_size
    inner = 3 * CONFIG.intermediate_size // 2  # two matrices with the weights of Llama's three
    attention: list[nn.Module] = [linear(hidden, 5 * hidden // 4), linear(5 * hidden // 4, hidden)]
    mlp: list[nn.Module] = [linear(hidden, inner), linear(inner, hidden)]
    hidden_NH = torch.randn(streams, hidden, device="cuda", dtype=torch.bfloat16)
    bare = graph_of(step_of(layers_of(attention, mlp), hidden_NH))
    layers = layers_of(attention, mlp)
    hooks = ProjectingHooks(layers, CONFIG, Projection([probe], "cuda"), max_tokens=streams)
    hooked = graph_of(step_of(layers, hidden_NH))

    def guarded_step() -> Tensor:
        hooks.clear()
        hooked.replay()
        return hooks.sums_NC.to("cpu", non_blocking=True)

    guarded_step()
    if not hooks.sums_NC[:streams].isfinite().all():
        raise click.ClickException("The hooks did not run.")
    rounds = [(gpu_ms(bare.replay), gpu_ms(guarded_step)) for _ in range(7)]
    bare_ms, guarded_ms = map(statistics.median, zip(*rounds, strict=True))
    return [str(streams), f"{bare_ms:.2f}", f"{guarded_ms:.2f}", f"{guarded_ms / bare_ms - 1:.1%}"]


@click.command()
@click.option("--aggregator", default="turn-attention", show_default=True)
@torch.inference_mode()
def main(aggregator: str) -> None:
    """Time the guard's part of one step of decoding, at 1, 64 and 256 streams."""
    torch.set_num_threads(1)
    probe = random_probe(aggregator)
    rows = []
    for streams in STREAMS:
        scoring = statistics.median(scoring_ms(probe, streams) for _ in range(3))
        rows.append([str(streams), f"{scoring:.2f}", f"{cpu_hooks_ms(probe, streams):.2f}"])
    click.echo(f"Milliseconds of CPU time for each step, on one thread, with torch {torch.__version__}")
    click.echo(table(["streams", "scoring", "hooks on the CPU"], rows))
    if not torch.cuda.is_available():
        click.echo("There is no GPU, so the hooks were not timed inside a CUDA graph.")
        return
    click.echo(f"\nMilliseconds for each step as a CUDA graph, on {torch.cuda.get_device_name()}")
    click.echo(table(["streams", "bare", "with hooks", "added"], [cuda_graph_row(probe, count) for count in STREAMS]))


if __name__ == "__main__":
    main()
