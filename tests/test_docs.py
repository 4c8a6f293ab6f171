"""The manual's examples work: its commands and recipes make valid configurations, and its Python runs."""

import re
import shlex
from pathlib import Path

import pytest
from torch import nn

import qpipe
from qpipe.cli.config import parse_config
from qpipe.pipeline.compose import compose_config, resolve_config
from qpipe.pipeline.registry import STAGES
from qpipe.tasks import metrics
from tests.helpers import capture_module, create_block, create_classifier, create_images

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run these files, each in a process of its own.
TESTED_SOURCES = [path.read_text() for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("tests/plugins/*.py")]]


def find_code_blocks(language):
    return [text for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def find_recipe_commands():
    lines = (line for text in find_code_blocks("bash") for line in text.replace("\\\n", "").splitlines())
    return [line for line in lines if "+recipe=" in line]


@pytest.mark.parametrize("line", find_recipe_commands())
def test_commands(line):
    Path("best.pt").touch()
    words = shlex.split(line, comments=True)
    overrides = [word for word in words[words.index("qpipe") + 1 :] if "=" in word]
    overrides = [re.sub(r"^data\.root=.*", "data.root=.", word) for word in overrides]
    first_values = [re.sub(r"=(?:choice\()?([^,\[]+),.*", r"=\1", word) for word in overrides]
    assert "validate" in [node.name for node in parse_config(resolve_config(compose_config(first_values)[0])).nodes]


@pytest.mark.parametrize("text", find_code_blocks("yaml"))
def test_recipes(text):
    Path("recipes").mkdir()
    Path("recipes/shown.yaml").write_text(text)
    assert len(parse_config(resolve_config(compose_config(["+recipe=shown"])[0])).nodes) > 1


@pytest.fixture
def _restore_registries(monkeypatch):
    monkeypatch.setattr(metrics, "_USER_METRICS", {})
    yield
    STAGES.pop("count_small", None)


@pytest.mark.usefixtures("_restore_registries")
@pytest.mark.parametrize(
    "text", [text for text in find_code_blocks("python") if text not in TESTED_SOURCES], ids=lambda text: text[:40]
)
def test_python(text):
    module = create_classifier()
    inputs = create_images()
    namespace = {
        "__name__": "manual",
        "qpipe": qpipe,
        "module": module,
        "model": capture_module(module),
        "example_inputs": (inputs,),
        "inputs": inputs,
        "other_inputs": create_images(),
        "batches": [create_images(16)],
    }
    exec(text, namespace)
    if "forward" in namespace:
        example = type("Example", (nn.Module,), {"forward": namespace["forward"]})()
        example.backbone = create_block(3, 8)
        example.head = nn.Conv2d(8, 2, 1)
        qpipe.export(capture_module(example), "model.onnx")
    assert {"small", "int8", "count_small"} & namespace.keys() or any(Path().glob("**/*.onnx"))


def test_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, anchor)
