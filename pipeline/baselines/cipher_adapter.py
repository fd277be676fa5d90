"""A LoRA adapter that teaches a model to read a cipher."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from actcache import UserError
from actcache.data import Row
from actcache.model import LanguageModel
from actcache.settings import ROLES, LengthLimit
from pipeline.baselines.config import Tuning
from pipeline.baselines.finetuning import Example, fine_tune
from pipeline.data.ciphers import Cipher, teaching_rows

LESSON_LIMIT = LengthLimit(max_tokens=1024)  # ciphers multiply a text's tokens


def teach(language: LanguageModel, cipher: Cipher, rows: Sequence[Row], tuning: Tuning, out: Path) -> None:
    """Train on lessons made from the benign ones of `rows`, and write the adapter to the folder `out`."""
    lessons = teaching_rows(rows, cipher, seed=0)
    rendered, _ = language.renderer.render_all(lessons, language.context, LESSON_LIMIT)
    examples = []
    for tokens in rendered:
        reply_positions = np.flatnonzero(tokens.roles == ROLES.index("assistant"))
        # The opening is the template's own text, and nothing comes before the first token to predict it from.
        targets = reply_positions[reply_positions >= max(1, tokens.opening)]
        if len(targets):  # the limit may have cut off the whole reply
            examples.append(Example(ids=tokens.ids, targets=targets))
    if not examples:
        raise UserError(f"No lesson in the {cipher.name} cipher reaches its reply. Teach it with shorter rows.")
    fine_tune(language.spec, examples, tuning, out)
