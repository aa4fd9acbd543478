"""`send_weights`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core import arguments
from stateless_pg._core.tensors import is_plain
from stateless_pg._core.text import describe_exception
from stateless_pg._weights import aliases, copying, source
from stateless_pg._weights.manifest import (
    ALIGNMENT,
    MAX_BUCKET_BYTES,
    MOST_IN_A_BATCH,
    SIZES,
    Header,
    Manifest,
    encode_header,
    encode_manifest,
    lay_out,
    meta_as_sent,
    padded,
)
from stateless_pg._weights.progress import Progress, outcome
from stateless_pg._weights.rounds import Role, Rounds, Status
from stateless_pg._weights.sharded import lending
from stateless_pg._weights.sharded.lending import Lender
from stateless_pg._weights.sharded.push import Introduction, Push, past_of
from stateless_pg._weights.sharded.sending import ShardSender
from stateless_pg._weights.shards import Sharded, Value, assembled
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary, Version, check_version


def send_weights(
    comm: PyNcclCommunicator,
    named_tensors: source.Source,
    *,
    bucket_bytes: int | None = None,
    version: Version = None,
    progress: bool = False,
    partial: bool = False,
) -> Summary:
    """Send a module's state, a mapping or `(name, value)` pairs to the ranks that receive.

    Any number of ranks may send, each what it holds: tensors, `DTensor`s or `Slice`s. It returns
    once every receiver has everything. An iterator is drawn on one value at a time, and may reuse
    or free it as soon as it is resumed. A source that may be only the rest of an iterator is
    refused, unless `partial`. `version` is a label for the receivers, the same on every sender.
    """
    rounds = Rounds(comm, "send_weights", None)
    past = past_of(comm)
    refused, past.refused = past.refused, past.refused + 1  # until it has met its peers
    version = check_version(version)
    sizes(comm.backend, bucket_bytes)
    source_pass = SourcePass(named_tensors, comm, None, partial, whole=False)
    try:
        summary = send(rounds, source_pass, version, bucket_bytes, progress, refused)
    except BaseException as error:
        source_pass.failed(error)
        raise
    source_pass.succeeded()
    return summary


def send(
    rounds: Rounds,
    source_pass: SourcePass,
    version: Version,
    bucket_bytes: int | None,
    progress: bool,
    refused: int = 0,
) -> Summary:
    """The caller tells `source_pass` how it ended. `refused` is as in `Past`."""
    comm, listed = rounds.comm, source_pass.listed
    sharded = any(isinstance(value, Sharded) for value in source_pass.known())
    manifest, tensors = (
        (None, []) if listed is None or sharded else _list(listed, source_pass.wrapped)
    )
    header = Header(version, *sizes(comm.backend, bucket_bytes), manifest)
    text = encode_header(header)
    sender: _Sender | ShardSender | None = None
    try:
        if listed is None:
            rounds.check()  # so that a group which broke earlier costs the source nothing
            source_pass.look_ahead()
        role, lender = _role(comm, source_pass.known())
        past_of(comm).refused = 0
        rounds.open(text, role, listed or ())
        if rounds.planned:
            bucket = SIZES["nccl"][0] if lender and bucket_bytes is None else header.bucket_bytes
            own = Introduction(header.version, bucket, listed is None, refused)
            sender = ShardSender(Push(rounds, own, lender, progress))
            if listed is None:
                sender.send_lazily(source_pass)
            else:
                sender.send_listed(listed, source_pass.wrapped)
        else:
            sender = _Sender(rounds, header, progress)
            sender.send(source_pass, tensors)
    except BaseException as error:
        _tell(rounds, sender, error, source_pass.refused)
        raise
    rounds.close()
    return sender.tracker.close()


def _role(comm: PyNcclCommunicator, values: Collection[Value]) -> tuple[int, Lender | None]:
    parts = (part for v in values for part in (v.parts if isinstance(v, Sharded) else (v,)))
    lender = lending.lender_for(parts) if comm.backend == "shm" else None
    sharded = any(isinstance(value, Sharded) for value in values)
    return Role.NEEDS_PLAN * sharded | Role.CAN_LEND * bool(lender), lender


def _tell(
    rounds: Rounds, sender: _Sender | ShardSender | None, error: BaseException, refused: bool
) -> None:
    arrived = sender.tracker.close().tensors if sender else 0
    if refused:
        rounds.withdraw(f"{error}. {outcome(arrived)}")
    else:
        place = "" if sender is None or sender.last is None else f" after {sender.last!r}"
        rounds.give_up(f"{rounds.call} failed{place}: {describe_exception(error)}", error)


class _Sender:
    def __init__(self, rounds: Rounds, header: Header, progress: bool) -> None:
        self.tracker = Progress(header.version, header.manifest, rounds.call, progress)
        self.last: str | None = None
        self._rounds = rounds
        self._transport = rounds.transport
        self._header = header

    def send(self, source_pass: SourcePass, tensors: Sequence[Tensor]) -> None:
        rounds, manifest = self._rounds, self._header.manifest
        rounds.round()  # the receivers' verdict on the header
        if manifest is None:
            source_pass.enough = rounds.wanted or source_pass.enough
            self._send_lazily(source_pass)
        else:
            self._send_listed(manifest, tensors)
        rounds.round(Status.END)
        rounds.round()  # each receiver has done with all of it

    def _send_listed(self, manifest: Manifest, tensors: Sequence[Tensor]) -> None:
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

    def _send_lazily(self, pairs: Iterator[tuple[str, Value]]) -> None:
        """Each tensor is packed or sent, and let go of, before the source is resumed.

        Ties are not looked for, as a reused buffer would look like one.
        """
        _, bucket_bytes, direct_bytes, _ = self._header
        manifest, bucket, used = Manifest(), None, 0
        for name, value in pairs:
            tensor = assembled(name, value)
            meta = meta_as_sent(tensor)
            direct = meta.nbytes >= direct_bytes
            size = 0 if direct else padded(meta.nbytes)
            if used + size > bucket_bytes or len(manifest.names) == MOST_IN_A_BATCH:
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
            del tensor, value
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


def sizes(backend: str, bucket_bytes: int | None) -> tuple[int, int]:
    """Of a bucket, and of the smallest tensor that goes without one."""
    bucket, direct = SIZES[backend]
    if bucket_bytes is not None:
        bucket = arguments.integer(bucket_bytes, "bucket_bytes")
        if not ALIGNMENT <= bucket <= MAX_BUCKET_BYTES:
            raise ValueError(f"bucket_bytes must be from 64 bytes to 4 GiB, not {bucket}")
        bucket -= bucket % ALIGNMENT
    return bucket, min(direct, bucket)
