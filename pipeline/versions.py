"""The versions that are recorded with everything that a study keeps."""

from importlib.metadata import version

import actcache

LIBRARIES = ("torch", "transformers", "zarr", "numpy")


def installed_versions() -> dict[str, str]:
    return {"actcache": actcache.__version__} | {name: version(name) for name in LIBRARIES}
