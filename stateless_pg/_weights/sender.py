"""`send_weights`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core import arguments
from stateless_pg._core.tensors import is_plain
from stateless_pg._core.text import describe_exception
from stateless_pg._weights import aliases, copying, source
from stateless_pg._weights.manifest import (
    ALIGNMENT,
    MAX_BUCKET_BYTES,
    Header,
    Manifest,
    encode_header,
    encode_manifest,
    lay_out,
    meta_as_sent,
    padded,
)
from stateless_pg._weights.progress import Progress, outcome
from stateless_pg._weights.rounds import Rounds, Status
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary, Version, check_version

#: For each backend, a bucket's default size, and the size from which a tensor goes by itself
#: because packing it would cost more than one more call does.
_SIZES = {"shm": (32 << 20, 128 << 10), "gloo": (32 << 20, 4 << 20), "nccl": (128 << 20, 16 << 20)}
#: Of a lazy source's tensors, so that no batch's description grows without limit.
_MOST_IN_A_BATCH = 1 << 14


def send_weights(
    comm: PyNcclCommunicator,
    named_tensors: source.Source,
    *,
    bucket_bytes: int | None = None,
    version: Version = None,
    progress: bool = False,
    partial: bool = False,
) -> Summary:
    """Send a module's state, a mapping or `(name, tensor)` pairs to every other rank.

    It returns once each of them has everything. An iterator is drawn on one tensor at a time, and
    may reuse or free a tensor as soon as it is resumed. A source that may be only the rest of an
    iterator is refused, unless `partial`. `version` is a label for the receivers.
    """
    rounds = Rounds(comm, "send_weights", None)
    settings = check_version(version), *_sizes(comm.backend, bucket_bytes)
    source_pass = SourcePass(named_tensors, comm, None, partial)
    listed = source_pass.listed
    manifest, tensors = (None, []) if listed is None else _list(listed, source_pass.wrapped)
    header = Header(*settings, manifest)
    text = encode_header(header)
    sender = None
    try:
        if manifest is None:
            rounds.check()  # so that a group which broke earlier costs the source nothing
            source_pass.look_ahead()
        rounds.open(text)
        sender = _Sender(rounds, header, progress)
        rounds.round()  # the receivers' verdict on the header
        if manifest is None:
            source_pass.enough = rounds.wanted or source_pass.enough
            sender.send_lazily(source_pass)
        else:
            sender.send_listed(manifest, tensors)
        rounds.round(Status.END)
        rounds.round()  # each receiver has done with all of it
    except BaseException as error:
        try:
            _tell(rounds, sender, error, source_pass.refused)
        finally:
            source_pass.failed(error)
        raise
    rounds.close()
    source_pass.succeeded()
    return sender.tracker.close()


def _tell(rounds: Rounds, sender: _Sender | None, error: BaseException, refused: bool) -> None:
    arrived = sender.tracker.close().tensors if sender else 0
    if refused:
        rounds.withdraw(f"{error}. {outcome(arrived)}")
    else:
        place = "" if sender is None or sender.last is None else f" after {sender.last!r}"
        rounds.give_up(f"send_weights failed{place}: {describe_exception(error)}", error)


class _Sender:
    def __init__(self, rounds: Rounds, header: Header, progress: bool) -> None:
        self.tracker = Progress(header.version, header.manifest, rounds.call, progress)
        self.last: str | None = None
        self._rounds = rounds
        self._transport = rounds.transport
        self._header = header

    def send_listed(self, manifest: Manifest, tensors: Sequence[Tensor]) -> None:
        for indices in _batches(manifest, self._header.bucket_bytes):
            batch = lay_out(self._header, manifest, indices)
            bucket = self._transport.buffer(batch.packed_bytes)
            copying.pack(bucket, [(tensors[index], offset) for index, offset in batch.packed])
            self._rounds.round(Status.BATCH, len(indices))
            packed_bytes = batch.nbytes - sum(manifest.metas[i].nbytes for i in batch.direct)
            self._send_data(bucket, packed_bytes, [tensors[index] for index in batch.direct])
            self.tracker.tensors += len(indices)
            self.last = manifest.names[indices[-1]]
            del bucket  # so that it is freed if a larger buffer replaces it

    def send_lazily(self, pairs: Iterator[tuple[str, Tensor]]) -> None:
        """Each tensor is packed or sent, and let go of, before the source is resumed.

        Ties are not looked for, as a reused buffer would look like one.
        """
        _, bucket_bytes, direct_bytes, _ = self._header
        manifest, bucket, used = Manifest(), None, 0
        for name, tensor in pairs:
            meta = meta_as_sent(tensor)
            direct = meta.nbytes >= direct_bytes
            size = 0 if direct else padded(meta.nbytes)
            if used + size > bucket_bytes or len(manifest.names) == _MOST_IN_A_BATCH:
                self._send_described(manifest, bucket, used, [])
                manifest, bucket, used = Manifest(), None, 0
            manifest.names.append(name)
            manifest.metas.append(meta)
            if direct:
                self._send_described(manifest, bucket, used, [tensor])
                with self._rounds.moving():
                    self._transport.synchronize()
                manifest, bucket, used = Manifest(), None, 0
            elif size:
                bucket = self._transport.buffer(bucket_bytes) if bucket is None else bucket
                self._transport.follow_stream()
                copying.pack(bucket, [(tensor, used)])
                used += size
            self.last = name
            del tensor
        if manifest.names:
            self._send_described(manifest, bucket, used, [])

    def _send_described(
        self, manifest: Manifest, bucket: Tensor | None, used: int, direct: list[Tensor]
    ) -> None:
        self._rounds.round(Status.BATCH, len(manifest.names), encode_manifest(manifest))
        self._rounds.round()  # the receivers' verdict on the manifest
        packed_bytes = manifest.nbytes() - sum(tensor.nbytes for tensor in direct)
        self._send_data(None if bucket is None else bucket[:used], packed_bytes, direct)
        self.tracker.tensors += len(manifest.names)

    def _send_data(self, bucket: Tensor | None, packed_bytes: int, direct: list[Tensor]) -> None:
        with self._rounds.moving():
            if bucket is not None and len(bucket):
                self._transport.send_buffer(bucket)
                self.tracker.moved(packed_bytes)
            for tensor in direct:
                self._send_direct(tensor)

    def _send_direct(self, tensor: Tensor) -> None:
        transport, step = self._transport, self._header.bucket_bytes
        usable = tensor.device == self._rounds.comm.device and is_plain(tensor)
        flat = copying.as_bytes(tensor) if usable else None
        for start in range(0, tensor.nbytes, step):
            size = min(step, tensor.nbytes - start)
            if flat is None:
                piece = transport.buffer(size)
                copying.read(piece, tensor, start)
                transport.send_buffer(piece)
            else:
                transport.send(flat[start : start + size])
            self.tracker.moved(size)


def _list(named: dict[str, Tensor], wrapped: list[str]) -> tuple[Manifest, list[Tensor]]:
    tensors = list(named.values())
    metas = [meta_as_sent(tensor) for tensor in tensors]
    return Manifest(list(named), metas, aliases.find_ties(tensors), wrapped), tensors


def _batches(manifest: Manifest, bucket_bytes: int) -> Iterator[range]:
    """As many tensors as fit in a bucket, packed or not, or else one."""
    start = used = 0
    for index, meta in enumerate(manifest.metas):
        size = 0 if index in manifest.ties else padded(meta.nbytes)
        if size and used and used + size > bucket_bytes:
            yield range(start, index)
            start, used = index, 0
        used += size
    if manifest.metas:
        yield range(start, len(manifest.metas))


def _sizes(backend: str, bucket_bytes: int | None) -> tuple[int, int]:
    bucket, direct = _SIZES[backend]
    if bucket_bytes is not None:
        bucket = arguments.integer(bucket_bytes, "bucket_bytes")
        if not ALIGNMENT <= bucket <= MAX_BUCKET_BYTES:
            raise ValueError(f"bucket_bytes must be from 64 bytes to 4 GiB, not {bucket}")
        bucket -= bucket % ALIGNMENT
    return bucket, min(direct, bucket)
