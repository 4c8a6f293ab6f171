"""Identifies a timm model's pretrained weights by their content, without importing timm or torch."""

import logging
from pathlib import Path

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_DIRECTORY_PREFIX = "local-dir:"
_WEIGHTS_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in timm's order of preference


def names_weights(model_name: str) -> bool:
    """Return whether `model_name` says where its weights are. Without a tag, only timm knows the default one."""
    return "." in model_name or ":" in model_name


def find_pretrained_files(model_name: str) -> list[Path]:
    """Return the local files that timm will load for `model_name`, after updating them from the hub.

    The list is empty for weights at a URL of timm's own, which timm's version and a hash in the file's name pin.
    """
    if model_name.startswith(_DIRECTORY_PREFIX):
        return [Path(model_name.removeprefix(_DIRECTORY_PREFIX))]
    is_repository = model_name.startswith(_HUB_PREFIXES)
    location = model_name.partition(":")[2] if is_repository else f"timm/{model_name}"
    weights_paths = (_download_file(location, name) for name in _WEIGHTS_FILE_NAMES)
    weights_path = next(filter(None, weights_paths), None)
    config_path = _download_file(location, "config.json") if is_repository else None
    return [path for path in (weights_path, config_path) if path]


def _download_file(location: str, file_name: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    repository, _, revision = location.partition("@")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it advises a token on each anonymous request
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision or None))
    except Exception:  # loading the model reports the cause
        return None
