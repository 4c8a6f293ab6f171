"""Runs and profiles a file with ONNX Runtime's CPU provider."""

import json
import statistics
import tempfile
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import onnxruntime

from qpipe.targets.runtime import PROFILED_RUN_COUNT, Arrays, Kernel, Runtime

_INTEGER_PRODUCTS = frozenset(
    {
        "ConvInteger",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "QGemm",
        "QLinearConv",
        "QLinearMatMul",
    }
)
_FLOAT_PRODUCTS = frozenset(
    {"Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
)
_ERROR_SEVERITY = 3


class OnnxRuntime(Runtime):
    """An InferenceSession, created on the first run."""

    def run(self, inputs: Arrays) -> Arrays:
        return self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))

    def profile(self, inputs: Arrays) -> list[Kernel]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            options = self.create_options()
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(temporary_directory, "profile"))
            session = self.create_session(options)
            feed = dict(zip(_get_input_names(session), inputs, strict=True))
            for _ in range(PROFILED_RUN_COUNT):
                session.run(None, feed)
            events = json.loads(Path(session.end_profiling()).read_bytes())

        durations_ms: dict[tuple[str, str], list[float]] = defaultdict(list)
        for event in events:
            if event["cat"] == "Node":
                name = event["name"].removesuffix("_kernel_time")
                durations_ms[name, event["args"]["op_name"]].append(event["dur"] / 1000)
        return [
            Kernel(name, operator, statistics.median(durations), _is_integer_product(operator))
            for (name, operator), durations in durations_ms.items()
        ]

    def create_options(self) -> onnxruntime.SessionOptions:
        """Return the options of a new session."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.thread_count
        options.log_severity_level = _ERROR_SEVERITY
        # Threads that keep spinning after a run would slow the file that is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def create_session(self, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
        """Return a new session. Override this to use another execution provider."""
        return onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self.create_session(self.create_options())

    @cached_property
    def _input_names(self) -> list[str]:
        return _get_input_names(self._session)


def _get_input_names(session: onnxruntime.InferenceSession) -> list[str]:
    return [value.name for value in session.get_inputs()]


def _is_integer_product(operator: str) -> bool | None:
    """Return None if `operator` is no convolution or matrix product."""
    if operator in _INTEGER_PRODUCTS:
        return True
    return False if operator in _FLOAT_PRODUCTS else None
