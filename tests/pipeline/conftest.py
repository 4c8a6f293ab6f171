import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import qpipe
from tests.pipeline.runs import create_local_client

RECIPE = """
defaults:
  - override /model: timm
  - override /data: imagefolder
plugins: [tests.pipeline.toy_stages]
model: {name: test_resnet, pretrained: false}
data: {root: photos, image_size: 32}
stages:
  first:  {uses: count}
  second: {uses: count, input: first, add: 10}
  other:  {uses: count, add: 100}
"""


@pytest.fixture(scope="session")
def _project_template(tmp_path_factory):
    """A working directory whose cache already holds the model, so that subprocesses need not import torch."""
    directory = tmp_path_factory.mktemp("template")
    for index in range(4):
        class_directory = directory / "photos" / f"class{index % 2}"
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (60 * index, 0, 0)).save(class_directory / f"{index}.png")
    (directory / "recipes").mkdir()
    (directory / "recipes" / "toy.yaml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        qpipe.run("toy", ["tracking=none", "~stages.second", "~stages.other", "stages.first.add=-1"])
    (directory / "calls.log").unlink()
    return directory


@pytest.fixture(autouse=True)
def _project(_project_template, _isolated, monkeypatch):
    shutil.copytree(_project_template, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)


@pytest.fixture(scope="session")
def _empty_store(tmp_path_factory):
    """Creating MLflow's schema takes two seconds, so the tests copy one store."""
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    create_local_client(path)
    return path


@pytest.fixture
def client(_empty_store, _project):
    """The client of an empty default store."""
    _empty_store.copy("mlflow.db")
    return create_local_client()


@pytest.fixture
def user_modules(monkeypatch):
    """Makes the working directory importable, and afterwards forgets its modules and what they have registered."""
    from qpipe.hardware.registry import HARDWARE
    from qpipe.pipeline.registry import STAGES
    from qpipe.sources.registry import SOURCES
    from qpipe.targets.registry import TARGETS
    from qpipe.tasks import metrics
    from qpipe.tasks.registry import TASKS

    directory = Path.cwd()
    monkeypatch.syspath_prepend(directory)
    for registry in (HARDWARE, SOURCES, TARGETS, TASKS):
        monkeypatch.setattr(registry, "_plugins", registry.get_plugins())
    monkeypatch.setattr(metrics, "_USER_METRICS", {})
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(directory)):
            del sys.modules[name]
    for name, stage in list(STAGES.items()):
        if stage.function.__module__ not in sys.modules:
            del STAGES[name]
