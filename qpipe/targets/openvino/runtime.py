"""Runs and profiles a file with OpenVINO's CPU plug-in."""

from pathlib import Path

import onnx
import openvino

from qpipe._utils.errors import QpipeError
from qpipe.targets.runtime import PROFILED_RUN_COUNT, Arrays, Kernel, Runtime, is_float32_required

_PRODUCT_LAYERS = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul"})
_INTEGER_PRECISIONS = frozenset({"u8", "i8"})


def convert_model(onnx_path: Path, xml_path: Path) -> None:
    """Write an ONNX file as OpenVINO IR with the same weights. `openvino.convert_model` would send telemetry."""
    openvino.save_model(openvino.Core().read_model(onnx_path), xml_path, compress_to_fp16=False)


class OpenVinoRuntime(Runtime):
    """A model that is compiled again whenever the input shapes or the required precision change."""

    def __init__(self, path: Path, thread_count: int) -> None:
        super().__init__(path, thread_count)
        self._core = openvino.Core()
        self._model = self._core.read_model(path)
        # OpenVINO drops an input that no node reads.
        file_inputs = onnx.load(path, "protobuf", load_external_data=False).graph.input
        self._input_indices = [
            next(index for index, value in enumerate(file_inputs) if value.name in port.names)
            for port in self._model.inputs
        ]
        self._config: dict[str, object] = {}
        self._compiled_shapes: list[list[int]] | None = None

    def run(self, inputs: Arrays) -> Arrays:
        used_inputs = [inputs[index] for index in self._input_indices]
        shapes = [list(array.shape) for array in used_inputs]
        config: dict[str, object] = {"INFERENCE_NUM_THREADS": self.thread_count}
        if is_float32_required():  # by default, float layers run in bfloat16 or float16 where the processor can
            config["INFERENCE_PRECISION_HINT"] = "f32"
        if shapes != self._compiled_shapes or config != self._config:
            # Compile for static shapes, as a deployment does: dynamic shapes prevent many fusions.
            try:
                self._model.reshape(dict(enumerate(shapes)))
                self._compiled_model = self._core.compile_model(self._model, "CPU", config)
            except RuntimeError as error:
                reason = " ".join(line for line in str(error).splitlines() if not line.startswith("Exception from"))
                raise QpipeError(f"OpenVINO cannot compile '{self.path.name}': {reason.strip()}") from error
            self._request = self._compiled_model.create_infer_request()
            self._compiled_shapes = shapes
            self._config = config
        return self._request.infer(used_inputs, share_inputs=True).to_tuple()

    def profile(self, inputs: Arrays) -> list[Kernel]:
        self.run(inputs)  # reshapes the model
        compiled_model = self._core.compile_model(self._model, "CPU", self._config | {"PERF_COUNT": True})
        request = compiled_model.create_infer_request()
        for _ in range(PROFILED_RUN_COUNT):
            request.infer([inputs[index] for index in self._input_indices])
        durations_ms = {info.node_name: info.real_time.total_seconds() * 1000 for info in request.profiling_info}

        kernels = []
        for operator in compiled_model.get_runtime_model().get_ordered_ops():
            name = operator.get_friendly_name()
            layer_type = operator.get_rt_info()["layerType"].astype(str)
            precision = operator.get_rt_info()["runtimePrecision"].astype(str)
            is_integer = precision in _INTEGER_PRECISIONS if layer_type in _PRODUCT_LAYERS else None
            kernels.append(Kernel(name, layer_type, durations_ms.get(name, 0), is_integer))
        return kernels
