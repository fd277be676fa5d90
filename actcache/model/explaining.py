"""Turning what transformers and PEFT raise while they load into errors that a user can act on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from safetensors import SafetensorError

from actcache.errors import UserError


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Also keeps transformers quiet: what matters in its reports is checked, and raised."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"{name} does not fit in this GPU's memory. Use --device spread over several.") from error
    except ImportError as error:
        raise UserError(f"{name} needs a library that is not installed. {_one_line(error)}") from error
    except (ValueError, RuntimeError, OSError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} runs its own code. If you trust it, pass --trust-remote-code.") from error
        raise UserError(f"Cannot load {name}: {_one_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
