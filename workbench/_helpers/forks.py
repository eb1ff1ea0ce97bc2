"""Letting go, in a forked child, of what belongs to the parent.

A child inherits its parent's sockets, pipes and mapped memory. Were both to use them, each would read the other's
replies.
"""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Forget the parent's connections, regions, locks and workers, without ending any of them for the parent."""


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch(holder: ForkAware) -> None:
    """Have `holder.after_fork()` called in every child that this process forks while the holder lives."""
    _watched.add(holder)


def _in_child() -> None:
    for holder in list(_watched):
        holder.after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_in_child)
