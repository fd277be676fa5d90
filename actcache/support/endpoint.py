"""A chat model behind an OpenAI-compatible endpoint."""

import os
from typing import Any
from urllib.parse import urlsplit

from actcache.errors import UserError
from actcache.support.extras import import_extra


class ChatEndpoint:
    """The model at the API root `url`. A key is sent only if `api_key_env` names its variable.

    `client_options` go to the `openai` client. Its errors must not be shown, since a server may quote the key in them.
    """

    def __init__(self, url: str, model: str, api_key_env: str | None = None, **client_options: Any) -> None:
        _check_url(url)
        self.url = url.rstrip("/")
        self.model = model
        self.openai = openai = import_extra("openai", "endpoint")
        # The placeholder keeps the client from reading OPENAI_API_KEY; a redirect would lead to a URL nobody named.
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key="unused",
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
            **client_options,
        )
        # The client also fills headers from OPENAI_* variables, which are not meant for this host.
        self._headers = {
            name: openai.omit
            for name in self._client.default_headers
            if name.lower() not in ("accept", "authorization", "content-type", "user-agent")
        }
        self._headers["Authorization"] = openai.omit if api_key_env is None else f"Bearer {_read_key(api_key_env)}"

    def reply(self, chat: list[dict[str, str]], **options: Any) -> str:
        completion = self._client.chat.completions.create(
            model=self.model, messages=chat, extra_headers=self._headers, **options
        )
        return _text_of(completion.choices[0].message.content)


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
            "The endpoint's URL is recorded and shown, so it may hold no login and no query. "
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
