"""One thread at a time runs Pyro, whose handlers, parameter store and settings are global.

So are torch's random numbers. A long fit lends the lock to other threads between blocks of steps.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager

import torch


class _Held(threading.local):
    depth = 0


class FairLock(ContextDecorator):
    """A reentrant lock, which a waiting thread gets before its last owner gets it again."""

    def __init__(self) -> None:
        self._lock, self._queue, self._held = threading.RLock(), threading.Lock(), _Held()
        self._lenders: list[int] = []
        self.loans = 0  # how often a thread has taken it while another had lent it

    def __enter__(self) -> None:
        if self._held.depth:
            self._lock.acquire()
        else:
            self._wait()
        self._held.depth += 1

    def __exit__(self, *error: object) -> None:
        self._held.depth -= 1
        self._lock.release()

    @property
    def is_wanted(self) -> bool:
        return self._queue.locked()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Takes the lock only if no other thread holds it or has lent it, and says whether."""
        is_free = not self._is_on_loan() and self._lock.acquire(blocking=False)
        self._held.depth += is_free
        try:
            yield is_free
        finally:
            if is_free:
                self.__exit__()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Inside, this thread does not hold the lock."""
        depth, self._held.depth = self._held.depth, 0
        self._lenders.append(threading.get_ident())
        for _ in range(depth):
            self._lock.release()
        try:
            yield
        finally:
            interrupt = self._regain() if depth else None
            for _ in range(depth - 1):
                self._lock.acquire()
            self._held.depth = depth
            self.loans += self._is_on_loan()
            self._lenders.remove(threading.get_ident())
            if interrupt:
                raise interrupt

    def _regain(self) -> BaseException | None:
        """Ctrl-C has to wait: what unwinds after it puts Pyro's state back, and needs the lock."""
        interrupt = None
        while True:
            try:
                with self._queue:
                    self._lock.acquire()
                    return interrupt
            except BaseException as error:
                interrupt = error

    def _is_on_loan(self) -> bool:
        return bool(self._lenders) and set(self._lenders) != {threading.get_ident()}

    def _wait(self) -> None:
        with self._queue:
            self._lock.acquire()
        if self._is_on_loan():
            self.loans += 1
            torch.default_generator.seed()  # or each borrower would repeat the lender's numbers

    def _after_fork(self) -> None:
        """The threads that held or wanted it do not exist in the child."""
        self._lock, self._queue, self._lenders = threading.RLock(), threading.Lock(), []
        for _ in range(self._held.depth):
            self._lock.acquire()


exclusive = FairLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=exclusive._after_fork)
