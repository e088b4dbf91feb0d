"""The `xid` check, which converts the exporters' XID gauges and counters to events."""

from otelproc.health.inputs import InputValues
from otelproc.health.results import CRITICAL, OK, WARNING, CheckResult, merge_results
from otelproc.health.rule_context import WEEK_SECONDS, RuleContext
from otelproc.health.state import SAME_SCRAPE_SECONDS

_LAST_SEEN_PREFIX = "seen "
_FIRST_ABSENT_PREFIX = "absent "
_SENDER_KEY = "sender of xid"
_GAUGE_KEY = "xid"


def _get_values_by_state_key(inputs: InputValues) -> dict[str, float]:
    """Return the value of each XID series under its key in `rule_state`: "xid", "xid 79", "xid window 79"."""
    values = {}
    for (input_name, *label_values), value in inputs.items():
        if input_name == "code" or label_values[0].isdecimal():
            prefix = "xid window" if input_name == "window" else "xid"
            values[" ".join([prefix, *label_values])] = value
    return values


def reset_ended_series(inputs: InputValues, context: RuleContext, sender_id: int) -> None:
    """Reset the values from before a boot or a gap in the series, so that the same code is a new event.

    dcgm-exporter has an XID series only after an XID. A series has ended once its own sender has omitted it
    from two scrapes, because one scrape can arrive in several requests, and another sender may never have
    had the series.
    """
    state = context.rule_state
    values = _get_values_by_state_key(inputs)
    for key in [key for key in state if key.startswith("xid") and state[key]]:
        last_seen_seconds = state.get(_LAST_SEEN_PREFIX + key, context.previous_time_seconds)
        first_absent_seconds = state.get(_FIRST_ABSENT_PREFIX + key, context.time_seconds)
        has_booted = last_seen_seconds < context.boot_time_seconds <= context.time_seconds
        has_ended = first_absent_seconds < context.previous_time_seconds - SAME_SCRAPE_SECONDS
        if has_booted or (has_ended and key in values):
            state[key] = 0
        elif key not in values and state.get(_SENDER_KEY) == sender_id:
            state.setdefault(_FIRST_ABSENT_PREFIX + key, context.time_seconds)
    for key in values:
        state.pop(_FIRST_ABSENT_PREFIX + key, None)
        state[_LAST_SEEN_PREFIX + key] = context.time_seconds
        state[_SENDER_KEY] = sender_id


def check_xids(inputs: InputValues, context: RuleContext) -> CheckResult:
    """Report each new XID. The gauge keeps its last code indefinitely, so only a change is an event."""
    thresholds = context.thresholds
    new_codes = set()
    is_cleared = False
    for key, value in _get_values_by_state_key(inputs).items():
        previous_value = context.rule_state.get(key, 0)
        context.rule_state[key] = value
        if key == _GAUGE_KEY:
            is_cleared = bool(previous_value and not value)
            if value and value != previous_value:
                new_codes.add(int(value))
        # A total that decreases was reset and incremented again. A windowed count decreases without an XID.
        elif value > previous_value or (0 < value < previous_value and "window" not in key):
            new_codes.add(int(key.rpartition(" ")[2]))
    results = []
    for code in sorted(new_codes - thresholds.harmless_xids):
        is_hardware_fault = code in thresholds.critical_xids
        if context.previous_time_seconds and is_hardware_fault:
            message = f"XID {code} indicates a hardware fault."
            results.append(CheckResult(CRITICAL, message, keep_firing_seconds=WEEK_SECONDS))
        elif context.previous_time_seconds:
            results.append(CheckResult(WARNING, f"XID {code}.", keep_firing_seconds=thresholds.events_last))
        elif is_hardware_fault:
            message = f"XID {code} occurred before the first sample."
            results.append(CheckResult(WARNING, message, keep_firing_seconds=WEEK_SECONDS))
    if is_cleared and not results:
        # An OK result that is an event ends the active finding before its expiry time.
        return CheckResult(OK, keep_firing_seconds=1)
    return merge_results(results)
