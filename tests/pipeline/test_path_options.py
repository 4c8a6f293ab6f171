"""`model=PATH` and `data=PATH`."""

from pathlib import Path

import pytest

import qpipe
from qpipe._utils.errors import ConfigError
from qpipe.cli.path_options import replace_path_arguments, resolve_data_path, resolve_model_path
from qpipe.pipeline.compose import compose_config, resolve_config

CONTENT_BY_SUFFIX = {
    ".json": '{"images": [{"file_name": "1.jpg"}]}',
    ".xml": "<annotation></annotation>",
    ".yaml": "train: images\nnames: [a]",
}


def write_files(root, *names):
    for name in names:
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(CONTENT_BY_SUFFIX.get(path.suffix, ""))


def compose_section(group, *overrides):
    config, _, _ = compose_config(replace_path_arguments(["+recipe=ptq", *overrides]))
    return resolve_config(config)[group]


@pytest.mark.parametrize(
    ("expected_format", "names"),
    [
        ("yolo", ["data.yaml", "images/train/1.jpg", "labels/train/1.txt"]),
        ("coco", ["train/_annotations.coco.json", "train/1.jpg"]),
        ("voc", ["Annotations/1.xml", "JPEGImages/1.jpg"]),
        ("masks", ["images/1.jpg", "masks/1.png"]),
        ("pairs", ["train/noisy/1.png", "train/clean/1.png"]),
        ("imagefolder", ["train/cat/1.jpg", "train/dog/1.jpg", "val/cat/2.jpg"]),
        ("images", ["train/1.jpg", "val/2.jpg"]),
    ],
)
def test_directory_selects_its_format(expected_format, names):
    write_files("my data, (1)", *names)
    section = resolve_data_path(compose_section("data", "data=my data, (1)", "data.image_size=64"))
    assert section == {"format": expected_format, "root": "my data, (1)", "image_size": 64}


def test_two_formats_stop_the_run_until_one_is_chosen():
    write_files("both", "1.jpg", "1.xml", "instances.json")
    with pytest.raises(ConfigError, match="fits the formats coco and voc"):
        resolve_data_path(compose_section("data", "data=both"))
    assert resolve_data_path(compose_section("data", "data=both", "data.format=voc"))["format"] == "voc"


def test_sweep_may_mix_paths_and_names_and_a_name_wins_over_a_directory():
    write_files(".", "a/data.yaml", "b/data.yaml", "coco/1.jpg")
    (argument,) = replace_path_arguments(["data=a/data.yaml,b/data.yaml,coco"])
    sections = [compose_config([f"data={option}"])[0].data for option in argument.removeprefix("data=").split(",")]
    assert [resolve_data_path(section)["root"] for section in sections[:2]] == ["a/data.yaml", "b/data.yaml"]
    assert sections[2].format == "coco"


def test_missing_or_unrecognized_path_is_refused():
    with pytest.raises(ConfigError, match=r"no file or directory 'runs/best\.pt'"):
        replace_path_arguments(["model=runs/best.pt"])
    write_files(".", "weights.pt")
    with pytest.raises(ConfigError, match=r"no source recognizes 'weights\.pt'"):
        resolve_model_path(compose_section("model", "model=weights.pt"))


def test_run_on_a_path_names_its_timing_conditions_and_needs_no_checkpoint_format(capsys):
    from qpipe.data.demo import write_class_dataset

    write_class_dataset(Path("shapes"))
    overrides = ["model=custom", "model._target_=tests.helpers.create_classifier", "model.trained=true", "data=shapes"]
    overrides += ["data.image_size=16", "tracking=none", "stages.checkpoint.input=model", "stages.validate.threads=1"]
    overrides += ["stages.validate.seconds=0.05", "stages.validate.timeout_seconds=0.05"]
    stages = qpipe.run("ptq", overrides)["stages"]
    assert (stages["checkpoint"]["status"], stages["checkpoint"]["files"]) == ("ran", {})
    output = " ".join("".join(capsys.readouterr()).split())
    assert "timed at 16x16 pixels on onnxruntime" in output
    assert "and 1 thread" in output
