"""Turning a row into token ids with the model's chat template, and knowing what each token came from.

`renderer` runs the `template`, finds the row's `pieces` in the text, has the `encoder` make ids of it, and gives each
token one of the `roles`. A row that the template refuses gets `text_forms`. `id_reader` finds the roles in ids that
someone else rendered.
"""

from actcache.model.rendering.renderer import Renderer
from actcache.model.rendering.text_forms import transcript

__all__ = ["Renderer", "transcript"]
