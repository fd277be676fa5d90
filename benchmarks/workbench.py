"""The model, the rows and the stores that the sections share. Each is made when it is first needed."""

import itertools
import random
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import actcache
import probes
from actcache import Store, Workers
from actcache.data.row import Row
from actcache.extraction.estimate import USUAL_RANK
from actcache.model.checkpoint import LanguageModel
from actcache.model.forward import Backbone
from actcache.model.loading import load_model, pick_dtype
from actcache.model.tokens import Tokens
from actcache.settings import LengthLimit, ModelSpec
from actcache.support import pick_device
from benchmarks import recomputing, synthetic
from benchmarks.epochs import STUDY
from benchmarks.timing import Sheet, race, seconds

SAMPLE_TOKENS = {"cpu": 16_000, "cuda": 100_000}  # on which the model alone is timed
TRIAL_SHARE = 0.2  # of that sample, on which the fastest way to recompute is chosen
FULL_WIDTH_VALUES = 19e9  # at most, in a store at full width: 48 exchanges at the 8B shape


class Extracted(NamedTuple):
    store: Store
    seconds: float

    @property
    def tokens(self) -> int:
        return tokens_of(self.store)


def tokens_of(store: Store) -> int:
    return int(store.array("length").sum())


class Workbench:
    """`model` is a hub name, a folder, or a key of `synthetic.SHAPES`. Without `data`, rows are made."""

    def __init__(
        self, work: Path, device: str, model: str, data: str | None, exchanges: int, encodings: Sequence[str]
    ) -> None:
        self.sheet = Sheet()
        self.work = work
        self.device = device
        self.encodings = encodings
        self.workers = Workers()
        self.shape = synthetic.SHAPES.get(model)
        self.model_name = str(synthetic.model_folder(work / "model", self.shape)) if self.shape else model
        self.source = LanguageModel(ModelSpec(self.model_name, device=device))
        self.has_data = data is not None
        if data:
            self.rows = actcache.read_rows(data)
        elif self.shape:
            self.rows = actcache.read_rows(synthetic.letter_rows([self.shape.exchange_tokens] * exchanges))
        else:
            self.rows = actcache.read_rows(synthetic.paired_requests(exchanges))
        self.rank = min(USUAL_RANK, self.source.config.hidden_size // 4)
        self._numbers = itertools.count()
        self._full: dict[str, Extracted] = {}

    @property
    def large_shape(self) -> synthetic.LlamaShape:
        """For stores of noise."""
        return self.shape or synthetic.LLAMA_8B

    def new_path(self) -> Path:
        return self.work / str(next(self._numbers))

    @cached_property
    def dtype(self) -> str:
        return pick_dtype(self.source.spec, self.source.config)

    @cached_property
    def backbone(self) -> Backbone:
        return self._load(self.dtype)

    def _load(self, dtype: str) -> Backbone:
        if self.shape:
            return Backbone(synthetic.random_model(Path(self.model_name), pick_device(self.device), dtype))
        return Backbone(load_model(replace(self.source.spec, dtype=dtype)))

    def model_on_disk(self) -> str:
        """A name from which a job can load the model by itself. This process lets go of its own copy."""
        name = self.model_name
        if self.shape:
            name = str(self.new_path())
            self.backbone.model.save_pretrained(name)
            self.source.tokenizer.save_pretrained(name)
        vars(self).pop("backbone", None)
        self.workers.release_model()
        return name

    def extract(self, rows: Sequence[Row], **settings: Any) -> Extracted:
        """The whole call, from tokenising to synced files. Only the loading of the weights is left out."""
        path = self.new_path()
        model = self.backbone.model
        self.workers.release_model()  # so that nothing measured for an earlier store is used again
        settings = {"sites": "attn", "device": self.device, "workers": self.workers} | settings
        with patch("actcache.extraction.recorder.load_model", lambda _spec: model):
            taken = seconds(lambda: actcache.extract(rows, self.model_name, path, **settings))
        return Extracted(actcache.open(path), taken)

    @cached_property
    def narrow(self) -> Extracted:
        self._warm_up()
        return self.extract(self.rows, rank=self.rank)

    def full(self, encoding: str) -> Extracted:
        if encoding not in self._full:
            config = self.source.config
            most_tokens = FULL_WIDTH_VALUES / (config.hidden_size * config.num_hidden_layers)
            self._full[encoding] = self.extract(self.rows[: self._rows_within(most_tokens)], encoding=encoding)
        return self._full[encoding]

    def stores(self) -> dict[str, Extracted]:
        """The narrow one, and one at full width in each encoding."""
        return {f"rank {self.rank}": self.narrow} | {f"full {name}": self.full(name) for name in self.encodings}

    def time_study(self, store: Store, **settings: Any) -> float:
        """Seconds for `probes.fit` of 25 linear probes and 16 epochs, with its defaults otherwise."""
        out = self.new_path()
        taken = seconds(lambda: probes.fit(store, out, device=self.device, **STUDY | settings))
        shutil.rmtree(out)
        return taken

    def _warm_up(self) -> None:
        """Libraries are imported and Triton's kernels compiled before anything is timed."""
        few = [replace(row, label=number % 2) for number, row in enumerate(self.rows[:10])]
        self.time_study(self.extract(few, rank=self.rank).store, epochs=1)

    @cached_property
    def exchanges(self) -> list[Tokens]:
        exchanges, _ = self.source.renderer.render_all(self.rows, self.source.context, LengthLimit())
        return exchanges

    def _rows_within(self, tokens: float) -> int:
        ends = itertools.accumulate(exchange.length for exchange in self.exchanges)
        return sum(end <= tokens for end in ends)

    @property
    def sample_tokens(self) -> int:
        return SAMPLE_TOKENS[self.device]

    @cached_property
    def recomputing(self) -> float:
        """Tokens a second of the fastest way to run the model again, in whichever dtype that is."""
        tokens = sum(exchange.length for exchange in self.exchanges)
        count = max(1, min(len(self.rows), round(len(self.rows) * self.sample_tokens / tokens)))
        sample = random.Random(0).sample(self.exchanges, count)
        trial = sample[: max(1, round(TRIAL_SHARE * count))]
        ways = {}
        for dtype in ("bfloat16", "float32") if self.device == "cpu" else (self.dtype,):
            backbone = self.backbone if dtype == self.dtype else self._load(dtype)
            recomputing.plain_hooks(backbone, trial[:1])
            ways[f"plain hooks, {dtype}"] = partial(recomputing.plain_hooks, backbone)
            ways[f"shared opening, {dtype}"] = partial(recomputing.shared_opening, backbone)
        times = race({name: partial(way, trial) for name, way in ways.items()}, rounds=1)
        fastest = min(times, key=times.__getitem__)
        taken = seconds(partial(ways[fastest], sample))
        return self.sheet.rate(f"Recomputing ({fastest})", sum(exchange.length for exchange in sample), taken)
