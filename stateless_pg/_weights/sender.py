"""`send_weights`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.plan.tensors import is_plain
from stateless_pg._core import arguments
from stateless_pg._core.text import describe_exception
from stateless_pg._weights import aliases, copying, manifest, source
from stateless_pg._weights.draw import Draw
from stateless_pg._weights.manifest import Listing, Opening, form_as_sent, padded
from stateless_pg._weights.progress import Tally, outcome
from stateless_pg._weights.rounds import Say, Session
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
    session = Session(comm, "send_weights", None)
    terms = check_version(version), *_sizes(comm.backend, bucket_bytes)
    draw = Draw(named_tensors, comm, None, partial)
    listing, tensors = (None, []) if draw.listed is None else _list(draw.listed, draw.wrapped)
    opening = Opening(*terms, listing)
    text = manifest.encode_opening(opening)
    sender = None
    try:
        if listing is None:
            session.check()  # so that a group which broke earlier costs the source nothing
            draw.look_ahead()
        session.open(text)
        sender = _Sender(session, opening, progress)
        session.round()  # the receivers' verdict on the opening
        if listing is None:
            draw.enough = session.wanted or draw.enough
            sender.send_lazily(draw)
        else:
            sender.send_listed(listing, tensors)
        session.round(Say.END)
        session.round()  # each receiver has done with all of it
    except BaseException as error:
        try:
            _tell(session, sender, error, draw.refused)
        finally:
            draw.failed(error)
        raise
    session.close()
    draw.succeeded()
    return sender.tally.close()


def _tell(session: Session, sender: _Sender | None, error: BaseException, refused: bool) -> None:
    arrived = sender.tally.close().tensors if sender else 0
    if refused:
        session.withdraw(f"{error}. {outcome(arrived)}")
    else:
        place = "" if sender is None or sender.last is None else f" after {sender.last!r}"
        session.give_up(f"send_weights failed{place}: {describe_exception(error)}", error)


class _Sender:
    def __init__(self, session: Session, opening: Opening, progress: bool) -> None:
        self.tally = Tally(opening, session.call, progress)
        self.last: str | None = None
        self._session = session
        self._pipe = session.pipe
        self._opening = opening

    def send_listed(self, listing: Listing, tensors: Sequence[Tensor]) -> None:
        for indices in _batches(listing, self._opening.bucket_bytes):
            batch = manifest.lay_out(self._opening, listing, indices)
            bucket = self._pipe.buffer(batch.packed_bytes)
            copying.pack(bucket, [(tensors[index], offset) for index, offset in batch.packed])
            self._session.round(Say.BATCH, len(indices))
            packed_bytes = batch.nbytes - sum(listing.forms[i].nbytes for i in batch.direct)
            self._send_data(bucket, packed_bytes, [tensors[index] for index in batch.direct])
            self.tally.tensors += len(indices)
            self.last = listing.names[indices[-1]]
            del bucket  # so that it is freed if a larger buffer replaces it

    def send_lazily(self, pairs: Iterator[tuple[str, Tensor]]) -> None:
        """Each tensor is packed or sent, and let go of, before the source is resumed."""
        _, bucket_bytes, direct_bytes, _ = self._opening
        listing, bucket, used = Listing(), None, 0
        for name, tensor in pairs:
            form = form_as_sent(tensor)
            direct = form.nbytes >= direct_bytes
            size = 0 if direct else padded(form.nbytes)
            if used + size > bucket_bytes or len(listing.names) == _MOST_IN_A_BATCH:
                self._send_described(listing, bucket, used, [])
                listing, bucket, used = Listing(), None, 0
            listing.names.append(name)
            listing.forms.append(form)
            if direct:
                self._send_described(listing, bucket, used, [tensor])
                with self._session.moving():
                    self._pipe.settle()
                listing, bucket, used = Listing(), None, 0
            elif size:
                bucket = self._pipe.buffer(bucket_bytes) if bucket is None else bucket
                self._pipe.follow_stream()
                copying.pack(bucket, [(tensor, used)])
                used += size
            self.last = name
            del tensor
        if listing.names:
            self._send_described(listing, bucket, used, [])

    def _send_described(
        self, listing: Listing, bucket: Tensor | None, used: int, direct: list[Tensor]
    ) -> None:
        self._session.round(Say.BATCH, len(listing.names), manifest.encode_listing(listing))
        self._session.round()  # the receivers' verdict on the listing
        packed_bytes = listing.nbytes() - sum(tensor.nbytes for tensor in direct)
        self._send_data(None if bucket is None else bucket[:used], packed_bytes, direct)
        self.tally.tensors += len(listing.names)

    def _send_data(self, bucket: Tensor | None, packed_bytes: int, direct: list[Tensor]) -> None:
        with self._session.moving():
            if bucket is not None and len(bucket):
                self._pipe.send_buffer(bucket)
                self.tally.moved(packed_bytes)
            for tensor in direct:
                self._send_direct(tensor)

    def _send_direct(self, tensor: Tensor) -> None:
        pipe, step = self._pipe, self._opening.bucket_bytes
        usable = tensor.device == self._session.comm.device and is_plain(tensor)
        flat = copying.as_bytes(tensor) if usable else None
        for start in range(0, tensor.nbytes, step):
            size = min(step, tensor.nbytes - start)
            if flat is None:
                piece = pipe.buffer(size)
                copying.read(piece, tensor, start)
                pipe.send_buffer(piece)
            else:
                pipe.send(flat[start : start + size])
            self.tally.moved(size)


def _list(named: dict[str, Tensor], wrapped: list[str]) -> tuple[Listing, list[Tensor]]:
    tensors = list(named.values())
    forms = [form_as_sent(tensor) for tensor in tensors]
    return Listing(list(named), forms, aliases.find_ties(tensors), wrapped), tensors


def _batches(listing: Listing, bucket_bytes: int) -> Iterator[range]:
    """As many tensors as fit in a bucket, packed or not, or else one."""
    start = used = 0
    for index, form in enumerate(listing.forms):
        size = 0 if index in listing.ties else padded(form.nbytes)
        if size and used and used + size > bucket_bytes:
            yield range(start, index)
            start, used = index, 0
        used += size
    if listing.forms:
        yield range(start, len(listing.forms))


def _sizes(backend: str, bucket_bytes: int | None) -> tuple[int, int]:
    bucket, direct = _SIZES[backend]
    if bucket_bytes is not None:
        bucket = arguments.integer(bucket_bytes, "bucket_bytes")
        if not manifest.ALIGNMENT <= bucket <= manifest.MAX_BUCKET_BYTES:
            raise ValueError(f"bucket_bytes must be from 64 bytes to 4 GiB, not {bucket}")
        bucket -= bucket % manifest.ALIGNMENT
    return bucket, min(direct, bucket)
