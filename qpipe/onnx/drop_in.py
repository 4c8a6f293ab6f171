"""Gives an exported file the form that the application of its model's source expects."""

from pathlib import Path

from qpipe.ir.model import Model
from qpipe.onnx.files import read_signature
from qpipe.onnx.settings import ExportSettings
from qpipe.sources.registry import SOURCES
from qpipe.sources.source import DropInForm
from qpipe.targets.target import Target


def find_drop_in_form(model: Model, settings: ExportSettings) -> DropInForm | None:
    """Return the form that `model` records. A file with embedded steps has other inputs or outputs, and so no form."""
    record = model.history.drop_in
    if record is None or settings.preprocess or settings.nms:
        return None
    return SOURCES.get_plugin(record.source).drop_in_form(record.options)


def apply_export_defaults(model: Model, settings: ExportSettings) -> ExportSettings:
    """Return `settings` with the defaults of the model's drop-in form in place of the values that are None."""
    form = find_drop_in_form(model, settings)
    defaults = form.export_defaults if form else {}
    unset_names = [name for name in defaults if getattr(settings, name) is None]
    return settings.model_copy(update={name: defaults[name] for name in unset_names})


def write_native_model(form: DropInForm, onnx_path: Path, target: Target) -> Path | None:
    """Convert an exported file to the runtime's own format, and return its directory, or None if there is none."""
    directory = onnx_path.with_name(f"{onnx_path.stem}_{target.name}_model")
    if not target.write_native_model(onnx_path, directory):
        return None
    form.complete_native_model(directory, read_signature(onnx_path))
    return directory
