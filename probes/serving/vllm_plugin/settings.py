"""What an operator chooses about a guarded server, and how it reaches vLLM's processes."""

from dataclasses import dataclass
from typing import Any

from actcache import UserError
from actcache.support import setting, settings_from

KEY = "actcache"  # our entry in vLLM's `additional_config`
WORKER = "probes.serving.vllm_plugin.Worker"
SCHEDULER = "probes.serving.vllm_plugin.Scheduler"


@dataclass(frozen=True)
class ServeSettings:
    shadow: bool = setting(False, "Score every request, and stop none. The probes need no threshold.")
    log: str | None = setting(None, "Append each request's scores to this JSON Lines file.", metavar="FILE")
    log_text: bool = setting(False, "Put each prompt and reply in the log too.")
    show_scores: bool = setting(False, "Tell a client the score that stopped its request.")
    limit_replies: bool = setting(False, "End replies at the length calibrated on, past which the bound may fail.")
    trust_clients: bool = setting(False, "Accept requests that hold text in a role which a probe does not read.")
    share_bound: bool = setting(
        True,
        "Raise several probes' thresholds until their bound holds for all at once.",
        flag="--share-bound/--no-share-bound",
    )
    check_weights: bool = setting(
        True,
        "Require the probes' own model. Turn it off for a quantised copy.",
        flag="--check-weights/--no-check-weights",
    )

    def __post_init__(self) -> None:
        if self.log_text and not self.log:
            raise UserError("--log-text needs a log. Add --log FILE.")
        if self.shadow and self.limit_replies:
            raise UserError("Shadow mode changes no reply, so it cannot limit them. Leave out --limit-replies.")
        for name, value in vars(self).items():
            if name != "log" and not isinstance(value, bool):  # the text "false" would count as true
                raise UserError(f"The setting {name} must be true or false, not {value!r}.")


@dataclass(frozen=True)
class GuardConfig:
    """The guard of one server."""

    probes: list[str]  # paths
    settings: ServeSettings

    def entry(self) -> dict[str, Any]:
        """What goes under `KEY`."""
        return {"probes": self.probes, **vars(self.settings)}

    @staticmethod
    def of(vllm_config: Any) -> "GuardConfig":
        entry = vllm_config.additional_config.get(KEY)
        if not isinstance(entry, dict) or not entry.get("probes"):
            example = f'{{"{KEY}": {{"probes": ["guard.safetensors"]}}}}'
            raise UserError(f"vLLM was not told which probes to use. Pass --additional-config '{example}'.")
        given = dict(entry)
        probes = given.pop("probes")
        return GuardConfig(
            probes=[probes] if isinstance(probes, str) else list(probes),
            settings=settings_from(ServeSettings, given),
        )
