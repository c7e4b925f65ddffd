"""Handle SIGTERM and SIGINT. Lightning's handlers exit with status 0 or 1, and can deadlock the ranks."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning import Callback, LightningModule, Trainer

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SignalInterrupt(Exception):
    """A signal interrupted the work, at a point from which the same command resumes."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def exit_process(self) -> NoReturn:
        """Exit as the signal's default handler would have."""
        if self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + self.signal_number) from None


class RankSignalInterrupt(SignalInterrupt):
    """A signal interrupted this rank at an arbitrary point. Other ranks may be in a collective."""


def set_stop_signal_handler(handler: Callable[[int], object]) -> None:
    """Call `handler` with the signal's number. Use it in a Lightning hook: the Trainer restores the old handlers."""
    if threading.current_thread() is not threading.main_thread():
        return
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda received_number, _: handler(received_number))


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `set_stop_signal_handler`, and restore the old handlers on exit. Use it outside Lightning."""
    old_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in STOP_SIGNALS}
    set_stop_signal_handler(handler)
    try:
        yield
    finally:
        for signal_number, old_handler in old_handlers.items():
            if signal.getsignal(signal_number) is not old_handler:
                signal.signal(signal_number, old_handler)


class StopTestOnSignal(Callback):
    """Raises `RankSignalInterrupt` as soon as a signal arrives during a test, which has nothing to save."""

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        set_stop_signal_handler(_raise_rank_stopped)


def _raise_rank_stopped(signal_number: int) -> NoReturn:
    raise RankSignalInterrupt(signal_number)
