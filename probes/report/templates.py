"""Filling the pages' templates, so that whatever a dataset holds stays text."""

import base64
import hashlib
from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

import actcache
from actcache.support import printable


def _spelled_out(value: Any) -> Any:
    """Escaping leaves control characters alone, and some of them reorder the text around them."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value.replace("\r\n", "\n"))


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("probes.report", "html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def base64_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def render(page: str, **context: Any) -> bytes:
    """`page`.html with its styles inside. The policy allows those styles and embedded images, and nothing else."""
    environment = _environment()
    style = "\n".join(environment.get_template(f"{name}.css").render(context) for name in ("base", page))
    digest = base64_text(hashlib.sha256(style.encode()).digest())
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    template = environment.get_template(f"{page}.html")
    html = template.render(context, style=Markup(style), policy=Markup(policy), version=actcache.__version__)
    return html.encode(errors="backslashreplace")
