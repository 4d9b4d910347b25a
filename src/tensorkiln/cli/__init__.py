"""The `kiln` command."""

from __future__ import annotations

import errno
import os
import signal
import sys

from tensorkiln.errors import KilnError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> None:
    # Leaving by an exception removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # A tensor's name may hold characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # TensorFlow reports on the processor as it is imported.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from tensorkiln.cli.commands import app
    from tensorkiln.ir.limits import system_limits

    try:
        with system_limits():
            try:
                app(prog_name="kiln")
            finally:
                sys.stdout.flush()
    except KilnError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if error.errno not in (*_NO_ROOM, errno.EPIPE):
            raise
        # Output that is still buffered would fail once more as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:  # The reader has had enough, as `head` does.
            sys.exit(1)
        sys.exit(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
