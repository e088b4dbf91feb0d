"""The exceptions with which an exporter reports a failed send attempt to the retry loop."""


class RetryableError(Exception):
    """The request failed, but a later attempt may succeed."""

    def __init__(
        self, message: str, retry_after_seconds: float | None = None, *, may_be_data_error: bool = False
    ) -> None:
        super().__init__(message)
        self.may_be_data_error = may_be_data_error
        """True if the backend returns this error both for its own failures and for invalid data."""
        self.retry_after_seconds = retry_after_seconds
        """The delay before the next attempt, if the backend requested one."""


class SplittableError(Exception):
    """The request is too large or contains invalid points. Its halves may be accepted separately."""


class PermanentError(Exception):
    """The request failed, and the protocol does not allow a retry."""

    def __init__(
        self,
        message: str,
        refused_point_count: int | None = None,
        *,
        is_count_exact: bool = True,
        may_resend: bool = True,
    ) -> None:
        super().__init__(message)
        self.refused_point_count = refused_point_count
        """The number of refused points, or None for all. It is a lower bound unless `is_count_exact`."""
        self.is_count_exact = is_count_exact and refused_point_count is not None
        self.may_resend = may_resend
        """False if sending the request again would duplicate the points that the backend has stored."""
