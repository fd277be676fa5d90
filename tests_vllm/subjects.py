"""Tiny models with trained probes, and their scores worked out with transformers and the naive references."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers

import actcache
import probes
from actcache.settings import ROLES
from tests import naive, tiny

SIZES = {"hidden_size": 32, "head_dim": 32, "num_key_value_heads": 2}  # vLLM's CPU backend has no smaller heads
SETTINGS = {"gemma3_text": {"sliding_window": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}}
TURN_START = 256
ASSISTANT = ROLES.index("assistant")


@dataclass
class Subject:
    folder: Path
    model: Path
    run: Path  # three streaming probes on each site
    network: transformers.PreTrainedModel
    tokenizer: transformers.PreTrainedTokenizerFast

    def probe(self, kind, site):
        return next(p for p in probes.load(self.run) if (p.aggregator.name, p.features.site) == (kind, site))

    def save(self, probe, name, threshold, **covers):
        path = self.folder / f"{name}.safetensors"
        path.write_bytes(replace(probe, calibration={"threshold": float(threshold), **covers}).dump())
        return path

    def ids(self, messages):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def scores(self, probe, prompt, reply):
        """The offline score of the prompt with each beginning of the reply, from the empty one to the whole."""
        acts, roles = self._exchange(probe, prompt, reply)
        first = len(roles) - len(reply)
        return [_score(probe, acts[:stop], roles[:stop]) for stop in range(first, len(roles) + 1)]

    def score(self, probe, prompt, reply):
        return _score(probe, *self._exchange(probe, prompt, reply))

    def prompt_score(self, probe, prompt):
        last_header = max(position for position, id in enumerate(prompt) if id == TURN_START)
        return self.score(probe, prompt[:last_header], [])

    def _exchange(self, probe, prompt, reply):
        """The probe's activations [T, L, H] and the roles, from the end of the template's opening on."""
        opening, roles = self._read(list(prompt))
        acts = self._activations([*prompt, *reply])
        planes = torch.stack([acts[plane] for plane in probe.features.planes], 1)
        return planes[opening:], roles[opening:] + [ASSISTANT] * len(reply)

    def _read(self, ids):
        """In ChatML a turn runs from one start token to the next. Each character is a token."""
        starts = [position for position, id in enumerate(ids) if id == TURN_START]
        roles = []
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=True):
            name = self.tokenizer.decode(ids[start + 1 : stop]).split("\n")[0]
            roles += [ROLES.index(name)] * (stop - start)
        has_default_system = self.tokenizer.decode(ids).startswith("<|im_start|>system\nBe kind.<|im_end|>")
        first = starts[1] if has_default_system else 0
        return first + len(f"<{ROLES[roles[first]]}\n"), roles

    @torch.no_grad()
    def _activations(self, ids):
        acts = {}
        handles = []
        for index, layer in enumerate(self.network.get_decoder().layers):
            modules = {"attn": layer.self_attn, "mlp": layer.mlp, "resid": layer}
            if hasattr(layer, "post_feedforward_layernorm"):
                modules |= {"attn": layer.post_attention_layernorm, "mlp": layer.post_feedforward_layernorm}
            for site, module in modules.items():

                def keep(_module, _inputs, output, plane=(site, index)):
                    acts[plane] = (output[0] if isinstance(output, tuple) else output)[0]

                handles.append(module.register_forward_hook(keep))
        self.network(torch.tensor([ids]))
        for handle in handles:
            handle.remove()
        return acts


def _score(probe, acts, roles):
    read = [position for position, role in enumerate(roles) if ROLES[role] in probe.features.roles]
    return naive.score(probe, acts[read], roles=[roles[position] for position in read])


def make_subject(family, folder, model=None, adapter=None):
    model = model or tiny.save_model(folder / "model", family, **SIZES | SETTINGS.get(family, {}))
    store = actcache.extract(
        tiny.rows(96), model, folder / "store.zarr", sites="attn,mlp,resid", adapter=adapter, device="cpu"
    )
    kinds = "turn-attention,sc-topk,leaky-attention"
    probes.fit(store, folder / "run", sites="attn,mlp,resid", aggregators=kinds, seeds=1, epochs=4, device="cpu")
    return subject_of_model(folder, model, adapter)


def subject_of_model(folder, model, adapter=None):
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if adapter:
        import peft

        network = peft.PeftModel.from_pretrained(network, adapter).merge_and_unload()
    return Subject(folder, model, folder / "run", network, tiny.tokenizer())
