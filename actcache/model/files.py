"""Finding a model's files, in a folder or on the hub, without importing transformers."""

import glob
import os
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from actcache.errors import UserError
from actcache.settings import ModelSpec
from actcache.support.seals import parse

TOKENIZER_FILES = (
    "tokenizer*",
    "chat_template*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # where some multimodal models keep their only template
SMALL_FILES = ("*config.json", "*.py", "*.safetensors.index.json", *TOKENIZER_FILES)
USUAL_WEIGHTS = "model*.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def is_local(name: str | os.PathLike) -> bool:
    return Path(name).expanduser().is_dir()


def findable(name: str | os.PathLike) -> str:
    """A name that means the same in any working directory, a worker's too."""
    if is_local(name):
        return str(Path(name).expanduser().resolve())
    return os.fspath(name)


def locate(name: str, revision: str | None, patterns: Iterable[str], subfolders: bool = False) -> Path:
    """The folder that holds these files of a model, downloading them if it is on the hub."""
    if is_local(name):
        return Path(findable(name))
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no folder {name}. Give a model's folder or its hub name.")
    ignored = None if subfolders else "*/*"  # repositories keep copies for other runtimes in subfolders
    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            folder = snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns=ignored)
    except Exception as error:  # the hub client raises its own, its HTTP library's and the system's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"'{name}' is not a folder, and the hub did not give it ({reason}). "
            "Check the name and revision, and run hf auth login for a gated model."
        ) from error
    return Path(folder)


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match any of the patterns, in the order of their names."""
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_json(path: Path) -> dict[str, Any]:
    content = parse(path.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f"{path} is not valid JSON. Download or save the model again.")
    return content


def config_folder(spec: ModelSpec) -> Path:
    """The model's folder, with its config and tokenizer but perhaps not yet its weights."""
    folder = locate(spec.name, spec.revision, SMALL_FILES)
    if not (folder / "config.json").exists():
        raise UserError(
            f"{spec.name} has no config.json. Give a transformers model; a PEFT adapter goes after --adapter."
        )
    if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it, and the store would not record that
        raise UserError(f"{spec.name} holds both a model and an adapter. Move the adapter out, and pass --adapter.")
    return folder


def tokenizer_folder(spec: ModelSpec) -> Path:
    """As `config_folder`, with the templates that some models keep in a subfolder, such as one for tools."""
    commit = config_folder(spec).name
    return locate(spec.name, commit, ["config.json", NAMED_TEMPLATES], subfolders=True)


def chat_template_in(folder: Path) -> str | dict[str, str]:
    """The chat template in a model's files, or several by their names. It is empty if there is none."""
    named = {path.stem: path for path in matching(folder, [NAMED_TEMPLATES])}
    if (folder / "chat_template.jinja").exists():
        named["default"] = folder / "chat_template.jinja"
    if named:
        templates = {name: path.read_text(encoding="utf-8", errors="replace") for name, path in named.items()}
        return templates["default"] if list(templates) == ["default"] else templates
    for name in ("tokenizer_config.json", PROCESSOR_TEMPLATE):
        template = read_json(folder / name).get("chat_template") if (folder / name).exists() else None
        if template:
            return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    return ""


def weight_names(folder: Path) -> list[str]:
    """The files that transformers reads the weights from: one file, or the shards that an index lists."""
    name = read_json(folder / "config.json").get("transformers_weights")
    if name is None:
        name = "model.safetensors"
        if not (folder / name).exists() and (folder / f"{name}.index.json").exists():
            name = f"{name}.index.json"
    if not name.endswith(".index.json"):
        return [name]
    shards = read_json(folder / name).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise UserError(f"{folder / name} lists no weights. Download or save the model again.")
    return sorted(set(shards.values()))


def weights_folder(spec: ModelSpec) -> Path:
    """The model's folder, with all that loading it needs."""
    folder = tokenizer_folder(spec)
    locate(spec.name, folder.name, ["config.json", USUAL_WEIGHTS])
    names = weight_names(folder)
    if not all((folder / name).is_file() for name in names):
        locate(spec.name, folder.name, map(glob.escape, names), subfolders=True)
    for name in names:
        if (folder / name).is_file() and name.endswith(".safetensors"):
            continue
        if name.endswith(".safetensors") and name != "model.safetensors":
            raise UserError(f"{spec.name} lacks its weights file {name}. Download or save the model again.")
        raise UserError(
            f"{spec.name} has no model.safetensors. Pickled weights are not read: save the model as safetensors."
        )
    return folder


def adapter_folder(name: str) -> Path:
    folder = locate(name, None, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).exists():
            raise UserError(f"{name} has no {file}. Give the folder that PEFT's save_pretrained wrote.")
    return folder


def layer_count(spec: ModelSpec) -> int | None:
    """Where the config says so in the usual words, which saves a finished store the import of transformers."""
    config = read_json(config_folder(spec) / "config.json")
    return (config.get("text_config") or config).get("num_hidden_layers")
