"""The exceptions that this package raises."""


class OutgateError(RuntimeError):
    """Outgate could not do what it was asked."""


class UnreachableError(OutgateError):
    """The API could not be reached, or its answer broke off."""


class ApiError(OutgateError):
    """An error that the API answered with. Its message has the cause and the fix."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class OutageError(OutgateError):
    """An episode met a failure that was not the agent's doing, and should be run again."""
