"""vLLM's weight-transfer engine "farcopy". Each worker pulls the boxes that its loader reads."""

import dataclasses
import logging
import time
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import reload

from ._errors import InvalidError
from ._recording import Recording
from .weights import Subscriber

_log = logging.getLogger("vllm.farcopy")


@dataclasses.dataclass
class InitInfo(base.WeightTransferInitInfo):
    source: str
    """The publishers' "host:port", or the path of a checkpoint."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keywords of Subscriber."""


@dataclasses.dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int
    """Each worker pulls by itself, so only naming the version keeps all to the same one."""
    timeout: float = 300


class Engine(base.WeightTransferEngine):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    _info: InitInfo | None = None
    _catalog: Subscriber | None = None  # which wants no box
    _subscriber: Subscriber | None = None
    _recording: Recording | None = None
    _reloading = False

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if init_info.options.get("relay"):
            raise InvalidError("relay=True cannot be promised, since vLLM repacks weights in place")
        self.shutdown()
        self._catalog = Subscriber(init_info.source, {}, **init_info.options)
        self._info = init_info

    def start_weight_update(self) -> None:
        """Reloading takes the model apart, so it begins only once the version is there."""

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class synchronizes an accelerator, and fails where there is none.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if not self._info or not self._catalog:
            raise InvalidError("init_weight_transfer_engine has not been called")
        deadline = time.monotonic() + update_info.timeout
        _pull_exactly(self._catalog, update_info.version, deadline)
        tensors = self._catalog.list_tensors()
        if not self._recording or not self._subscriber or self._recording.tensors != tensors:
            self._forget_recording()
            self._begin_reload()
            self._recording = self._record(tensors)
            self._subscriber = Subscriber(
                self._info.source, self._recording.shards, **self._info.options
            )
        if self._recording.bytes_in_place:
            self._begin_reload()
        _pull_exactly(self._subscriber, update_info.version, deadline)
        self._begin_reload()
        with torch.no_grad():
            self.model.load_weights(self._recording.pulled())
        _log.info(
            "farcopy pulled version %d: %d bytes, %d of them straight into the parameters",
            update_info.version,
            self._subscriber.describe().bytes,
            self._recording.bytes_in_place,
        )

    def _record(self, tensors: Any) -> Recording:
        parameters = [*self.model.parameters(), *self.model.buffers()]
        try:
            return Recording(self.model.load_weights, tensors, parameters)
        finally:
            # A reload by layers keeps each loader's arguments, to run it later.
            for layer in self.model.modules():
                reload.layerwise.get_layerwise_info(layer).loaded_weights.clear()

    def _begin_reload(self) -> None:
        if not self._reloading:
            getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self.model)
        self._reloading = True

    def finish_weight_update(self) -> None:
        if not self._reloading:
            return
        self._reloading = False
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.model, self.model_config, self.device)
            return
        reload.finalize_layerwise_reload(self.model, self.model_config)
        # On a processor these releases multiply by a packed copy of the head's weight, which they
        # do not renew if the weight came as the embedding's that it is tied to.
        for layer in self.model.modules() if self.device.type == "cpu" else ():
            if isinstance(layer, ParallelLMHead) and getattr(layer, "cpu_linear", None):
                layer.quant_method.process_weights_after_loading(layer)

    def _forget_recording(self) -> None:
        if self._subscriber:
            self._subscriber.close()
        self._subscriber = self._recording = None

    def shutdown(self) -> None:
        self._forget_recording()
        if self._catalog:
            self._catalog.close()
        self._catalog = None


def _pull_exactly(subscriber: Subscriber, version: int, deadline: float) -> None:
    subscriber.pull(version=version, timeout=max(deadline - time.monotonic(), 0))
