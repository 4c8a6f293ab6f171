"""Composing and checking a configuration."""

from pathlib import Path

import pytest

import qpipe
from qpipe.cli.config import load_config
from qpipe.pipeline.compose import compose_config
from qpipe.pipeline.recipes import find_recipe_files
from tests.pipeline.runs import run_toy, write_module


def get_config_error(recipe, *overrides):
    with pytest.raises(qpipe.ConfigError) as error:
        qpipe.run(recipe, overrides)
    assert not Path("calls.log").exists()
    assert not Path("mlflow.db").exists()
    return str(error.value)


def load_recipe(recipe, *overrides):
    return load_config(compose_config([f"+recipe={recipe}", *overrides])[0], recipe, overrides)


def get_nodes(recipe, *overrides):
    return {node.name: node.settings for node in load_recipe(recipe, *overrides).nodes[1:]}


def test_all_problems_are_reported_together_with_suggestions():
    expected_texts = {
        "+recpie=x": "Did you mean 'recipe'",
        "target=openvin": "Did you mean 'openvino'",
        "data=voc": "data.root",
        "model.widht=8": "Did you mean 'width'",
        "hardware=locl": "Did you mean 'local'",
        "stages.float.epoch=1": "Did you mean 'epochs'",
        "stages.qat.teacher=flaot": "Did you mean 'float'",
        "stages.qat.lr=-1": "stages.qat.lr",
        "stages.qat.augment.mosiac=0": "Did you mean 'mosaic'",
        "stages.quantize.layers.stem.weight_bit=4": "layers.stem.weight_bit: unknown key. Did you mean 'weight_bits'",
        "stages.baseline.uses=exprot": "Did you mean 'export'",
    }
    message = get_config_error("yolo_qat", *expected_texts)
    assert [text for text in expected_texts.values() if text not in message] == []


@pytest.mark.parametrize(
    ("recipe", "override", "expected_text"),
    [
        ("yolo_qat", "stages.float.input=qat", "cycle"),
        ("yolo_qat", "stages.validate.input=qat", "reads 'onnx file'"),
        ("yolo_qat", "+stages.again={uses:quantize,input:qat}", "kind 'quantized model'"),
        ("yolo_qat", "stages.validate.against=null", "`against`"),
        ("yolo_qat", "+stages.model={uses:export}", "not 'model'"),
        ("yolo_qat", "stages.qat=null", "the node 'qat' is removed"),
        ("yolo_qat", "stages.qta=null", "Did you mean 'qat'"),
        ("yolo_qat", "data.root=photos", "format"),
        ("yolo_qat", "model=yolo_nass", "Did you mean 'yolo_nas'"),
        ("yolo_qat", "plugins=[nowhere]", "importing 'nowhere' failed"),
        ("yolo_qat", "objective=validat.map", "Did you mean 'validate'"),
        ("yolo_qat", "goal.max_dorp=0.1", "Did you mean 'goal.max_drop'"),
        ("yolo_prune_qat", "stages.speedup.input=float", "masked"),
        ("yolo_prune_qat", "stages.prune.pattern=2:4", "masked"),
        ("yolo_prune_qat", "stages.prune.schedule=cubic", "must still prune"),
        ("yolo_prune_qat", "+stages.late={uses:prune,input:qat}", "kind 'quantized model'"),
        ("yolo_qta", "seed=0", "yolo_qat"),
    ],
)
def test_an_invalid_configuration_is_refused(recipe, override, expected_text):
    assert expected_text in get_config_error(recipe, override)


def test_custom_data_needs_a_source_that_accepts_it():
    assert "does not accept custom batches" in get_config_error("yolo_qat", "data=custom", "data._target_=a.b")


def test_every_built_in_recipe_is_valid_and_shows_its_command():
    for name, path in find_recipe_files().items():
        if name != "toy":
            overrides = ["model._target_=a.b", "data._target_=a.c"] if "generic" in name else []
            assert f"qpipe +recipe={name}" in path.read_text()
            assert list(get_nodes(name, *overrides))[-1] == "validate"


def test_a_users_recipe_inherits_and_a_broken_one_affects_no_other():
    Path("recipes/broken.yaml").write_text("stages: [unclosed")
    Path("recipes/mine.yml").write_bytes("\ufeffdefaults: [yolo_ptq]\r\nstages:\r\n  prune:\r\n".encode())
    assert list(get_nodes("mine")) == ["float", "quantize", "export", "baseline", "validate", "prune"]
    assert "broken.yaml' cannot be read" in get_config_error("broken")


@pytest.mark.parametrize("null", ["null", "~"])
def test_null_in_a_recipe_removes_an_inherited_node_and_an_empty_value_keeps_it(null):
    Path("recipes/mine.yaml").write_text(f"defaults: [toy]\nstages:\n  other: {null}\n  second:\n  export:\n")
    nodes = get_nodes("mine")
    assert list(nodes) == ["first", "second", "export"]
    assert nodes["second"].add == 10
    Path("recipes/child.yaml").write_text("defaults: [mine]\nstages: {other: {uses: count}}")
    assert get_nodes("child")["other"].add == 1


def test_null_for_a_node_that_is_not_inherited_is_refused():
    Path("recipes/mine.yaml").write_text("stages: {quantize: {}, export: null}")
    assert "stages.export: null removes a node" in get_config_error("mine")


def test_a_goal_reaches_the_nodes_that_read_it():
    settings = get_nodes("ptq", "goal.max_drop=0.05", "goal.max_size_mb=3")["validate"]
    assert (settings.max_drop, settings.max_size_mb) == (0.05, 3)
    assert get_nodes("yolo_prune_qat", "stages.validate.max_drop=0.5")["validate"].max_drop == 0.5


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("toy", ["goal.max_latency_ms=2"]),
        ("toy", ["goal.timeout_minutes=30"]),
        ("ptq", ["goal.max_drop=0.05", "stages.validate.max_drop=0.1"]),
        ("ptq", ["goal.max_drop=0.05", "stages.validate=null"]),
        ("with_goal", []),
    ],
)
def test_a_goal_that_no_node_reads_is_refused(recipe, overrides):
    Path("recipes/with_goal.yaml").write_text("defaults: [toy]\ngoal: {max_size_mb: 1}")
    assert "no node of this recipe reads it" in get_config_error(recipe, *overrides)


def test_nodes_run_after_their_inputs_wherever_they_are_written():
    assert list(get_nodes("toy", "stages.first.input=other")) == ["other", "first", "second"]


@pytest.mark.usefixtures("user_modules")
def test_an_entry_point_adds_a_stage():
    Path("shipped-1.dist-info").mkdir()
    Path("shipped-1.dist-info/METADATA").write_text("Name: shipped\nVersion: 1\n")
    Path("shipped-1.dist-info/entry_points.txt").write_text("[qpipe.stages]\nmine = shipped_stage\n")
    write_module("shipped_stage", "import qpipe\n@qpipe.stage('shipped')\ndef run(s: qpipe.Settings, context): ...")
    assert run_toy("stages.extra.uses=shipped")["stages"]["extra"]["status"] == "ran"


@pytest.mark.usefixtures("user_modules")
def test_a_plugins_source_target_and_hardware_need_no_yaml_file():
    write_module(
        "my_plugins",
        """
from qpipe.hardware.hardware import HardwareSettings
from qpipe.hardware.registry import HARDWARE
from qpipe.sources.registry import register_source
from qpipe.sources.source import Source
from qpipe.targets.registry import TARGETS

@register_source("my_zoo")
class ZooSource(Source):
    depth: int = 1

@TARGETS.register("my_runtime")
class MyTarget(TARGETS.get_plugin("onnxruntime")): ...

class BoardSettings(HardwareSettings):
    cores: int = 1

@HARDWARE.register("my_board")
class Board(HARDWARE.get_plugin("local")):
    settings_type = BoardSettings
""",
    )
    overrides = ["model=my_zoo", "model.depth=3", "target=my_runtime", "hardware=my_board", "hardware.cores=2"]
    config = load_recipe("ptq", "plugins=[my_plugins]", *overrides)
    assert (config.model.depth, config.run.target, config.hardware.cores) == (3, "my_runtime", 2)
    Path("recipes/mine.yaml").write_text("defaults: [ptq, override /model: my_zoo]\nplugins: [my_plugins]")
    assert load_recipe("mine").model.loader == "my_zoo"
