"""The exceptions that the command line reports without a traceback."""

from .terminal import escape_control_characters


class UsageError(ValueError):
    """An invalid config, file or argument. The message names the cause."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class DivergenceError(UsageError):
    """The loss, the weights or the validation objective became NaN or infinite."""


class Preempted(SystemExit):
    """Training saved a checkpoint at `step` and stopped on SIGTERM. The exit status is 143."""

    def __init__(self, step: int) -> None:
        super().__init__(143)
        self.step = step
