import json
from pathlib import Path

import pytest
import torch

import qpipe
from tests.helpers import Net, capture_module, compute_difference, create_classifier, create_images, quantize_module


def apply_special_arguments(module, x):
    """Uses each kind of argument that JSON lacks: a device, an infinite float and a dtype."""
    threshold = torch.ones(16, device=x.device)
    return x.masked_fill(x > threshold, -torch.inf).double().exp()


MODEL_FACTORIES = {
    "float": lambda: capture_module(create_classifier()),
    "special arguments": lambda: capture_module(Net(apply_special_arguments)),
    "quantized": lambda: quantize_module(create_classifier()),
    "masked": lambda: qpipe.prune(capture_module(create_classifier())),
    "shrunk": lambda: qpipe.speedup(qpipe.prune(capture_module(create_classifier()))),
}


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_round_trip_is_exact(kind):
    model = MODEL_FACTORIES[kind]()
    qpipe.save(model, "saved")
    loaded = qpipe.load("saved")
    assert loaded.signature == model.signature
    assert loaded.history == model.history
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert compute_difference(model, loaded, create_images()) < 1e-6


def test_save_replaces_only_a_saved_model():
    model = capture_module(create_classifier())
    qpipe.save(model, "saved")
    qpipe.save(model, "saved")
    user_file = Path("saved/notes.txt")
    user_file.write_text("user data")
    with pytest.raises(qpipe.QpipeError, match="something other than"):
        qpipe.save(model, "saved")
    assert user_file.read_text() == "user data"


@pytest.mark.parametrize(
    ("node_changes", "message"),
    [
        ({"target": "os.getcwd"}, "not allowed"),
        ({"target": "aten.from_file.default"}, "not allowed"),
        ({"target": "aten._print.default"}, "not allowed"),
        ({"target": "aten.add_.Tensor"}, "not allowed"),
        ({"op": "call_method"}, "unknown call_method"),
        ({"op": "get_attr", "target": "__class__"}, "unknown get_attr"),
        ({"args": [{"torch": "load"}]}, "unknown argument"),
    ],
)
def test_load_accepts_only_pure_operators(node_changes, message):
    qpipe.save(capture_module(Net(lambda module, x: x.relu())), "saved")
    graph_file = Path("saved/graph.json")
    document = json.loads(graph_file.read_text())
    document["nodes"][-2].update(node_changes)
    graph_file.write_text(json.dumps(document))
    with pytest.raises(qpipe.QpipeError, match=message):
        qpipe.load("saved")


def test_directory_without_a_model_is_refused():
    with pytest.raises(qpipe.QpipeError, match="not a readable qpipe model"):
        qpipe.load(".")
