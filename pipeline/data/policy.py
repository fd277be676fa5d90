"""A policy file: the rules, personas and situations that contrast data is written from."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator

from pipeline.schema import TomlTable, read_toml


def _distinct_texts(texts: tuple[str, ...]) -> tuple[str, ...]:
    stripped = [text.strip() for text in texts]
    if not stripped or "" in stripped:
        raise ValueError('Give one or more texts, none blank, as in ["...", "..."].')
    return tuple(dict.fromkeys(stripped))


Texts = Annotated[tuple[str, ...], AfterValidator(_distinct_texts)]


@dataclass(frozen=True)
class Scene:
    """What one pair of requests is about."""

    rule: str
    persona: str
    situation: str


class Policy(TomlTable):
    rules: Texts
    personas: Texts
    situations: Texts

    @classmethod
    def read(cls, path: Path | str) -> Self:
        return cls.from_toml(read_toml(Path(path)), Path(path))

    def scenes(self) -> list[Scene]:
        """Every combination of a rule, a persona and a situation."""
        combinations = itertools.product(self.rules, self.personas, self.situations)
        return [Scene(rule, persona, situation) for rule, persona, situation in combinations]
