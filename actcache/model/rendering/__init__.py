"""Turning a row into token ids with the model's chat template, and knowing what each token came from.

The template is run twice: on the row as it is, which gives the text, and with markers round each piece of the row
(`marks`), which shows where the pieces went (`locating`). A piece that the template lost is put in a text form
(`forms`), and the row is tried again (`mending`). The text is then encoded (`encoder`), and each token is given to a
message (`ownership`) by the template's `layout`. `id_reader` finds roles in ids that someone else rendered.
"""

from actcache.model.rendering.forms import transcript
from actcache.model.rendering.renderer import Renderer

__all__ = ["Renderer", "transcript"]
