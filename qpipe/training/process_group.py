"""The processes that train one model together. They exchange bytes and JSON, never pickles."""

import json
import os
import time
import warnings
from datetime import timedelta
from typing import Any

import torch
from torch import distributed, nn

from qpipe._utils.errors import QpipeError
from qpipe.ir.history import ModelHistory
from qpipe.ir.model import Model

# It ends a run whose peer vanished without closing its connections. A shorter one would also end slow, healthy runs.
_COLLECTIVE_TIMEOUT = timedelta(minutes=10)
_POLL_INTERVAL_SECONDS = 0.1


class ProcessGroup:
    """A group of one process, in which every collective is trivial."""

    rank = 0
    world_size = 1

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return rank 0's `content`."""
        return content

    def broadcast_value(self, value: Any) -> Any:
        """Return rank 0's `value`, which JSON must be able to hold."""
        return json.loads(self.broadcast_bytes(json.dumps(value).encode()))

    def gather_values(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which JSON must be able to hold."""
        return [value]

    def synchronize_model(self, model: Model) -> None:
        """Overwrite the tensors and history of `model` with rank 0's."""

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Return `module`, which must be equal on all ranks, wrapped so that its gradients are averaged over them."""
        return module


class DistributedProcessGroup(ProcessGroup):
    """The processes that torchrun started."""

    def __init__(self) -> None:
        store, self.rank, self.world_size = next(distributed.rendezvous("env://", timeout=_COLLECTIVE_TIMEOUT))
        restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = distributed.PrefixStore(f"qpipe/{restart_count}", store)
        self._message_count = 0
        backend = "gloo"
        if torch.cuda.is_available():
            backend = "cpu:gloo,cuda:nccl"
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        distributed.init_process_group(
            backend, timeout=_COLLECTIVE_TIMEOUT, world_size=self.world_size, rank=self.rank, store=self._store
        )

    def broadcast_bytes(self, content: bytes) -> bytes:
        return self._broadcast_from_rank(content, 0)

    def gather_values(self, value: Any) -> list[Any]:
        content = json.dumps(value).encode()
        return [json.loads(self._broadcast_from_rank(content, rank)) for rank in range(self.world_size)]

    @torch.no_grad()
    def synchronize_model(self, model: Model) -> None:
        for _, tensor in model.named_tensors():
            contiguous_tensor = tensor.detach().contiguous()
            distributed.broadcast(contiguous_tensor, 0)
            tensor.copy_(contiguous_tensor)
        encoded_history = self.broadcast_bytes(model.history.model_dump_json().encode())
        model.history = ModelHistory.model_validate_json(encoded_history)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        # Parameters can be unused: a loss may ignore some outputs, and frozen ranges get no gradient. DDP logs a
        # warning from C++, which no filter reaches, if none is unused in the first step. This one always is.
        module.unused_parameter = nn.Parameter(next(module.parameters()).new_zeros(1))
        # The gradient of a 1 x 1 filter may differ in the strides of its axes of size 1, which is the same layout.
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
        return nn.parallel.DistributedDataParallel(
            module, init_sync=False, forward_sync_buffers=False, find_unused_parameters=True
        )

    def broadcast_message(self, message: Any = None) -> Any:
        """Like `broadcast_value`, but without a timeout: rank 0 may run other stages for hours before it sends.

        The other ranks poll the store, which raises once rank 0 has exited.
        """
        if not distributed.is_initialized():
            raise QpipeError("The other ranks have exited after an earlier failure.")
        key = f"message/{self._message_count}"
        self._message_count += 1
        if self.rank == 0:
            self._store.set(key, "")
        while not self._store.check([key]):
            time.sleep(_POLL_INTERVAL_SECONDS)
        return self.broadcast_value(message)

    def record_failure(self, message: str) -> str:
        """Publish this rank's failure, and return the first one that any rank published, prefixed with its rank."""
        return self._store.compare_set("failure", "", f"rank {self.rank}: {message}").decode()

    def close(self) -> None:
        """Close the connections, which raises in each rank that waits for this one."""
        if distributed.is_initialized():
            distributed.destroy_process_group()

    def _broadcast_from_rank(self, content: bytes, source_rank: int) -> bytes:
        byte_count = torch.tensor(len(content))
        distributed.broadcast(byte_count, source_rank)
        buffer = bytearray(content if source_rank == self.rank else int(byte_count))
        if buffer:
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source_rank)
        return bytes(buffer)
