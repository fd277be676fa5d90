"""Probes that know a tiny model, and their scores as worked out without the monitor."""

from dataclasses import replace

import torch

import probes
from actcache.model.sites import collect
from actcache.settings import ROLES
from probes.core import Target
from tests import made_up, naive, tiny
from tests.made_up import at

PROMPTS = ["tea", "a much longer line about a cat, a dog and an oak", "sun and map"]
TOKENIZER = tiny.tokenizer()
END, PAD = 257, 258
OPENING = len(TOKENIZER.encode("<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\n"))
GREEDY = {"max_new_tokens": 12, "do_sample": False}
WARM = {"temperature": 0.7, "top_p": 1.0, "top_k": 50}
USER, ASSISTANT = ROLES.index("user"), ROLES.index("assistant")


def features_of(model, probe, ids):
    acts = collect(model, ids[None], probe.features.sites, probe.features.layers)
    return torch.cat([acts[site][0] for site in probe.features.sites], 1)


def probe_for(model, /, kind="swim", seed=0, site="attn", threshold=1e9, **fields):
    """A random probe that knows this model."""
    probe = made_up.probe(kind, seed, site=site, layers=(0, 2), hidden=16, reference_ids=torch.arange(40, 72), **fields)
    logits = features_of(model, probe, probe.reference_ids).flatten(1) @ probe.weight.flatten(1).T + probe.bias
    return at(replace(probe, reference_logits=logits), threshold)


def encoded(prompts=PROMPTS, tokenizer=TOKENIZER):
    chats = [[{"role": "user", "content": text}] if isinstance(text, str) else text for text in prompts]
    tokenizer.padding_side = "left"
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def roles_of(turns, length):
    """ChatML's, with a token for each byte. The first turn's header is in the opening."""
    roles = []
    for turn in turns:
        header = len(turn["role"]) + 2 if roles else 0
        roles += [ROLES.index(turn["role"])] * (header + len(turn["content"]) + 2)
    return torch.tensor(roles + [ASSISTANT] * (length - len(roles))), len(roles)


def offline(model, probe, ids, prompt, opening=OPENING):
    acts = features_of(model, probe, ids)[opening:]
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    roles, prompt_length = roles_of(turns, len(acts))
    read = torch.tensor([ROLES[role] in probe.features.roles for role in roles])
    if probe.prompts_only:
        read[prompt_length:] = False
    return naive.score(probe, acts[read], roles=roles[read])


def monitor_of(model, guard, tokenizer=TOKENIZER, **options):
    return probes.Monitor(model, guard, tokenizer, **options)


class Recorder:
    def __init__(self):
        self.tokens, self.ended = [], 0

    def put(self, ids):
        self.tokens += [ids.tolist()] if ids.ndim == 1 else []

    def end(self):
        self.ended += 1


def rising(llama):
    """A probe under which the first row's score rises above all, the scores [tokens + 1, rows], and the result."""
    probe, seen = probe_for(llama, "token", target=Target(category="pets")), []
    rows = [features_of(llama, probe, llama.generate(**encoded([text]), **GREEDY)[0])[OPENING:] for text in PROMPTS]
    # Least squares: as near as it gets to 1 on one generated token, and 0 on all others.
    weights = torch.linalg.pinv(torch.cat(rows).flatten(1))
    probe = probe_for(llama, "token", target=probe.target, weight=weights[:, len(rows[0]) - 8].view(1, 2, 16))
    result = monitor_of(llama, probe).generate(**encoded(), **GREEDY, on_scores=seen.append)
    scores = torch.stack(seen)[:, :, 0]
    assert scores[-1, 0] > max(scores[1, 0], scores[-1, 1:].max())
    return probe, scores, result
