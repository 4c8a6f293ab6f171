"""The module that is captured: a checkpoint's network, with the outputs of an exported file and of its loss."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from qpipe._utils.errors import QpipeError
from qpipe.sources.ultralytics.checkpoint import Checkpoint

# The loss only reads the shapes of these feature maps. As outputs, they could not be pruned.
FEATURE_MAPS_KEY = "feats"


class NetworkAdapter(nn.Module):
    """Returns the exported outputs, then an NMS-free head's candidates, and then the argument of the loss.

    The head runs twice, as it does in an export and as it does in training. The class is mixed into the network's own,
    since a wrapper would put a prefix before every layer's name.

    Attributes:
        network_class: The network's own class.
        is_end2end: Whether the head selects its final detections itself.
        pinned_names: The modules whose inputs are returned too, after all else, so that they keep their widths.
    """

    network_class: ClassVar[type[nn.Module]]
    is_end2end: ClassVar[bool]
    pinned_names: ClassVar[list[str]]
    model: nn.Sequential

    def forward(self, images: Tensor) -> Any:
        if self.training:
            return self.network_class.forward(self, images)
        head = self.model[-1]
        with ExitStack() as stack:
            stack.enter_context(_set_attributes(head, export=True, format="onnx"))
            head_inputs = _record_arguments(stack, head, "forward")
            candidates = _record_arguments(stack, head, "postprocess") if self.is_end2end else []
            pinned_inputs = [
                _record_arguments(stack, self.get_submodule(name), "forward") for name in self.pinned_names
            ]
            predictions = self.network_class.forward(self, images)
        outputs = [predictions] if isinstance(predictions, Tensor) else list(predictions)
        outputs += [rows.transpose(1, 2) for rows in candidates]

        with ExitStack() as stack:
            # Only the modules that choose between branches: BatchNorm and dropout stay in eval mode.
            for module in head.modules():
                if any(True for _ in module.children()):
                    stack.enter_context(_set_attributes(module, training=True))
            raw_predictions = head(head_inputs[0])
        return (*outputs, _remove_feature_maps(raw_predictions), *pinned_inputs)


def adapt_network(
    checkpoint: Checkpoint, end2end: bool, dynamic_size: bool = False, pin_attention: bool = False
) -> NetworkAdapter:
    """Turn the network of `checkpoint` into a NetworkAdapter, in place, and return it.

    Args:
        checkpoint: The checkpoint, whose network is modified.
        end2end: Whether to select the NMS-free head.
        dynamic_size: Whether the head computes its anchors in every call.
        pin_attention: Whether attention layers keep their widths when the adapter is pruned. ultralytics' own need
            their heads to add up to the width of their input, which a captured graph does not.
    """
    network = checkpoint.network
    head = checkpoint.head
    network.requires_grad_()  # a finished checkpoint is frozen whole
    if hasattr(head, "dfl"):
        head.dfl.requires_grad_(False)  # its weights are the indices of the distribution's bins
        head.dynamic = dynamic_size
        head.shape = None  # discards the anchors that were cached for another size
    attention_names = [name for name, module in network.named_modules() if pin_attention and hasattr(module, "qkv")]
    attributes = {
        "network_class": type(network),
        "is_end2end": _select_head(network, end2end),
        "pinned_names": [*attention_names, *(f"{name}.proj" for name in attention_names)],
    }
    network.__class__ = type(type(network).__name__, (NetworkAdapter, type(network)), attributes)
    return network


def remove_adapter(adapter: NetworkAdapter) -> Any:
    """Turn `adapter` back into an instance of the network's own class, in place, and return it."""
    network: Any = adapter
    network.__class__ = adapter.network_class
    return network


def _select_head(network: Any, end2end: bool) -> bool:
    """Select the head as ultralytics' exporter does, and return whether it is the NMS-free one."""
    head = network.model[-1]
    if getattr(head, "one2one_cv2", None) is None:
        if end2end:
            raise QpipeError("model.end2end=true: the checkpoint has no NMS-free head. YOLOv10 and YOLO26 have one.")
        return False
    network.end2end = end2end or head.cv2 is None  # fusing an NMS-free model removes its other head
    return bool(network.end2end)


@contextmanager
def _set_attributes(module: nn.Module, **values: Any) -> Iterator[None]:
    """Give `module` these instance attributes for the block."""
    attributes = vars(module)
    previous_values = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous_values)


def _record_arguments(stack: ExitStack, module: nn.Module, method_name: str) -> list[Any]:
    """Return a list that collects the first argument of each call of a method of `module`, until `stack` closes."""
    arguments: list[Any] = []
    method = getattr(module, method_name)

    def record_call(argument: Any, *args: Any, **kwargs: Any) -> Any:
        arguments.append(list(argument) if isinstance(argument, list) else argument)
        return method(argument, *args, **kwargs)

    stack.enter_context(_set_attributes(module, **{method_name: record_call}))
    return arguments


def _remove_feature_maps(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _remove_feature_maps(item) for key, item in value.items() if key != FEATURE_MAPS_KEY}
