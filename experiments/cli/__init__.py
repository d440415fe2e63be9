"""The `acnn` command: parses flags and calls a function."""

import contextlib
import logging
import sys
from collections.abc import Sequence

from acnn_jax.errors import Preempted, UsageError
from acnn_jax.terminal import escape_control_characters

from .parser import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    _configure_logging()
    from . import commands  # After parsing, so that --help does not load JAX.

    try:
        commands.run_command(arguments)
    except (UsageError, OSError) as error:
        print(escape_control_characters(f"acnn: {error}"), file=sys.stderr)
        return commands.exit_if_distributed(2)
    except Preempted as stop:
        print(f"acnn: saved step {stop.step} on SIGTERM. Run it again to resume.", file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("acnn: interrupted. Training resumes if you run it again.", file=sys.stderr)
        return commands.exit_if_distributed(130)
    return 0


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each message, as a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):  # A log on a full disk must not stop a run.
            print(escape_control_characters(self.format(record)), file=sys.stderr, flush=True)


def _configure_logging() -> None:
    logger = logging.getLogger("acnn_jax")
    logger.handlers, logger.propagate = [_StderrHandler()], False
    logger.setLevel(logging.INFO)
