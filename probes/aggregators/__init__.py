"""How token logits become a loss and a score. CONTRIBUTING.md explains how to add one to `AGGREGATORS`."""

from probes.aggregators.base import Aggregator, State, Streaming
from probes.aggregators.leaky import LeakyAttention
from probes.aggregators.multimax import MultiMax
from probes.aggregators.padding import ASSISTANT, Padding, Places
from probes.aggregators.pooled import Attention, LastToken, Logistic, Mean, MeanDifference, Softmax
from probes.aggregators.tokenwise import Token
from probes.aggregators.turns import TurnAttention
from probes.aggregators.windowed import RollingAttention, Swim, TopK, Windowed

AGGREGATORS: dict[str, type[Aggregator]] = {
    kind.name: kind
    for kind in (
        Mean,
        Softmax,
        Attention,
        RollingAttention,
        Swim,
        TopK,
        MultiMax,
        LeakyAttention,
        TurnAttention,
        Token,
        LastToken,
        MeanDifference,
        Logistic,
    )
}
DEFAULT_AGGREGATORS = tuple(name for name, kind in AGGREGATORS.items() if kind.by_default)

__all__ = [
    "AGGREGATORS",
    "ASSISTANT",
    "DEFAULT_AGGREGATORS",
    "Aggregator",
    "Padding",
    "Places",
    "State",
    "Streaming",
    "Windowed",
]
