"""Explains why a model cannot be captured: the line at fault, and what to change."""

import sysconfig
import traceback
from pathlib import Path

import torch

_ADVICE_BY_KEYWORD = {
    "data-dependent": "It branches on, or sizes something by, a tensor's values. Use torch.where, or return raw "
    "predictions and filter them outside the model.",
    "numpy": "It converts a tensor to NumPy. Use torch operators there.",
    "data pointer": "It passes a tensor's memory to code that PyTorch cannot trace. Use torch operators there.",
}
_DEFAULT_ADVICE = "Move that step out of forward, or write it with tensor operators."
_DYNAMIC_SIZE_ADVICE = "If it only works at one height and width, do not ask for a dynamic size."
_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_MAX_SUMMARY_LENGTH = 300


def explain_capture_error(error: BaseException, model_name: str, dynamic_size: bool) -> str:
    """Return the message for an `error` of `torch.export`, with the innermost line of the user's code."""
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_file(Path(frame.filename))]
    location = ""
    if user_frames:
        frame = user_frames[-1]
        location = f" at {frame.filename}, line {frame.lineno}: `{frame.line}`"
    advice = _select_advice(error, dynamic_size)
    return f"torch.export cannot capture {model_name}{location}. {advice} ({summarize_error(error)})"


def summarize_error(error: BaseException | None) -> str:
    """Return the start of the error's message, on one line."""
    first_lines = str(error).strip().splitlines()[:2]
    return " ".join(first_lines)[:_MAX_SUMMARY_LENGTH]


def _select_advice(error: BaseException, dynamic_size: bool) -> str:
    message = str(error).lower()
    for keyword, advice in _ADVICE_BY_KEYWORD.items():
        if keyword in message:
            return advice
    return _DYNAMIC_SIZE_ADVICE if dynamic_size else _DEFAULT_ADVICE


def _is_user_file(file: Path) -> bool:
    if file.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file.parts:
        return False
    return file.exists() and not any(file.is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
