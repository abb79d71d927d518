"""Client-side rate limiting, driven by a server's 429 responses."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_MIN_BACKOFF_SECONDS = 0.25  # first pause after a 429, unless its Retry-After header is longer
_MAX_BACKOFF_SECONDS = 30.0  # upper bound of that pause, which doubles with each 429


class RateLimiter:
    """Additive-increase, multiplicative-decrease concurrency in 1..`max_concurrency`, with a pause after each 429."""

    def __init__(self, max_concurrency: int) -> None:
        self._max_concurrency, self._window = max_concurrency, float(max_concurrency)
        self._backoff_seconds = _MIN_BACKOFF_SECONDS
        self._decreased_at = self.resume_at = -math.inf  # on the clock of `time.monotonic`

    @property
    def concurrency(self) -> int:
        """The number of requests that may be in flight."""
        return int(self._window)

    def record_success(self) -> None:
        """Raise the concurrency by about one for each `concurrency` successes, and reset the backoff."""
        self._window = min(self._window + 1 / self._window, self._max_concurrency)
        self._backoff_seconds = _MIN_BACKOFF_SECONDS

    def record_rate_limit(self, sent_at: float, headers: Mapping[str, str]) -> None:
        """Pause and halve the concurrency after a 429 with `headers`, to a request sent at monotonic time `sent_at`."""
        now, delay = time.monotonic(), parse_retry_after(headers)
        if sent_at >= self._decreased_at:  # requests that were in flight together count as one 429
            delay = max(delay, self._backoff_seconds)
            self._window, self._decreased_at = max(self._window / 2, 1), now
            self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        self.resume_at = max(self.resume_at, now + delay)


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that `retry-after-ms` or `retry-after` (seconds or a date) gives; 0 if neither is valid."""
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (value := float(headers.get(name, ""))) < math.inf:
                return value * seconds_per_unit
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time(), 0)
    return 0
