"""The models that write requests for contrast data: a local one, or one behind an OpenAI-compatible endpoint."""

import random
from http import HTTPStatus
from typing import Any

import torch

import actcache.model
from actcache import UserError
from actcache.data import Message, Row
from actcache.settings import ModelSpec
from actcache.support import ChatEndpoint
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
        self._endpoint = ChatEndpoint(url, model, api_key_env)
        self.url = self._endpoint.url
        self.model = model
        self.name = f"{model} at {self.url}"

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
            return self._endpoint.reply(chat, seed=seed)
        except self._endpoint.openai.APIStatusError as error:
            raise self._failure(error.status_code) from None
        except self._endpoint.openai.APIConnectionError:
            raise UserError(f"Cannot reach {self.url}. Check that it is up, then run again to resume.") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UserError(f"{self.url} sent no chat completion. Give the API's root, often ending in /v1.") from None

    def _failure(self, status: Any) -> UserError:
        remedy = REMEDIES.get(status, f"Check the URL and the model name '{self.model}', then run again to resume.")
        kind = PromptRefused if status == HTTPStatus.BAD_REQUEST else UserError
        return kind(f"{self.url} answered with HTTP {status}. {remedy}")
