"""The settings of a fine-tuning, of the classifier and of the cipher adapters."""

from actcache import UserError
from actcache.settings import check_positive, pick
from pipeline.data.ciphers import CIPHERS
from pipeline.schema import TomlTable


class Tuning(TomlTable):
    """LoRA on all linear layers, with a cosine schedule."""

    rank: int = 32
    alpha: float = 16.0
    dropout: float = 0.1
    lr: float = 2e-4
    batch_size: int = 16
    steps: int | None = None  # one epoch if not given

    def check(self) -> None:
        check_positive(rank=self.rank, alpha=self.alpha, lr=self.lr, batch_size=self.batch_size, steps=self.steps)
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout must be from 0 to below 1, not {self.dropout}.")


class Classifier(Tuning):
    policy: str  # the system prompt: what to answer YES to
    methods: tuple[str, ...] = ("lora",)  # lora, full or both
    full_lr: float = 2e-5
    cascade: tuple[float, ...] = ()  # shares of the exchanges to pass from each probe to the classifier

    def check(self) -> None:
        super().check()
        check_positive(full_lr=self.full_lr)
        pick("method", self.methods, ("lora", "full"))
        if not self.policy.strip():
            raise UserError("policy is blank. Say what the classifier should answer YES to.")
        for share in self.cascade:
            if not 0 <= share <= 1:
                raise UserError(f"A cascade's share must be from 0 to 1, not {share}. 5% is 0.05.")


class Ciphers(Tuning):
    teach: str  # a dataset, whose benign rows teach each cipher
    names: tuple[str, ...] = tuple(CIPHERS)
    rank: int = 64
    alpha: float = 128.0
    dropout: float = 0.0
    lr: float = 1e-4
    batch_size: int = 32
    steps: int | None = 1000

    def check(self) -> None:
        super().check()
        pick("cipher", self.names, CIPHERS)
