"""Scores and times qpipe's files and the peers' with the same code."""

import qpipe
from qpipe.evaluation.predictors import Predictor
from qpipe.hardware.runtimes import convert_to_arrays, open_session, run_tensors
from qpipe.hardware.timing import measure_latencies
from qpipe.tasks.loading import create_loader


class BenchmarkFile(Predictor):
    """An ONNX file that runs at batch size 1. It takes the `signature` of its model, since a peer's file has none."""

    def __init__(self, path, signature, runtime="onnxruntime"):
        (input_spec,) = signature.inputs
        single_image_input = input_spec.model_copy(update={"shape": (1, *input_spec.shape[1:])})
        deployed_outputs = [output for output in signature.outputs if output.deployed]
        self.signature = signature.replace(inputs=[single_image_input], outputs=deployed_outputs)
        self.target = runtime
        self.session = open_session(runtime, path)
        self.size_mb = path.stat().st_size / 1e6

    def predict(self, inputs):
        return run_tensors(self.session, inputs)


def load_images(samples, signature):
    """Return each of `samples` as a contiguous batch of one image, preprocessed as `signature` specifies."""
    return [batch.inputs[0].contiguous() for batch in create_loader(samples, signature, batch_size=1)]


def score_predictor(predictor, samples, against=None):
    """Return the metrics of a model or a BenchmarkFile on `samples`, without timing it."""
    return qpipe.evaluate_model(predictor, samples, against, seconds=0)


def measure_latencies_ms(files, image, seconds):
    """Time BenchmarkFiles in rotation on `image` for `seconds`, and return the latency of each."""
    sessions = [file.session for file in files]
    return measure_latencies(sessions, [convert_to_arrays([image])] * len(sessions), seconds)
