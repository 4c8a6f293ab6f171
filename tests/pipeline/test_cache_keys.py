"""A result is reused when, and only when, nothing that decides it has changed."""

import importlib
import json
import shutil
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from PIL import Image

import qpipe
from qpipe.cli.config import load_config
from qpipe.cli.plugin_keys import describe_plugins
from qpipe.pipeline import trimming
from qpipe.pipeline.cache_keys import NamedFiles, describe_settings
from qpipe.pipeline.compose import compose_config
from qpipe.pipeline.fingerprints import compute_digest
from qpipe.pipeline.saved_config import format_config
from tests.pipeline.runs import get_statuses, run_toy, write_module

pytestmark = pytest.mark.usefixtures("user_modules")

STAGE_MODULE = """
import qpipe
{header}

class MySettings(qpipe.Settings):
    path: str = ""
    number: int = 1
{methods}

@qpipe.stage("mine")
def run(settings: MySettings, context):
    {body}
    return qpipe.Result({{"value": {expression}}})
"""
ONLY_MY_NODE = ["plugins=[mine]", "~stages.first", "~stages.second", "~stages.other", "stages.mine.uses=mine"]


def write_stage(expression, header="", body="pass", methods=""):
    write_module("mine", STAGE_MODULE.format(expression=expression, header=header, body=body, methods=methods))


def run_my_stage(*overrides):
    """Return the node's status and value."""
    node = run_toy(*ONLY_MY_NODE, *overrides)["stages"]["mine"]
    return node["status"], node["metrics"].get("value", node.get("error"))


def load_recipe(recipe, *overrides):
    return load_config(compose_config([f"+recipe={recipe}", *overrides])[0], recipe, overrides)


def compute_settings_key(config):
    directories = (config.cache_directory, Path("out"))
    return compute_digest([describe_settings(node, NamedFiles(node, *directories)) for node in config.nodes])


def test_only_what_changed_runs_again():
    assert get_statuses(run_toy()) == ["ran"] * 3
    assert get_statuses(run_toy("stages.first.add=1")) == ["cached"] * 3
    assert get_statuses(run_toy("stages.second.add=11")) == ["cached", "ran", "cached"]
    assert get_statuses(run_toy("stages.first.add=2")) == ["ran", "ran", "cached"]
    assert get_statuses(run_toy("seed=1")) == ["ran"] * 3


def test_data_counts_by_content():
    run_toy()
    shutil.copytree("photos", "moved")
    assert get_statuses(run_toy("data.root=moved")) == ["cached"] * 3
    Image.new("RGB", (32, 32), (0, 0, 9)).save("moved/class0/0.png")
    assert get_statuses(run_toy("data.root=moved")) == ["ran"] * 3


def test_timings_are_not_reused_on_another_machine(monkeypatch):
    write_module(
        "mine", "import qpipe\n@qpipe.stage('mine', depends_on=['machine'])\ndef run(s: qpipe.Settings, c): ..."
    )
    assert [run_my_stage()[0] for _ in range(2)] == ["ran", "cached"]
    monkeypatch.setattr("qpipe.cli.run.get_machine_fingerprint", lambda: "another")
    assert run_my_stage()[0] == "ran"


def test_a_result_is_not_reused_for_an_input_that_was_computed_again_differently():
    write_stage("next(VALUES)", header="VALUES = iter([1, 2])")
    overrides = ["plugins=[mine,tests.pipeline.toy_stages]", "stages.mine.uses=mine", "stages.first.input=mine"]
    run_toy(*overrides)
    (entry,) = [entry for entry in trimming.list_entries(Path("outputs/cache")) if entry.stage == "mine"]
    shutil.rmtree(entry.directory)
    nodes = run_toy(*overrides)["stages"]
    assert {name: node["status"] for name, node in nodes.items() if node["status"] != "ran"} == {"other": "cached"}


@pytest.mark.parametrize(
    ("shared_overrides", "default_override"),
    [
        (
            ["stages.quantize.weight_bits=4", "stages.quantize.layers.stem.per_channel=false"],
            "stages.quantize.layers.stem.weight_bits=8",
        ),
        (["stages.qat.augment.scale=0.1"], "stages.qat.augment.mosaic=0.5"),
        (["model=custom", "model._target_=a.b"], "model.preprocessing.resize=crop"),
    ],
)
def test_an_overlay_that_sets_a_default_has_its_own_key_and_saved_config(shared_overrides, default_override):
    keys = []
    for overrides in (shared_overrides, [*shared_overrides, default_override]):
        config = load_recipe("qat", *overrides)
        keys.append(compute_settings_key(config))
        Path("recipes/saved.yaml").write_text(format_config(config.dump_values(), {}))
        assert compute_settings_key(load_recipe("saved")) == keys[-1]
    assert keys[0] != keys[1]


def test_a_node_setting_that_repeats_its_default_keeps_the_key():
    overrides = ["stages.quantize.weight_bits=8", "stages.qat.accumulate=1", "stages.export.fp16=false"]
    assert compute_settings_key(load_recipe("qat", *overrides)) == compute_settings_key(load_recipe("qat"))


def test_a_stage_that_tests_for_unset_settings_is_keyed_by_them():
    write_stage("len(settings.model_fields_set)")
    assert run_my_stage() == ("ran", 0)
    assert run_my_stage("stages.mine.number=1") == ("ran", 1)


@pytest.mark.parametrize("note", [r"'\${not.a.key}'", "'1e3'", "'null'", "'größe: 1 # 2'"])
def test_a_saved_config_keeps_text_as_text(note):
    summary = run_toy(f"stages.first.note={note}", "hydra.run.dir=out")
    shutil.copy("out/config.yaml", "recipes/saved.yaml")
    repeated_summary = qpipe.run("saved")
    assert get_statuses(repeated_summary) == ["cached"] * 3
    assert repeated_summary["recipe"] == summary["recipe"]


def test_an_edited_stage_runs_again_once_it_is_reloaded():
    write_stage("1")
    assert run_my_stage() == ("ran", 1)
    write_stage("2")
    assert run_my_stage() == ("cached", 1)
    importlib.reload(sys.modules["mine"])
    assert run_my_stage() == ("ran", 2)
    importlib.reload(sys.modules["mine"])
    assert run_my_stage() == ("cached", 2)


@pytest.mark.parametrize(
    ("template", "writes_bytecode"),
    [
        ("def get_value(): return {}", False),
        ("def get_value(value={}): return value", False),
        ("VALUE = {}\ndef get_value(): return VALUE", False),
        ("class Loss:\n    weight = {}\ndef get_value(): return Loss.weight", False),
        ("VALUE = int('{}')\ndef get_value(): return VALUE", True),
    ],
)
def test_code_that_was_edited_after_its_import_is_not_cached_as_the_new_code(monkeypatch, template, writes_bytecode):
    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_bytecode)
    write_stage("helper.get_value()", header="import helper")
    write_module("helper", template.format(1))
    helper = importlib.import_module("helper")
    write_module("helper", template.format(2))
    assert run_my_stage() == ("ran", 1)
    importlib.reload(helper)
    assert run_my_stage() == ("ran", 2)


def test_a_name_imported_before_a_reload_counts_as_the_old_code():
    write_stage("get_value()", header="from helper import get_value")
    write_module("helper", "def get_value(): return 1")
    run_my_stage()
    write_module("helper", "def get_value(): return 2")
    importlib.reload(sys.modules["helper"])
    assert run_my_stage()[1] == 1
    importlib.reload(sys.modules["mine"])
    assert run_my_stage() == ("ran", 2)


def test_a_lazy_import_counts_and_its_state_does_not():
    write_stage("helper.VALUE", body="import helper; helper.count_call()")
    write_module("helper", "VALUE = 1\nCALLS = 0\ndef count_call():\n    global CALLS\n    CALLS += 1")
    assert [run_my_stage(), run_my_stage()] == [("ran", 1), ("cached", 1)]
    sys.modules["helper"].VALUE = 5
    assert run_my_stage() == ("ran", 5)


def test_a_loss_and_a_callback_count_by_their_code():
    for override in ("stages.qat.loss._target_=losses.compute", "+stages.qat.callbacks=[{_target_:losses.compute}]"):
        keys = set()
        for value in (1, 2):
            write_module("losses", f"def compute(outputs, targets): return {value}")
            importlib.reload(importlib.import_module("losses"))
            keys.add(compute_settings_key(load_recipe("qat", override)))
        assert len(keys) == 2


def test_a_stage_from_a_notebook_counts_by_its_code_and_globals(monkeypatch):
    notebook = ModuleType("mine")
    monkeypatch.setitem(sys.modules, "mine", notebook)
    exec(STAGE_MODULE.format(expression="SCALE * 2", header="SCALE = 1", body="pass", methods=""), vars(notebook))
    assert [run_my_stage(), run_my_stage()] == [("ran", 2), ("cached", 2)]
    notebook.SCALE = 2
    assert run_my_stage() == ("ran", 4)
    exec(STAGE_MODULE.format(expression="SCALE * 3", header="", body="pass", methods=""), vars(notebook))
    assert run_my_stage() == ("ran", 6)


@pytest.mark.parametrize(
    ("source", "override"),
    [
        ("@TARGETS.register('mine')\nclass MyTarget(TARGETS.get_plugin('onnxruntime')):\n    x = {}", "target=mine"),
        ("@HARDWARE.register('mine')\nclass Board(HARDWARE.get_plugin('local')):\n    x = {}", "hardware=mine"),
        ("@register_metric('hits', task='classification')\ndef count_hits(outputs, targets): return {}", "seed=0"),
    ],
)
def test_a_plugin_counts_by_its_code(source, override):
    imports = (
        "from qpipe.hardware.registry import HARDWARE\nfrom qpipe.targets.registry import TARGETS\n"
        "from qpipe.tasks.metrics import register_metric\n"
    )
    stage = "@qpipe.stage('mine', depends_on=['data', 'target', 'machine'])\ndef run(s: qpipe.Settings, context): ..."
    write_module("mine", f"import qpipe\n{stage}")
    statuses = []
    for value in (1, 1, 2):
        write_module("my_plugin", imports + source.format(value))
        importlib.reload(importlib.import_module("my_plugin"))
        statuses.append(run_my_stage(override)[0])
    assert statuses == ["ran", "cached", "ran"]


def test_a_task_counts_by_its_code_for_its_own_models_only():
    Path("saved").mkdir()
    config = load_recipe("toy")
    source = "from qpipe.tasks.registry import Task, register_task\n@register_task('mine')\nclass MyTask(Task): x = {}"
    keys = {"mine": set(), "classification": set()}
    for value in (1, 2):
        write_module("my_task", source.format(value))
        importlib.reload(importlib.import_module("my_task"))
        for task_name, task_keys in keys.items():
            Path("saved/graph.json").write_text(json.dumps({"signature": {"task": task_name}}))
            source_result = qpipe.Result(files={"model": Path("saved")})
            task_keys.add(compute_digest(describe_plugins(config, None, config.nodes[1], source_result)))
    assert [len(task_keys) for task_keys in keys.values()] == [2, 1]


@pytest.mark.parametrize("setting", ["values/a.txt", "values"])
def test_a_path_in_a_string_setting_counts_by_its_content(setting):
    write_stage("int(Path('values/a.txt').read_text())", header="from pathlib import Path")
    Path("values").mkdir()
    Path("values/a.txt").write_text("1")
    assert [run_my_stage(f"stages.mine.path={setting}") for _ in range(2)] == [("ran", 1), ("cached", 1)]
    Path("values/a.txt").write_text("22")
    assert run_my_stage(f"stages.mine.path={setting}") == ("ran", 22)


def test_a_file_that_the_node_writes_does_not_count():
    write_stage("1", header="from pathlib import Path", body="Path(settings.path).write_text('epoch 1')")
    assert [run_my_stage("stages.mine.path=log.txt")[0] for _ in range(2)] == ["ran", "cached"]


def test_get_cache_key_adds_to_the_key(monkeypatch):
    write_stage("1", header="import os", methods="    def get_cache_key(self): return os.environ['REVISION']")
    statuses = []
    for revision in "aab":
        monkeypatch.setenv("REVISION", revision)
        statuses.append(run_my_stage()[0])
    assert statuses == ["ran", "cached", "ran"]


def test_a_custom_model_counts_by_its_code_weights_and_labels():
    Path("recipes/own.yaml").write_text(
        "defaults: [override /model: custom, override /data: imagefolder]\nplugins: [tests.pipeline.toy_stages]\n"
        "model: {_target_: network.build, weights: w.pt}\ndata: {root: photos, image_size: 4}\nstages: {count: {}}"
    )

    def get_status(activation):
        layers = f"nn.Flatten(), nn.Linear(48, 2), nn.{activation}()"
        write_module("network", f"from torch import nn\ndef build(): return nn.Sequential({layers})")
        sys.modules.pop("network", None)
        return qpipe.run("own", ["tracking=none"])["stages"]["count"]["status"]

    torch.save({"1.weight": torch.ones(2, 48), "1.bias": torch.zeros(2)}, "w.pt")
    assert [get_status("ReLU"), get_status("ReLU"), get_status("Tanh")] == ["ran", "cached", "ran"]
    torch.save({"1.weight": torch.ones(2, 48), "1.bias": torch.ones(2)}, "w.pt")
    assert get_status("Tanh") == "ran"
    Image.new("RGB", (32, 32), (0, 99, 0)).save("photos/class0/9.png")
    assert get_status("Tanh") == "ran"
    Path("photos/class0/9.png").rename("photos/class1/9.png")
    assert get_status("Tanh") == "ran"
