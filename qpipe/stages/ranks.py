"""Stages under torchrun. Rank 0 runs the recipe; the other ranks are workers that join it for each `train` node."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qpipe._utils.errors import QpipeError
from qpipe._utils.progress import console
from qpipe._utils.settings import Settings
from qpipe.data.settings import DataSettings
from qpipe.pipeline.registry import STAGES
from qpipe.pipeline.result import Job, Result
from qpipe.stages.context import Context
from qpipe.stages.data import OpenedData, open_data
from qpipe.targets.registry import TARGETS
from qpipe.tasks.metrics import get_user_metrics
from qpipe.tasks.registry import TASKS

if TYPE_CHECKING:
    from qpipe.training.process_group import DistributedProcessGroup

# torchrun ends every rank when one fails, so a failed worker waits this long for rank 0 to write its summary.
_FAILURE_GRACE_SECONDS = 5

_process_group: DistributedProcessGroup | None = None  # set on rank 0 only


class _NodeRequest(Settings):
    """What a worker needs to run a node. The content of `model_files` follows it, in order."""

    stage: str
    settings: dict[str, Any]
    plugin_modules: list[str]
    data_settings: dict[str, Any]
    data_digest: str
    data_inspection: dict[str, Any]
    task: str | None
    target: str
    device_name: str
    seed: int
    model_files: dict[str, list[str]]  # the file names of each input's saved model


def get_process_count() -> int:
    """Return the number of torchrun ranks on rank 0, and 1 without torchrun."""
    return _process_group.world_size if _process_group else 1


def run_as_rank(command: Callable[[], None]) -> None:
    """Join torchrun's process group. Rank 0 then calls `command`, and the others serve its requests until it ends."""
    from qpipe.training.process_group import DistributedProcessGroup

    global _process_group
    process_group = DistributedProcessGroup()
    if process_group.rank:
        _run_worker(process_group)
        return
    _process_group = process_group
    try:
        command()
    except SystemExit:
        _stop_workers(process_group)
        raise
    _stop_workers(process_group)


@contextmanager
def distribute_stage(stage_name: str, settings: Settings, context: Context) -> Iterator[Context]:
    """Start the same node on the workers, if there are any, and yield `context` with its `ranks` set.

    The workers need the same data and user modules, but no shared directory: they receive the input models.
    """
    process_group = _process_group
    if process_group is None:
        yield context
        return
    model_paths = {name: sorted(result.files["model"].iterdir()) for name, result in context.inputs.items()}
    request = _NodeRequest(
        stage=stage_name,
        settings=settings.model_dump(mode="json", exclude_unset=True),
        plugin_modules=_list_plugin_modules(stage_name),
        data_settings=context.data.model_dump(mode="json", by_alias=True, exclude_unset=True),
        data_digest=context.job.properties["data"],
        data_inspection=dict(context.dataset.inspection),
        task=context.job.properties["task"],
        target=context.target,
        device_name=context.device_name,
        seed=context.seed,
        model_files={name: [path.name for path in paths] for name, paths in model_paths.items()},
    )
    try:
        process_group.broadcast_message(dict(request))
        for paths in model_paths.values():
            for path in paths:
                process_group.broadcast_bytes(path.read_bytes())
        yield replace(context, ranks=process_group)
    except Exception as error:
        first_failure = process_group.record_failure(str(error))
        process_group.close()
        if not first_failure.startswith("rank 0:"):
            raise QpipeError(first_failure) from error
        if isinstance(error, RuntimeError) and "gloo" in str(error):
            raise QpipeError(f"Another rank exited or timed out: {error}") from error
        raise


def _list_plugin_modules(stage_name: str) -> list[str]:
    """Return the modules whose import registers the stage, and each task, target and metric that it may use."""
    plugins = [STAGES[stage_name].function, *TASKS.get_plugins().values(), *TARGETS.get_plugins().values()]
    plugins += [user_metric.function for user_metric in get_user_metrics()]
    return list(dict.fromkeys(plugin.__module__ for plugin in plugins))


def _stop_workers(process_group: DistributedProcessGroup) -> None:
    with suppress(QpipeError, RuntimeError):  # they have exited already, and the summary says why
        process_group.broadcast_message(None)
        process_group.close()


def _run_worker(process_group: DistributedProcessGroup) -> None:
    console.quiet = True
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # where rank 0 finds the user's modules
    try:
        _serve_requests(process_group)
        process_group.close()
    except Exception as error:
        failure = str(error) if isinstance(error, QpipeError) else f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):  # the store has closed with rank 0
            failure = process_group.record_failure(failure)
            process_group.close()
        time.sleep(_FAILURE_GRACE_SECONDS)
        sys.exit(failure)


def _serve_requests(process_group: DistributedProcessGroup) -> None:
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data_by_digest: dict[str, OpenedData] = {}
        while message := process_group.broadcast_message():
            request = _NodeRequest.parse(message)
            for module_name in request.plugin_modules:
                import_module(module_name)
            data_settings = DataSettings.parse(request.data_settings, "data")
            if request.data_digest not in data_by_digest:
                # With rank 0's inspection, a worker hashes the files but decodes none.
                data_context = open_data(
                    data_settings, request.task, temporary_directory, request.seed, request.data_inspection or None
                )
                data_by_digest[request.data_digest] = stack.enter_context(data_context)
            data = data_by_digest[request.data_digest]
            if data.digest != request.data_digest:
                raise QpipeError("its data differs from rank 0's. Every machine needs the same files under data.root.")
            with tempfile.TemporaryDirectory(dir=temporary_directory) as node_directory:
                job = _receive_job(process_group, request, Path(node_directory))
                context = Context(
                    job, data.dataset, data_settings, request.target, request.device_name, request.seed, process_group
                )
                stage = STAGES[request.stage]
                stage.function(stage.settings.parse(request.settings), context)


def _receive_job(process_group: DistributedProcessGroup, request: _NodeRequest, node_directory: Path) -> Job:
    inputs = {}
    for input_name, file_names in request.model_files.items():
        model_directory = node_directory / input_name
        model_directory.mkdir()
        for file_name in file_names:
            (model_directory / Path(file_name).name).write_bytes(process_group.broadcast_bytes(b""))
        inputs[input_name] = Result(files={"model": model_directory})
    return Job(node_directory, inputs)
