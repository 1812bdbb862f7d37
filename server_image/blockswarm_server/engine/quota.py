"""The share of a server's time that heavy work may take while other requests decode.

A decode step that waits for one heavy batch on every server is tens of times slower than alone, however the queue is
ordered. So heavy work gets a quota in each period, as a cgroup does, and then leaves the server to the decode steps.
Periods follow the wall clock. The servers of a route therefore pause at the same time, and a token finds its whole
route free; clocks that disagree only cost speed.
"""

PERIOD_SECONDS = 0.5


class Quota:
    def __init__(self) -> None:
        self._period = 0
        self._used = 0.0  # seconds; what exceeds one period's quota is taken from the next
        self._light_seconds = 0.0  # of the latest batch without heavy work

    def is_left(self, wall_time: float, claimants: int) -> bool:
        """Each of the `claimants` to heavy work gets as much time as all the decode steps, which share batches."""
        quota, period = PERIOD_SECONDS * claimants / (claimants + 1), int(wall_time / PERIOD_SECONDS)
        self._used, self._period = max(0.0, self._used - abs(period - self._period) * quota), period
        return self._used < quota

    def charge(self, seconds: float) -> None:
        """Counts the delay alone. Where a large batch takes hardly longer than a small one, as on a GPU, it is free."""
        self._used += max(0.0, seconds - self._light_seconds)

    def observe_light(self, seconds: float) -> None:
        self._light_seconds = seconds
