"""How long a guard waits."""

from dataclasses import dataclass

from hpctrain.cluster import launcher
from hpctrain.errors import InputError

_DEFAULT_SECONDS = {"warn_after": 60.0, "timeout": 600.0}
_WEEK_SECONDS = 7 * 86400
BULK_SECONDS = 12 * 3600.0  # for one pass over all of a data set


@dataclass(frozen=True)
class Limits:
    warn_after: float
    timeout: float

    def for_a_library(self, margin: float) -> int:
        """Return a finite timeout that comes after the guard's, whose diagnosis says more."""
        return int(min(self.timeout + margin, _WEEK_SECONDS))


def seconds(name: str, value: float | None) -> float:
    """Return a limit as given, or else from HPCTRAIN_WARN_AFTER or HPCTRAIN_TIMEOUT."""
    if value is None:
        return launcher.seconds_from_environment(f"HPCTRAIN_{name.upper()}", _DEFAULT_SECONDS[name])
    if not value > 0:
        raise InputError(f"{name} is {value!r}. Give a positive number of seconds, or inf.")
    return float(value)
