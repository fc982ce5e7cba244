"""The command line. Worker processes import this module at start-up, so the commands are imported only by `main`."""

import os
import signal
import sys
from types import FrameType

from facetrail.core.errors import FacetrailError, OutputClosedError, UsageError
from facetrail.core.processes import reduce_gc_frequency
from facetrail.core.telemetry import disable_telemetry

FAILURE_EXIT_STATUS = 1
USAGE_EXIT_STATUS = 2
SIGNAL_EXIT_STATUS_BASE = 128  # the shell's convention: the signal number is added to it
STDOUT_DESCRIPTOR = 1


def _exit_on_signal(signal_number: int, stack_frame: FrameType | None) -> None:
    """Raise SystemExit, so that temporary files are cleaned up as they are after Ctrl-C."""
    sys.exit(SIGNAL_EXIT_STATUS_BASE + signal_number)


def _install_signal_handlers() -> None:
    """Handle SIGTERM and, where it exists, SIGHUP. A signal that is ignored, as under nohup, stays ignored."""
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _exit_on_signal)


def main() -> None:
    """Run the command in `sys.argv`, and convert expected errors to a one-line message and an exit status.

    It also installs signal handlers, disables telemetry and reduces the garbage collection frequency of the process.
    """
    _install_signal_handlers()
    disable_telemetry()
    reduce_gc_frequency()
    try:
        from facetrail.cli.app import build_app

        build_app()(prog_name="facetrail")
    except FacetrailError as error:
        from facetrail.core.filenames import escape_control_characters

        print(escape_control_characters(str(error)), file=sys.stderr)
        # Discard buffered output. If writing it has failed, the flush at interpreter exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT_DESCRIPTOR)
        sys.exit(USAGE_EXIT_STATUS if isinstance(error, UsageError) else FAILURE_EXIT_STATUS)
    except MemoryError:
        sys.exit("ran out of memory")
    except KeyboardInterrupt:
        sys.exit(SIGNAL_EXIT_STATUS_BASE + signal.SIGINT)
    except OutputClosedError:
        os._exit(0)  # a normal exit would try to flush standard output again
