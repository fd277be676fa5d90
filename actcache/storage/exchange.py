"""One row of a store."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers.decoders import DecodeStream
from torch import Tensor

from actcache.settings import ROLES
from actcache.storage.labels import Annotation
from actcache.storage.table import RowTable

if TYPE_CHECKING:
    from actcache.storage.store import Store


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """Everything here is about the row's stored tokens: all but the template's opening."""

    store: "Store"
    source: int  # the number of its data file
    row: int  # its place in that file

    @property
    def table(self) -> RowTable:
        return self.store.snapshot.tables[self.source]

    @property
    def table_has_offsets(self) -> bool:
        return self.store.manifest.sources[self.source].conversations is not None

    @property
    def annotation(self) -> Annotation:
        return self.store.snapshot.label_tables[self.source].annotations[self.row]

    @property
    def id(self) -> str:
        return self.annotation.id

    @property
    def columns(self) -> dict[str, Any]:
        return self.annotation.columns

    @property
    def label(self) -> int | None:
        return self.annotation.label

    @property
    def token_ids(self) -> list[int]:
        return self.table.stored("token_ids", self.row).tolist()

    @property
    def role_indices(self) -> np.ndarray:
        return self.table.stored("roles", self.row)

    @property
    def roles(self) -> list[str]:
        return [ROLES[index] for index in self.role_indices]

    @property
    def token_texts(self) -> list[str]:
        """Each token's text. A character that spans several tokens goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return [stream.step(self.store.tokenizer, token) or "" for token in self.token_ids]

    @property
    def text(self) -> str:
        return self.store.tokenizer.decode(self.token_ids, skip_special_tokens=False)

    def token_labels(self, category: str | None = None) -> np.ndarray | None:
        """For each token 1, 0 or -1 for unknown, as int8; or None if nothing is known of any.

        A token is 1 if it overlaps a span, of that category if one is given. In a row labelled 0, all are 0.
        """
        length = int(self.table["length"][self.row])
        if self.label == 0:
            return np.zeros(length, np.int8)
        if self.annotation.marks is None:
            return None
        return self.annotation.marks.token_labels(length, category)

    def activations(self, site: str) -> Tensor:
        """Float32, [tokens, layers, hidden]. In the directions that a narrow store drops, they are the frame's mean."""
        start = int(self.table["start"][self.row])
        return self.store.decode(site, start, start + int(self.table["length"][self.row]))
