"""The weight-transfer backend "stateless_pg". vLLM imports this in its workers, once it is chosen.

A worker that has reached the trainer tells of its errors through the group, and does not raise
them. Before 0.36, that would leave a server of several workers reading stale replies for good.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader import reload

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.text import describe_exception, printable
from stateless_pg._group import StatelessProcessGroup
from stateless_pg._os.address import parse_address
from stateless_pg._os.dial import Unreachable, dial
from stateless_pg._weights.stream import recv_weights
from stateless_pg.errors import (
    AbortedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousError,
    StatelessError,
)
from stateless_pg.integrations.vllm import _layers
from stateless_pg.integrations.vllm._invitation import REPLACED, Invitation, Summons

try:
    from vllm.model_executor.model_loader.mtp_validation import (
        disable_mtp_completeness_check as in_parts,
    )
except ImportError:  # from 0.35, starting a reload does that
    in_parts = contextlib.nullcontext

_log = init_logger("vllm.stateless_pg")
#: About this much goes to each `load_weights`. Some models hold all that one call gives them.
_PART_BYTES = 64 << 20


class StatelessEngine(WeightTransferEngine):  # type: ignore[misc]
    """One `update_weights` is a whole push, from the start of vLLM's reload to its end."""

    init_info_cls = Invitation
    update_info_cls = Summons
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._group: StatelessProcessGroup | None = None
        self._comm: PyNcclCommunicator | None = None
        self._link: str | None = None
        self._seconds = math.inf
        #: Whether vLLM holds an update open.
        self._updating = False
        #: Why that update must not be finished, until a client connects to replace it.
        self._failure: str | None = None

    def init_transfer_engine(self, init_info: Invitation) -> None:
        if init_info.device not in ("cpu", self.device.type):
            raise ValueError(f"this worker is on {self.device}, so give the client device='cpu'")
        seconds = init_info.seconds
        _reach(init_info.address, seconds)
        self._leave(REPLACED)
        parallel = self.parallel_config
        index = parallel.data_parallel_index * parallel.world_size + parallel.rank
        try:
            group = init_info.join(init_info.rank_offset + index)
        except (AbortedError, GroupTimeoutError, PeerLostError) as error:
            _log.error("%s", error)  # the trainer has the same error, or has gone
            return
        self._group, self._link, self._seconds = group, init_info.link, seconds
        with self._telling("connecting"):
            self._comm = PyNcclCommunicator(
                group, "cpu" if init_info.device == "cpu" else self.device
            )
            group.all_gather_obj(self._updating)
            self._failure = None

    def start_weight_update(self) -> None:
        self._updating = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """vLLM's own waits for an accelerator, even where there is none."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: Summons) -> None:
        if self._link is None and self._failure is None:
            raise RuntimeError("no client is connected to this worker")
        if self._comm is None or update_info.link != self._link:
            _log.warning("a client that is no longer connected asked for an update")
            return
        with (
            self._telling("the update"),
            recv_weights(self._comm, device=self.device, timeout=self._seconds) as weights,
            _layers.repacking(self.model),
            self._reloading(),
        ):
            for part in _parts(weights):
                self.model.load_weights(part)
                del part
        if self.device.type != "cpu":  # vLLM may want the memory for its cache, outside torch
            torch.accelerator.empty_cache()

    def finish_weight_update(self) -> None:
        if self._failure:
            raise RuntimeError(f"the update failed ({self._failure}); push the weights again")
        self._updating = False

    def shutdown(self) -> None:
        self._leave(None)

    @contextlib.contextmanager
    def _reloading(self) -> Iterator[None]:
        """Engines repack their weights, and undo that for a reload.

        A failed one is finished too, or its layers would count the old tensors toward the next.
        """
        finish: Callable[[], object]
        if hasattr(reload, "start_reload"):
            start = reload.start_reload
            finish = functools.partial(
                reload.finish_reload, self.model, self.model_config, self.device
            )
        else:
            start = reload.initialize_layerwise_reload
            finish = functools.partial(
                reload.finalize_layerwise_reload, self.model, self.model_config
            )
        try:
            start(self.model)
            with in_parts():
                yield
            if layerwise := getattr(reload, "layerwise", None):
                _layers.require_whole(self.model, layerwise.get_layerwise_info)
        except BaseException:
            with contextlib.suppress(Exception):  # it may well find weights missing
                finish()
            raise
        finish()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    @contextlib.contextmanager
    def _telling(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = printable(describe_exception(error))
            own = not isinstance(error, StatelessError)
            _log.error("%s failed: %s", what, self._failure, exc_info=own)
            self._leave(self._failure)

    def _leave(self, reason: str | None) -> None:
        group, self._group, self._comm, self._link = self._group, None, None, None
        if group:
            with contextlib.suppress(StatelessError), contextlib.closing(group):
                if reason:
                    group.abort(reason)


def _reach(address: str, seconds: float) -> None:
    """Only the answer to its request can tell the trainer that it cannot be reached."""
    try:
        dial(*parse_address(address), Deadline(seconds), lambda: None, patient=False).close()
    except Unreachable as error:
        raise RendezvousError(
            f"the trainer is at {address}, but {error}; give the client a host= and a port= "
            "that the workers can reach"
        ) from None


def _parts(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    part, nbytes = [], 0
    for pair in pairs:
        part.append(pair)
        nbytes += pair[1].nbytes
        if nbytes >= _PART_BYTES:
            yield part
            part, nbytes = [], 0
    if part:
        yield part
