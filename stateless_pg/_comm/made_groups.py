"""The live torch groups that this package made, which torch's own registry does not list."""

import weakref

from torch.distributed import ProcessGroup

#: For each, the label of the group that it was made from.
labels: weakref.WeakKeyDictionary[ProcessGroup, str] = weakref.WeakKeyDictionary()
