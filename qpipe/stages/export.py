"""`export`: write and check one ONNX file."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, field_validator

from qpipe._utils.secrets import redact_secrets
from qpipe._utils.settings import Settings
from qpipe.onnx.settings import BIT_WIDTH_OPSET_REQUIREMENTS, ExportSettings, TestcaseSettings
from qpipe.pipeline.registry import Reads, stage
from qpipe.pipeline.result import Result
from qpipe.quantization.settings import QuantizeSettings
from qpipe.stages import kinds
from qpipe.stages.context import Context
from qpipe.targets.target import get_target

if TYPE_CHECKING:
    from qpipe.ir.model import Model

# More samples check the file on more kinds of image, but each runs through both PyTorch and the runtime.
_CHECK_SAMPLE_COUNT = 4
_PATH_PLACEHOLDER = "(path)"

# The architectures, targets and settings that are known to translate, so that a sweep checks each only once.
_translatable_keys: set[tuple[str, str, str]] = set()


class Export(ExportSettings):
    """The form of the ONNX file, and what accompanies it."""

    input: Annotated[str, Reads(*kinds.MODELS)] = Field(default="model", description="The node of the model to export.")
    metadata: dict[str, Any] = Field(
        default={}, description="Further entries for the file's metadata; values other than strings are stored as JSON."
    )
    testcase: TestcaseSettings | None = Field(
        default=None, description="Also writes a test case; `true`, or the test case's settings."
    )
    register_as: str | None = Field(
        default=None,
        pattern=r"^[^/:]+$",
        description="The name under which the file is added to MLflow's model registry, if the run passes.",
    )

    @field_validator("testcase", mode="before")
    @classmethod
    def _expand_boolean(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {} if value else None
        return value

    def get_export_arguments(self) -> dict[str, Any]:
        """Return the settings that `qpipe.export` takes."""
        return self.model_dump(include=set(ExportSettings.model_fields))


def _check_export(settings: Export, context: Context) -> None:
    from qpipe.ir.shapes import hash_architecture
    from qpipe.onnx.embedding import Embedding
    from qpipe.onnx.export import prepare_for_export
    from qpipe.onnx.files import serialize_metadata
    from qpipe.onnx.opsets import require_opset
    from qpipe.onnx.skeleton import create_skeletons
    from qpipe.targets.simplify import simplify_model

    serialize_metadata(settings.metadata)  # raises for a reserved key
    lineage = context.job.lineage
    if any(isinstance(step.settings, QuantizeSettings) and not _is_eight_bit(step.settings) for step in lineage):
        require_opset(settings.opset, BIT_WIDTH_OPSET_REQUIREMENTS)
    model = prepare_for_export(context.model(), settings)
    Embedding(model.signature, settings)  # raises if `preprocess` or `nms` does not suit the model

    # A trial translation takes a second, and finds an unsupported operator before hours of training.
    needs_trial_translation = settings.opset or any(step.stage == "train" for step in lineage)
    key = (hash_architecture(model), context.target, repr(settings.get_export_arguments()))
    if needs_trial_translation and key not in _translatable_keys:
        target = get_target(context.target)
        simplify_model(model, target)
        # The value ranges that fp16 depends on are not known before training.
        create_skeletons(model, settings.model_copy(update={"fp16": False}), target)
        _translatable_keys.add(key)


@stage("export", produces=kinds.ONNX, depends_on=["data", "target", "machine", "recipe"], check=_check_export)
def run(settings: Export, context: Context) -> Result:
    """Write the model as an ONNX file, and check that it computes what the model does."""
    from qpipe.onnx.drop_in import find_drop_in_form, write_native_model
    from qpipe.onnx.export import export
    from qpipe.onnx.files import get_weights_path, read_signature
    from qpipe.tasks.registry import get_task

    model = context.model()
    path = context.folder / "model.onnx"
    inputs = next(context.batches(model, _CHECK_SAMPLE_COUNT))
    metadata = {"recipe": _describe_recipe(context), **_map_leaves(_redact_text, settings.metadata)}
    metrics = export(model, path, inputs, context.target, metadata=metadata, **settings.get_export_arguments())

    files = {"onnx": path}
    if get_weights_path(path).exists():
        files["weights"] = get_weights_path(path)
    drop_in_form = find_drop_in_form(model, settings)
    if drop_in_form:
        native_directory = write_native_model(drop_in_form, path, get_target(context.target))
        if native_directory:
            files[context.target] = native_directory
    if settings.testcase:
        files["testcase"] = _write_testcase(model, settings, settings.testcase, context)

    preprocessing = read_signature(path).preprocessing
    if preprocessing:
        metrics["height"], metrics["width"] = preprocessing.size
    # `validate` reports how closely PyTorch predicted the file's score.
    input_metrics = context.inputs["input"].metrics
    for main_metric in get_task(model.signature).metrics[:1]:
        if main_metric.name in input_metrics:
            metrics[f"simulated_{main_metric.name}"] = input_metrics[main_metric.name]
    return Result(metrics, files)


def _is_eight_bit(settings: QuantizeSettings) -> bool:
    precisions = [settings, *settings.layers.values()]
    return all(precision.weight_bits == precision.activation_bits == 8 for precision in precisions)


def _describe_recipe(context: Context) -> Any:
    """Return the steps that led to the file. Files are shared, so the result holds no path and no secret."""
    steps = [{"uses": step.stage, **_dump_changed_settings(step.settings)} for step in context.job.lineage]
    recipe = {
        "name": context.job.properties["recipe"],
        "target": context.target,
        "steps": _map_leaves(_hide_path, steps),
    }
    return _map_leaves(_redact_text, recipe)


def _dump_changed_settings(settings: Settings) -> dict[str, Any]:
    """Inside a changed setting, a default value still matters, as where one layer overrides the model's bit width."""
    changed_names = settings.model_dump(by_alias=True, exclude_defaults=True).keys()
    values = settings.model_dump(by_alias=True, exclude_unset=True)
    return {name: value for name, value in values.items() if name in changed_names}


def _write_testcase(model: Model, settings: Export, testcase_settings: TestcaseSettings, context: Context) -> Path:
    from qpipe.data.dataset import draw_samples
    from qpipe.ir.structure import to_keyword_arguments
    from qpipe.onnx.embedding import Embedding
    from qpipe.onnx.export import prepare_for_export
    from qpipe.onnx.testcase import export_testcase
    from qpipe.tasks.loading import create_loader

    directory = context.folder / "testcase"
    signature = Embedding(prepare_for_export(model, settings).signature, settings).signature
    for sample in draw_samples(context.dataset.train, testcase_settings.data_sets, context.seed):
        (batch,) = create_loader([sample], signature)
        export_testcase(
            model,
            to_keyword_arguments(signature, batch.inputs),
            directory,
            gradients=testcase_settings.gradients,
            strip=testcase_settings.strip,
            target=context.target,
            metadata=_map_leaves(_redact_text, testcase_settings.metadata),
            **settings.get_export_arguments(),
        )
    return directory


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested dictionaries and sequences with `function` applied to each of their other values."""
    if isinstance(value, dict):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_leaves(function, item) for item in value]
    return function(value)


def _hide_path(value: Any) -> Any:
    if isinstance(value, str):
        is_path = len(PurePosixPath(value).parts) > 1 or len(PureWindowsPath(value).parts) > 1
        return _PATH_PLACEHOLDER if is_path else value
    return _PATH_PLACEHOLDER if isinstance(value, Path) else value


def _redact_text(value: Any) -> Any:
    return redact_secrets(value) if isinstance(value, str) else value
