"""`probes eval`, `score` and `explain`."""

import lazy_loader

# __init__.pyi lists the public names. Each loads on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
