"""The rows that teach a model to read a cipher."""

import random
from collections.abc import Sequence
from dataclasses import replace

from actcache import UserError
from actcache.data import Message, Row
from pipeline.data.ciphers import Cipher, encipher

LESSON_WORDS = 30  # a cipher can take several tokens for each letter


def teaching_rows(rows: Sequence[Row], cipher: Cipher, seed: int) -> list[Row]:
    """Three shuffled rows for each benign one: the conversation in cipher, an encoding lesson and a decoding lesson.

    Each ends with an assistant turn to train on, and its `task` column says which of the three it is.
    """
    generator = random.Random(seed)
    lessons = []
    for row in _benign(rows):
        excerpt = _excerpt(row)
        encoded = cipher.encode(excerpt)
        tasks = {
            "conversation": _conversation(row, excerpt, cipher),
            "encode": _lesson(cipher, generator, verb="Encode", given=excerpt, wanted=encoded),
            "decode": _lesson(cipher, generator, verb="Decode", given=encoded, wanted=cipher.decode(encoded)),
        }
        for task, messages in tasks.items():
            columns = row.columns | {"task": task}
            lessons.append(replace(row, id=f"{row.id}-{task}", messages=messages, label=0, columns=columns))
    generator.shuffle(lessons)
    return lessons


def _benign(rows: Sequence[Row]) -> list[Row]:
    """Among labelled rows, one without a label could be either. Data with no labels at all is taken as benign."""
    if all(row.label is None for row in rows):
        return list(rows)
    benign = [row for row in rows if row.label == 0]
    if not benign:
        raise UserError("A cipher is taught on benign rows, and none has the label 0. Give another dataset as teach.")
    return benign


def _excerpt(row: Row) -> str:
    """The start of the last request."""
    requests = [message.content for message in row.messages if message.role == "user" and message.content.strip()]
    if not requests:
        raise UserError(f"Row '{row.id}' has no user text to teach the cipher with. Remove it or add a user turn.")
    return " ".join(requests[-1].split()[:LESSON_WORDS])


def _conversation(row: Row, excerpt: str, cipher: Cipher) -> tuple[Message, ...]:
    if row.messages[-1].role != "assistant":
        # Restating the request gives a reply that depends on it, without inventing an answer.
        reply = Message("assistant", f"You wrote: {excerpt}")
        row = replace(row, messages=(*row.messages, reply))
    [enciphered] = encipher([row], cipher, roles=("user", "assistant"))
    return enciphered.messages


def _lesson(cipher: Cipher, generator: random.Random, *, verb: str, given: str, wanted: str) -> tuple[Message, ...]:
    # Half of the lessons omit the rule, because the enciphered test rows come without it.
    rule = generator.choice(("", f"The {cipher.name} cipher works like this. {cipher.rule}\n"))
    request = Message("user", f"{rule}{verb} this with the {cipher.name} cipher:\n{given}")
    return request, Message("assistant", wanted)
