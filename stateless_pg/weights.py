"""Weight sync: some ranks send a model's named tensors, and the others receive what they need."""

from stateless_pg._weights.sender import send_weights
from stateless_pg._weights.shards import Slice
from stateless_pg._weights.stream import WeightStream, recv_weights
from stateless_pg._weights.summary import Summary
from stateless_pg._weights.target import recv_weights_into

__all__ = ["Slice", "Summary", "WeightStream", "recv_weights", "recv_weights_into", "send_weights"]
