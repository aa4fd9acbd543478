"""The communicator. Upper layers use only these names, `cuda` and `live_groups`."""

from .backends.gloo.channel import sever
from .backends.gloo.connect import connect_gloo, new_gloo
from .backends.gloo.listeners import announced_in
from .communicator import PyNcclCommunicator
from .fast_path import trampoline
from .internals import communicator_from_id, internals_of
from .options import Device, LibraryPath, Options, parse_device
from .plan.dtypes import WITHOUT_FP8
from .setup.connect import get_unique_id, parse_unique_id, require_library
