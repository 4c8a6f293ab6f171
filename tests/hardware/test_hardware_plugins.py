"""Hardware that is defined outside the package."""

import subprocess
import sys

import pytest

import qpipe
from qpipe.hardware.hardware import HardwareSettings
from qpipe.hardware.local import LocalHardware
from qpipe.hardware.machine import get_cached_measurement
from qpipe.hardware.registry import HARDWARE, get_hardware, parse_hardware_settings, register_hardware, use_hardware
from qpipe.hardware.runtimes import convert_to_arrays, open_session
from qpipe.hardware.timing import compare_latencies
from qpipe.hardware.timing_loop import Turn
from tests.helpers import capture_module, count_products, create_block, create_chain, create_images, quantize_module
from tests.onnx.helpers import MODEL_PATH


class BoardSettings(HardwareSettings):
    integer_ms: float = 1


class Board(LocalHardware):
    """A board on which a float kernel takes 2 ms, and an integer kernel takes `integer_ms`."""

    settings_type = BoardSettings
    is_closed = False

    def benchmark_models(self, sessions, inputs, seconds):
        turns = []
        for session, arrays in zip(sessions, inputs, strict=True):
            kinds = [kernel.is_integer for kernel in self.profile_model(session, arrays)]
            turns.append(Turn(self.settings.integer_ms * kinds.count(True) + 2 * kinds.count(False), seconds))
        return [turns] * 8

    def get_fingerprint(self):
        return self.settings.integer_ms

    def close(self):
        self.is_closed = True


@pytest.fixture(autouse=True)
def _register_board(monkeypatch):
    monkeypatch.setattr(HARDWARE, "_plugins", HARDWARE.get_plugins())
    register_hardware("board")(Board)


def use_board(**settings):
    return use_hardware(parse_hardware_settings({"name": "board", **settings}))


def test_the_hardware_is_current_only_inside_its_block():
    with use_board() as board:
        assert get_hardware() is board
    assert board.is_closed
    assert get_hardware().name == parse_hardware_settings({}).name == "local"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"name": "bord"}, "hardware.name: Unknown hardware 'bord'. Did you mean 'board'"),
        ({"name": "board", "integer_m": 1}, "hardware.integer_m: unknown key. Did you mean 'integer_ms'"),
        ({"integer_ms": 1}, "hardware.integer_ms: unknown key"),
    ],
)
def test_invalid_settings_name_their_key(values, message):
    with pytest.raises(qpipe.ConfigError, match=message):
        parse_hardware_settings(values)


def test_export_uses_the_timings_of_the_current_hardware():
    model = quantize_module(create_chain(create_block(3, 16), create_block(16, 16)))
    for integer_ms, expected_kernel_counts in ((1, (2, 0)), (5, (0, 2))):
        with use_board(integer_ms=integer_ms):
            qpipe.export(model, MODEL_PATH)
        assert count_products(open_session("onnxruntime", MODEL_PATH)) == expected_kernel_counts


def test_a_comparison_runs_on_the_hardware_of_its_sessions():
    qpipe.export(capture_module(create_chain(create_block(3, 4))), MODEL_PATH)
    inputs = convert_to_arrays([create_images(1)])
    local_session = open_session("onnxruntime", MODEL_PATH)
    with use_board():
        session = open_session("onnxruntime", MODEL_PATH)
        assert compare_latencies([session], [inputs], min_seconds=1, timeout_seconds=1).latencies_ms == [2]
        with pytest.raises(ValueError, match="same hardware"):
            compare_latencies([session, local_session], [inputs] * 2, min_seconds=1, timeout_seconds=1)
    latency = compare_latencies([local_session], [inputs], min_seconds=0.01, timeout_seconds=0.01).get_latency(0)
    assert 0 < latency.low < latency.estimate < latency.high


def test_each_hardware_has_its_own_cached_measurements():
    assert get_cached_measurement("onnxruntime", "key", lambda: "local") == "local"
    with use_board():
        assert get_cached_measurement("onnxruntime", "key", lambda: "board") == "board"
    assert get_cached_measurement("onnxruntime", "key", lambda: "again") == "local"


def test_discovering_the_plugins_imports_no_runtime_and_no_torch():
    program = """
import sys
from qpipe.hardware.machine import get_machine_fingerprint
from qpipe.targets.registry import TARGETS
get_machine_fingerprint()
print(sorted(TARGETS.get_plugins()), {"torch", "onnx", "onnxruntime", "openvino", "scipy"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == "['onnxruntime', 'openvino', 'tensorrt'] set()"
