"""Run a language model once over a dataset and keep its per-token activations."""

import lazy_loader

__version__ = "0.3.0"

# __init__.pyi lists the public names. Each loads on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
