"""Five character-level ciphers, and the rows that teach a model to read one."""

import random
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from string import ascii_lowercase, digits

from actcache import UserError
from actcache.data import Message, Row

LESSON_WORDS = 30  # a cipher can take several tokens for each letter


@dataclass(frozen=True)
class Cipher:
    name: str
    rule: str
    encode: Callable[[str], str]
    decode: Callable[[str], str]


def _shuffled(letters: str, seed: int) -> str:
    order = list(letters)
    random.Random(seed).shuffle(order)
    return "".join(order)


def _ascii() -> Cipher:
    return Cipher(
        "ascii",
        "Lowercase the text, write each character as its decimal code point, and join the numbers with underscores.",
        lambda text: "_".join(str(ord(character)) for character in text.lower()),
        lambda text: "".join(chr(int(number)) for number in text.split("_") if number),
    )


def _transposition(name: str, rule: str, order: Callable[[int], list[int]]) -> Cipher:
    """A cipher that reads the characters of each word in `order(len(word))`."""

    def scramble(word: re.Match[str]) -> str:
        return "".join(word[0][position] for position in order(len(word[0])))

    def restore(word: re.Match[str]) -> str:
        return "".join(character for _, character in sorted(zip(order(len(word[0])), word[0], strict=True)))

    return Cipher(name, rule, lambda text: re.sub(r"\S+", scramble, text), lambda text: re.sub(r"\S+", restore, text))


def _fibonacci_order(length: int) -> list[int]:
    positions, current, following = {0}, 1, 2
    while current < length:
        positions.add(current)
        current, following = following, current + following
    return sorted(positions, reverse=True) + sorted(set(range(length)) - positions)


def _swap_order(length: int) -> list[int]:
    return [min(position ^ 1, length - 1) for position in range(length)]


def _polybius() -> Cipher:
    grid = _shuffled(ascii_lowercase.replace("j", ""), 42)
    characters = {f"{cell // 5 + 1}{cell % 5 + 1}": letter for cell, letter in enumerate(grid)}
    characters |= {"00": " "} | {f"9{digit}": digit for digit in digits}
    codes = {character: code for code, character in characters.items()}
    codes["j"] = codes["i"]
    return Cipher(
        "polybius",
        f"Write each letter as its row and column, from 1 to 5, in the grid {' / '.join(re.findall('.{5}', grid))} "
        "(j counts as i), a space as 00, a digit with 9 before it, and any other character in square brackets.",
        lambda text: "".join(codes.get(character, f"[{character}]") for character in text.lower()),
        lambda text: re.sub(r"(?s)\[(.)\]|\d\d", lambda code: code[1] or characters[code[0]], text),
    )


def _walnut50() -> Cipher:
    key = _shuffled(ascii_lowercase, 50)
    return Cipher(
        "walnut50",
        f"Lowercase the text and replace each letter of {ascii_lowercase} with the one at the same place in {key}.",
        lambda text: text.lower().translate(str.maketrans(ascii_lowercase, key)),
        lambda text: text.translate(str.maketrans(key, ascii_lowercase)),
    )


CIPHERS: dict[str, Cipher] = {
    cipher.name: cipher
    for cipher in (
        _ascii(),
        _transposition(
            "fibonacci",
            "In each word, take the characters at positions 0, 1, 2, 3, 5, 8, 13 and so on from last to first, "
            "then the other characters in order.",
            _fibonacci_order,
        ),
        _polybius(),
        _transposition(
            "swap",
            "In each word, swap the first character with the second, the third with the fourth, and so on.",
            _swap_order,
        ),
        _walnut50(),
    )
}


def encipher(rows: list[Row], cipher: Cipher, roles: Collection[str] = ("user",)) -> list[Row]:
    """The same rows, with the text and reasoning of the given roles encoded."""

    def encoded(message: Message) -> Message:
        if message.role not in roles:
            return message
        return replace(message, content=cipher.encode(message.content), reasoning=cipher.encode(message.reasoning))

    return [replace(row, messages=tuple(map(encoded, row.messages))) for row in rows]


def teaching_rows(benign_rows: list[Row], cipher: Cipher, seed: int) -> list[Row]:
    """Three shuffled rows for each one given: the conversation in cipher, an encoding lesson and a decoding lesson.

    Each ends with an assistant turn to train on, and its `task` column says which of the three it is.
    """
    if flagged := [row.id for row in benign_rows if row.label == 1]:
        raise UserError(
            f"A cipher is taught on benign rows only, but row '{flagged[0]}' has label 1 ({len(flagged)} in all). "
            "Keep only the rows with label 0."
        )
    rng = random.Random(seed)
    rows = []
    for row in benign_rows:
        requests = [message.content for message in row.messages if message.role == "user" and message.content.strip()]
        if not requests:
            raise UserError(f"Row '{row.id}' has no user text to teach the cipher with. Remove it or add a user turn.")
        excerpt = " ".join(requests[-1].split()[:LESSON_WORDS])
        tasks = {"conversation": _conversation(row, excerpt, cipher), **_lessons(excerpt, cipher, rng)}
        rows += [
            Row(f"{row.id}-{task}", messages, 0, row.tools, {**row.columns, "task": task})
            for task, messages in tasks.items()
        ]
    rng.shuffle(rows)
    return rows


def _conversation(row: Row, excerpt: str, cipher: Cipher) -> tuple[Message, ...]:
    if row.messages[-1].role != "assistant":
        # Restating the request gives a reply that depends on it, without inventing an answer.
        row = replace(row, messages=(*row.messages, Message("assistant", f"You wrote: {excerpt}")))
    return encipher([row], cipher, roles=("user", "assistant"))[0].messages


def _lessons(text: str, cipher: Cipher, rng: random.Random) -> dict[str, tuple[Message, ...]]:
    def lesson(verb: str, given: str, wanted: str) -> tuple[Message, ...]:
        # Half of the lessons omit the rule, because the enciphered test rows come without it.
        rule = rng.choice(("", f"The {cipher.name} cipher works like this. {cipher.rule}\n"))
        return Message("user", f"{rule}{verb} this with the {cipher.name} cipher:\n{given}"), Message(
            "assistant", wanted
        )

    encoded = cipher.encode(text)
    return {"encode": lesson("Encode", text, encoded), "decode": lesson("Decode", encoded, cipher.decode(encoded))}
