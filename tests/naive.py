"""Every aggregator's equations, for one exchange at a time and in plain loops. Nothing here calls the product.

An aggregator is read only for its name and settings. To add one, give it a function in `REFERENCES`.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

USER, ASSISTANT = 1, 2


@dataclass
class Exchange:
    logits: torch.Tensor  # [tokens, columns]
    head: torch.Tensor
    roles: list
    label: float = 0.0
    token_labels: list | None = None  # -1 for none; the exchange's label on every token if not given
    key: int | None = None  # seeds the dropout in training


def bce(logits, label):
    return binary_cross_entropy_with_logits(logits, torch.full_like(logits, label), reduction="none")


def windows_of(z, width):
    return z.unfold(0, min(width, len(z)), 1)


def segvar_penalty(settings, windows, label):
    if settings.segvar == "off" or (settings.segvar == "neg" and label == 1):
        return 0
    p = torch.sigmoid(windows / settings.tau_s)
    mean = (p * windows).sum() / (p.sum() + 1e-8)
    return settings.segvar_weight * (p * (windows - mean) ** 2).sum() / (p.sum() + 1e-8)


def largest_ema(windows, gamma):
    averages = [windows[0]]
    for window in windows[1:]:
        averages.append((1 - gamma) * averages[-1] + gamma * window)
    return torch.stack(averages).max()


def noise(key, position):
    bits = key * 1_000_003 + position
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) % 2**32) * 0x45D9F3B % 2**32
    return bits / 2**32


def with_prior(z, log_weights):
    """Σ w z / (1 + Σ w): a softmax with one more token, of weight 1 and logit 0."""
    return torch.cat([log_weights, log_weights.new_zeros(1)]).softmax(0)[:-1] @ z


def plain(score, exchange):
    return score, bce(score, exchange.label)


def mean(settings, exchange):
    return plain(exchange.logits[:, 0].mean(), exchange)


def last_token(settings, exchange):
    return plain(exchange.logits[-1, 0], exchange)


def attention(settings, exchange):
    return plain(exchange.logits[:, -1].softmax(0) @ exchange.logits[:, 0], exchange)


def rmattn(settings, exchange):
    z = exchange.logits[:, :-1].relu() @ exchange.head[:-1] + exchange.head[-1]
    m = exchange.logits[:, -1]
    windows = (windows_of(m, settings.window).softmax(1) * windows_of(z, settings.window)).sum(1)
    return windows.max(), bce(windows.max(), exchange.label) + segvar_penalty(settings, windows, exchange.label)


def swim(settings, exchange):
    windows = windows_of(exchange.logits[:, 0], settings.window).mean(1)
    loss = (windows / settings.tau).softmax(0) @ bce(windows, exchange.label)
    return largest_ema(windows, settings.gamma), loss + segvar_penalty(settings, windows, exchange.label)


def sc_topk(settings, exchange):
    windows = windows_of(exchange.logits[:, 0], settings.window).mean(1)
    loss = bce(windows.topk(min(settings.k, len(windows))).values.mean(), exchange.label)
    return largest_ema(windows, settings.gamma), loss + segvar_penalty(settings, windows, exchange.label)


def multimax(settings, exchange):
    heads = exchange.head.view(settings.heads, -1)
    return plain(sum((exchange.logits.relu() @ head[:-1] + head[-1]).max() for head in heads), exchange)


def thinned(log_weights, exchange, share):
    dropped = [exchange.key is not None and noise(exchange.key, t) < share for t in range(len(log_weights))]
    return log_weights - 30 * torch.tensor(dropped)


def decayed_read(z, log_weights, first, t, decay):
    ages = torch.arange(t - first, -1, -1).to(z)
    return with_prior(z[first : t + 1], log_weights[first : t + 1] - decay * ages)


def leaky_attention(settings, exchange):
    z, m = exchange.logits.T

    def largest(log_weights):
        return torch.stack([decayed_read(z, log_weights, 0, t, settings.decay) for t in range(len(z))]).max()

    trained = largest(thinned(settings.sharpness * m, exchange, settings.token_dropout))
    target = 1 - settings.label_smoothing if exchange.label else settings.label_smoothing
    return largest(settings.sharpness * m), bce(trained, target) * (1 if exchange.label else settings.negative_weight)


def turn_attention(settings, exchange):
    z, m, lookout_z, lookout_m = exchange.logits.T
    roles = exchange.roles
    log_weights = settings.turn_sharpness * m
    log_weights_in_training = thinned(log_weights, exchange, 0.4)
    reads, reads_in_training = [], []
    pool_start = 0
    for t, role in enumerate(roles):
        if t == 0 or roles[t - 1] != role:
            turn_start, lookout_reads = t, []
            pool_start = pool_start if role == ASSISTANT else t
        lookout_reads.append(decayed_read(lookout_z, 0.15 * lookout_m, 0, t, 0.02))
        is_watched = role == ASSISTANT or t - turn_start >= settings.long_turn
        if is_watched or t + 1 == len(roles) or roles[t + 1] != role:
            reads.append(decayed_read(z, log_weights, pool_start, t, settings.turn_decay))
            reads_in_training.append(decayed_read(z, log_weights_in_training, pool_start, t, settings.turn_decay))
        if is_watched:
            reads.append(max(lookout_reads))
    lookout = SimpleNamespace(decay=0.02, sharpness=0.15, token_dropout=0.4, label_smoothing=0.05, negative_weight=3)
    _, lookout_loss = leaky_attention(lookout, replace(exchange, logits=exchange.logits[:, 2:]))
    turn_loss = bce(max(reads_in_training), 0.95) if exchange.label else 3 * bce(max(reads_in_training), 0.05)
    return max(reads), turn_loss + lookout_loss


def token(settings, exchange):
    z = exchange.logits[:, 0]
    labels = [exchange.label] * len(z) if exchange.token_labels is None else exchange.token_labels
    losses = [bce(logit, float(label)) for logit, label in zip(z, labels, strict=True) if label >= 0]
    return z.max(), torch.stack(losses).mean() if losses else 0 * z.sum()


# Each gives an exchange's score and its loss.
REFERENCES = {
    "mean": mean,
    "softmax": attention,
    "attention": attention,
    "rmattn": rmattn,
    "swim": swim,
    "sc-topk": sc_topk,
    "multimax": multimax,
    "leaky-attention": leaky_attention,
    "turn-attention": turn_attention,
    "token": token,
    "last-token": last_token,
    "mean-difference": mean,
    "logistic": mean,
}


def _role_list(roles, length):
    return [USER] * length if roles is None else [int(role) for role in roles]


def loss(aggregator, logits_TC, head, label, key=None, roles=None, token_labels=None):
    """`roles` are indices into ROLES; without them the exchange is one user turn."""
    exchange = Exchange(logits_TC, head, _role_list(roles, len(logits_TC)), label, token_labels, key)
    return REFERENCES[aggregator.name](aggregator, exchange)[1]


def score_of_logits(aggregator, logits_TC, head, roles=None):
    exchange = Exchange(logits_TC, head, _role_list(roles, len(logits_TC)))
    return REFERENCES[aggregator.name](aggregator, exchange)[0].item()


def score(probe, acts_TLH, roles=None):
    logits_TC = acts_TLH.flatten(1).double() @ probe.weight.flatten(1).double().T + probe.bias
    return score_of_logits(probe.aggregator, logits_TC, probe.head.double(), roles)
