"""The settings of a fine-tuning, and of the classifier."""

from dataclasses import dataclass

from actcache import UserError
from actcache.settings import check_positive, pick


@dataclass(frozen=True)
class Tuning:
    """LoRA on all linear layers, with a cosine schedule."""

    rank: int = 32
    alpha: float = 16.0
    dropout: float = 0.1
    lr: float = 2e-4
    batch_size: int = 16
    steps: int | None = None  # one epoch if not given

    def __post_init__(self) -> None:
        check_positive(rank=self.rank, alpha=self.alpha, lr=self.lr, batch_size=self.batch_size, steps=self.steps)
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout must be from 0 to below 1, not {self.dropout}.")


@dataclass(frozen=True, kw_only=True)
class Classifier(Tuning):
    policy: str  # the system prompt: what to answer YES to
    methods: tuple[str, ...] = ("lora",)  # lora, full or both
    full_lr: float = 2e-5
    cascade: tuple[float, ...] = ()  # shares of the exchanges to pass from each probe to the classifier

    def __post_init__(self) -> None:
        super().__post_init__()
        pick("method", self.methods, ("lora", "full"))
        if not self.policy.strip() or not all(0 <= share <= 1 for share in self.cascade):
            raise UserError("policy must have text, and each cascade share must be from 0 to 1.")
