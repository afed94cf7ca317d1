"""Makes sure that a command's own process ends when it should, whatever it is busy with."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from p2p.protocol import messages
from p2p.protocol.messages import Abort

# A scheduler that waits for a message gives up at once. One that is importing vLLM would not look
# up for many seconds, so it gets this long.
GRACE_S = 3.0
_TEARDOWN_S = 0.2
_AGAIN_S = 0.05


def run(main: Callable[[], int]) -> NoReturn:
    """`main`, as a whole process. It returns the exit code, with results saved and links closed.

    Taking vLLM apart waits for the device, which after a failure may never answer. So the exit
    handlers get a moment, and the interpreter's teardown, which no thread outlives, is left out.
    """
    code = 0

    def cut_short() -> None:
        if code != 0:
            os._exit(code)

    atexit.register(cut_short)  # first, so that it runs last
    code = main()
    threading.excepthook = lambda _: None  # Threads that are left find all closed under them.
    if code != 0:
        with suppress(OSError):
            sys.stdout.flush()
        timer = threading.Timer(_TEARDOWN_S, os._exit, [code])
        timer.daemon = True
        timer.start()
    sys.exit(code)


def interrupt_on_signals() -> None:
    """SIGINT and SIGTERM raise KeyboardInterrupt(number)."""

    def interrupt(number: int, _frame: object) -> None:
        raise KeyboardInterrupt(number)

    def repeat(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finalizer, or in a hook around a fork."""
        if isinstance(error := dropped.exc_value, KeyboardInterrupt) and error.args:
            threading.Timer(_AGAIN_S, os.kill, [os.getpid(), *error.args]).start()
        else:
            sys.__unraisablehook__(dropped)

    sys.unraisablehook = repeat
    # A script that starts ranks with `&` leaves SIGINT ignored, and Ctrl-C must end those too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


class Reaper:
    """Ends the process soon after it is armed, unless it is already on its way out."""

    def __init__(self) -> None:
        self._leaving = threading.Event()
        self._last_word = threading.Lock()

    def arm(self, reason: str, within_s: float = GRACE_S, code: int = 1) -> None:
        threading.Thread(target=self._reap, args=(reason, within_s, code), daemon=True).start()

    def stand_down(self) -> None:
        self._leaving.set()

    def _reap(self, reason: str, within_s: float, code: int) -> None:
        if not self._leaving.wait(within_s):
            with self._last_word:
                with suppress(OSError):
                    os.write(sys.stderr.fileno(), f"error: {reason}\n".encode())
                os._exit(code)


@contextmanager
def hearing_signals(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Tell another thread of SIGINT and SIGTERM.

    Python runs handlers on the main thread, and not while it waits for a device or in a collective.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard, told = os.pipe()
    os.set_blocking(told, False)

    def listen() -> None:
        with os.fdopen(heard, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] in (signal.SIGINT, signal.SIGTERM):
                    on_signal(number[0])

    threading.Thread(target=listen, name="p2p-signals", daemon=True).start()
    before = signal.set_wakeup_fd(told)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.close(told)


def is_requeue(number: int | None = None) -> bool:
    """SLURM ends a job that it will start again by SIGTERM, like any other."""
    return number == signal.SIGTERM and "SLURM_JOB_ID" in os.environ


def farewell(rank: int, error: BaseException) -> Abort:
    """What a command that ends with this error tells the others."""
    if not isinstance(error, KeyboardInterrupt):
        return messages.farewell(rank, error)
    if is_requeue(*error.args):
        return Abort(f"rank {rank}'s SLURM job ended, or was requeued.", "stopped", rank)
    return Abort(f"rank {rank} was interrupted.", "stopped" if rank else "final", rank)


def stop_with_uv() -> None:
    """Under `uv run`, the process that users see and kill is uv, and SIGKILL is not passed on."""
    parent = os.getppid()
    with suppress(OSError):
        if Path(f"/proc/{parent}/comm").read_text().strip() == "uv":
            threading.Thread(target=_stop_after, args=(parent,), daemon=True).start()


def _stop_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)
    os._exit(1)
