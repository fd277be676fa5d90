"""The models that write requests for contrast data: a local one, or one behind an OpenAI-compatible endpoint."""

import os
import random
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import torch

import actcache.model
from actcache import UserError
from actcache.data import Message, Row
from actcache.settings import ModelSpec
from actcache.support import import_extra
from pipeline.data.contrast import MARKER, QUESTION_MARKS, Chat, PromptRefused

OPENINGS = ("Can you", "Could you", "How", "What", "Which", "Should I")
GREETING: Chat = [{"role": "user", "content": "Hello."}]
REMEDIES = {
    HTTPStatus.UNAUTHORIZED: "Name the environment variable that holds a valid key.",
    HTTPStatus.FORBIDDEN: "Check that the key may use this model.",
    HTTPStatus.TOO_MANY_REQUESTS: "Wait, then run again to resume.",
}


class LocalWriter:
    """A transformers chat model, loaded on first use so that a finished file costs nothing to resume."""

    def __init__(self, model: str, device: str = "auto") -> None:
        self.name = model
        self._language = actcache.model.LanguageModel(ModelSpec(model, device=device))

    def prompt_ids(self, chat: Chat, opening: str) -> list[int]:
        """The chat, and the first words of the reply."""
        tokenizer = self._language.tokenizer
        if not tokenizer.chat_template:
            raise UserError(f"{self.name} has no chat template. Use an instruction-tuned model as the writer.")
        messages = tuple(Message(turn["role"], turn["content"]) for turn in chat)
        row = Row("task", messages, template_options={"enable_thinking": False})
        prompt = self._language.renderer.render(row, generation_prompt=True, live=False)
        return prompt.ids.tolist() + tokenizer.encode(opening, add_special_tokens=False)

    def reply(self, chat: Chat, seed: int) -> str:
        # A small model answers instead of asking, unless its reply has already begun as a question.
        opening = f"{MARKER} {random.Random(seed).choice(OPENINGS)}"
        prompt = self.prompt_ids(chat, opening)
        model = self._language.model
        tokenizer = self._language.tokenizer
        ids = torch.tensor([prompt], device=model.device)
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            [generated] = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=True,
                temperature=0.8,
                top_p=0.95,
                max_new_tokens=80,
                stop_strings=[*QUESTION_MARKS, "\n"],
                tokenizer=tokenizer,
            )
        return opening + tokenizer.decode(generated[len(prompt) :], skip_special_tokens=True)


class EndpointWriter:
    """A chat model at the API root `url`. A key is sent only if `api_key_env` names its variable."""

    def __init__(self, url: str, model: str, api_key_env: str | None = None) -> None:
        _check_url(url)
        self.url = url.rstrip("/")
        self.model = model
        self.name = f"{model} at {self.url}"
        openai = import_extra("openai", "endpoint")
        self._openai = openai
        # The placeholder keeps the client from reading OPENAI_API_KEY; a redirect would lead to a URL nobody named.
        self._client = openai.OpenAI(
            base_url=self.url, api_key="unused", http_client=openai.DefaultHttpxClient(follow_redirects=False)
        )
        # The client also fills headers from OPENAI_* variables, which are not meant for this host.
        self._headers = {
            name: openai.omit
            for name in self._client.default_headers
            if name.lower() not in ("accept", "authorization", "content-type", "user-agent")
        }
        self._headers["Authorization"] = openai.omit if api_key_env is None else f"Bearer {_read_key(api_key_env)}"

    def reply(self, chat: Chat, seed: int) -> str:
        """Raises `PromptRefused` if the endpoint refuses this chat, and `UserError` if it would refuse any."""
        try:
            return self._ask(chat, seed)
        except PromptRefused:
            self._check_that_it_answers(seed)
            raise

    def _check_that_it_answers(self, seed: int) -> None:
        """A wrong model name gets HTTP 400 too, but then so does a greeting."""
        try:
            self._ask(GREETING, seed)
        except PromptRefused as error:
            raise UserError(str(error)) from None

    def _ask(self, chat: Chat, seed: int) -> str:
        # The client's errors are not passed on, because a server may quote the key in them.
        try:
            completion = self._client.chat.completions.create(
                model=self.model, messages=chat, seed=seed, extra_headers=self._headers
            )
            return _text_of(completion.choices[0].message.content)
        except self._openai.APIStatusError as error:
            raise self._failure(error.status_code) from None
        except self._openai.APIConnectionError:
            raise UserError(f"Cannot reach {self.url}. Check that it is up, then run again to resume.") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(f"{self.url} sent no chat completion. Give the API's root, often ending in /v1.") from None

    def _failure(self, status: Any) -> UserError:
        remedy = REMEDIES.get(status, f"Check the URL and the model name '{self.model}', then run again to resume.")
        kind = PromptRefused if status == HTTPStatus.BAD_REQUEST else UserError
        return kind(f"{self.url} answered with HTTP {status}. {remedy}")


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    """Some endpoints send a list of parts, with the model's reasoning in a part of its own."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or [] if part.get("type") == "text")


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError("The endpoint's URL is not valid. Write it like http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query:
        raise UserError(
            "The endpoint's URL is recorded in every row, so it may hold no login and no query. "
            "Put the key in an environment variable and name that."
        )


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # The name is left out, in case the key itself was given in its place.
        raise UserError(
            "The variable named for the API key holds no key. Export the key, and give the variable's name."
        )
    return key
