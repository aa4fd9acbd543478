"""What Ray does to a compiled graph's collectives without telling their communicator.

It skips a collective in an actor whose input raised, and it tears a graph down with the
communicator left open. Its tasks keep no count that would show either afterwards, so two of their
methods are wrapped. Tasks of any other communicator run as before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ray.dag.compiled_dag_node import ExecutableTask
from ray.dag.dag_node_operation import _DAGNodeOperationType
from ray.experimental.channel import ChannelContext


@functools.cache
def report_to(kind: type[Any], around: Callable[..., bool]) -> None:
    """In an actor: run the collectives of class `kind` through `around`, and report a teardown."""
    operate, cancel = ExecutableTask.exec_operation, ExecutableTask.cancel

    def communicator_of(task: Any) -> Any:
        found = task.collective_op and ChannelContext.get_current().communicators.get(_key(task))
        return found if isinstance(found, kind) else None

    def exec_operation(task: Any, actor: Any, operation: Any, overlap: bool = False) -> bool:
        own = communicator_of(task) if operation is _DAGNodeOperationType.COMPUTE else None
        run = functools.partial(operate, task, actor, operation, overlap)

        def skipped_for() -> Any:
            error = task.reset_and_wait_intermediate_future()  # which stands for its output
            task.wrap_and_set_intermediate_future(error, overlap)
            return error

        return around(own, run, skipped_for) if own else run()

    def cancel_and_destroy(task: Any) -> None:
        own = communicator_of(task)
        cancel(task)  # type: ignore[no-untyped-call,unused-ignore]
        if own:
            # Its handles would keep the actors alive.
            ChannelContext.get_current().communicators.pop(_key(task), None)
            own.destroy()

    ExecutableTask.exec_operation = exec_operation  # type: ignore[method-assign,assignment,unused-ignore]
    ExecutableTask.cancel = cancel_and_destroy  # type: ignore[method-assign,assignment,unused-ignore]


def _key(task: Any) -> Any:
    return task.collective_op.type_hint.communicator_id
