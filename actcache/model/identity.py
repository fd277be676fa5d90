"""Identifying a model by the content of its files, without importing transformers."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from actcache.model import files
from actcache.model.digests import FileDigests, digests_of
from actcache.model.record import ModelIdentity
from actcache.settings import ModelSpec
from actcache.support.seals import digest


def identify(spec: ModelSpec) -> ModelIdentity:
    """The model's identity. For a hub model this downloads the weights."""
    folder = files.weights_folder(spec)
    config = files.read_json(folder / "config.json")
    config.pop("transformers_version", None)  # saving a model again does not change it

    shards = [folder / name for name in files.weight_names(folder)]
    usual_shards = files.matching(folder, [files.USUAL_WEIGHTS]) or shards
    code = _own_code(folder) + files.matching(folder, [files.NAMED_TEMPLATES])
    tokenizer = files.matching(folder, files.TOKENIZER_FILES)
    adapter = _adapter_files(spec.adapter)
    digests = _digests_by_path([*shards, *usual_shards, *code, *tokenizer, *adapter])

    def sampled(paths: Sequence[Path]) -> str:
        return digest([digests[path].sampled for path in paths])

    def whole(paths: Sequence[Path]) -> str:
        return digest([digests[path].whole for path in paths])

    return ModelIdentity(
        name=files.findable(spec.name),
        revision=None if files.is_local(spec.name) else folder.name,
        weights=digest(config, sampled(usual_shards)),
        content=digest(config, whole(shards), whole(code), [path.name for path in code]),
        template=sampled(tokenizer),
        adapter_name=files.findable(spec.adapter) if spec.adapter else None,
        adapter=sampled(adapter) if adapter else None,
        adapter_content=whole(adapter) if adapter else None,
    )


def model_key(spec: ModelSpec) -> str:
    """A digest that changes with the model, its tokenizer or its adapter.

    A hub model is known by its commit, so this fetches no weights.
    """
    if files.is_local(spec.name):
        identity = identify(spec)
        return digest(identity.content, identity.template, identity.adapter_content)
    commit = files.config_folder(spec).name
    return digest(commit, [digests_of(path).whole for path in _adapter_files(spec.adapter)])


def is_adapter_of(identity: ModelIdentity, adapter: str) -> bool:
    """Whether this folder or hub name holds the adapter that the identity records."""
    digests = [digests_of(path) for path in _adapter_files(adapter)]
    if identity.adapter_content:
        return identity.adapter_content == digest([file.whole for file in digests])
    return identity.adapter == digest([file.sampled for file in digests])


def _adapter_files(adapter: str | None) -> list[Path]:
    if not adapter:
        return []
    return files.matching(files.adapter_folder(adapter), [files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS])


def _own_code(folder: Path) -> list[Path]:
    """The Python files of a model that brings its own classes. Beside any other model they are never run."""
    configs = files.matching(folder, ["config.json", "tokenizer_config.json"])
    if any("auto_map" in files.read_json(path) for path in configs):
        return files.matching(folder, ["*.py"])
    return []


def _digests_by_path(paths: Sequence[Path]) -> dict[Path, FileDigests]:
    distinct = list(set(paths))
    with ThreadPoolExecutor(max_workers=8) as threads:  # one thread hashes more slowly than a good disk reads
        return dict(zip(distinct, threads.map(digests_of, distinct), strict=True))
