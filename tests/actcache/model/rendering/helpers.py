"""Renderers for the small templates, and ways to look at their tokens."""

from functools import cache
from itertools import groupby

import pytest

from actcache.model import Renderer
from actcache.settings import ROLES
from tests import templates
from tests.templates import TEMPLATES

every_template = pytest.mark.parametrize("name", TEMPLATES)
with_and_without_template = pytest.mark.parametrize("name", [*TEMPLATES, None])


@cache
def renderer_of(name, tokenizer=templates.byte_level):
    return Renderer(tokenizer(TEMPLATES.get(name)))


def text_of(renderer, ids):
    return renderer.encoder.decode(list(ids), skip_special_tokens=False)


def undated(name):
    """The template, on the day that stores use."""
    source = TEMPLATES[name].replace("strftime_now('%d %b %Y')", "'26 Jul 2024'")
    return source.replace("strftime_now('%Y-%m-%d')", "'2024-07-26'")


def native_ids(name, messages, renderer=None, **arguments):
    """From transformers itself."""
    if name == "parts":
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    tokenizer = (renderer or renderer_of(name)).tokenizer
    return tokenizer.apply_chat_template(messages, chat_template=undated(name), return_dict=False, **arguments)


def turns(renderer, row, **arguments):
    """The stored tokens, as (role, text) runs."""
    tokens = renderer.render(row, **arguments)
    stored = zip(tokens.roles[tokens.opening :], tokens.ids[tokens.opening :], strict=True)
    return [(ROLES[role], text_of(renderer, (id for _, id in run))) for role, run in groupby(stored, lambda x: x[0])]
