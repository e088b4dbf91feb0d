"""The rules that evaluate the metrics of one GPU."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

from otelproc.health.inputs import InputValues
from otelproc.health.results import CRITICAL, RESULT_NO_INPUT, RESULT_OK, WARNING, CheckResult, merge_results
from otelproc.health.rule_context import WEEK_SECONDS, RuleContext
from otelproc.health.xid_rule import check_xids

type CheckRule = Callable[[InputValues, RuleContext], CheckResult]

_ECC_ERROR_TYPES = {
    "dbe": "uncorrected",
    "uncorrectable": "uncorrected",
    "sbe": "corrected",
    "correctable": "corrected",
}
_HARDWARE_THROTTLE_CAUSES = {
    0x8: "a hardware slowdown",
    0x40: "hardware thermal protection",
    0x80: "the power brake",
}
_SOFTWARE_THERMAL_BIT = 0x20
_DOUBLE_BIT_PAGE_LIMIT = 15
_DRAIN_PEER_TO_PEER_ACTION = 3
_GIGATRANSFERS_BY_PCIE_GENERATION = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}


def _check_ecc(inputs: InputValues, context: RuleContext) -> CheckResult:
    counts = {}
    for key, count in inputs.items():
        # The error type is either a label value or the name of the input.
        error_type = "".join(key[1:]) or key[0]
        counts[_ECC_ERROR_TYPES.get(error_type, error_type)] = count
    if (accumulated_count := counts.get("accumulated")) is not None:
        # RDC adds the GPU's error count to a counter at every update, so only an increase indicates errors.
        if context.track_counter_increase("accumulated ecc", accumulated_count):
            return CheckResult(
                CRITICAL,
                "Uncorrectable memory errors have occurred since the driver was loaded.",
                keep_firing_seconds=context.thresholds.silent_after,
            )
        if context.previous_time_seconds or not accumulated_count:
            counts.setdefault("uncorrected", 0)
    if uncorrected_count := counts.get("uncorrected"):
        message = f"{uncorrected_count:,.0f} uncorrectable memory errors since the driver was loaded."
        return CheckResult(CRITICAL, message)
    corrected_count = counts.get("corrected", 0)
    if corrected_count > context.thresholds.correctable_errors:
        message = f"{corrected_count:,.0f} correctable memory errors since the driver was loaded."
        return CheckResult(WARNING, message)
    return RESULT_OK if "uncorrected" in counts else RESULT_NO_INPUT


def _check_memory_repair(inputs: InputValues, context: RuleContext) -> CheckResult:
    """Apply the levels and limits of DCGM's health watches, and those of RDC's for AMD's bad pages."""
    values = defaultdict(float, {key[0]: value for key, value in inputs.items()})
    thresholds = context.thresholds
    state = context.rule_state
    now_seconds = context.time_seconds
    double_bit_page_count = values["double-bit pages"]
    page_count = values["single-bit pages"] + double_bit_page_count
    if ("double-bit pages",) in inputs:
        new_page_count = context.track_counter_increase("double-bit pages", double_bit_page_count)
        if new_page_count:
            has_recent_retirement = now_seconds - state.get("page retired", -WEEK_SECONDS) < WEEK_SECONDS
            is_repeated = new_page_count > 1 or has_recent_retirement
            state["page retired"] = now_seconds
            if is_repeated and double_bit_page_count > _DOUBLE_BIT_PAGE_LIMIT:
                state["pages retired repeatedly"] = now_seconds
    is_deteriorating = now_seconds - state.get("pages retired repeatedly", -WEEK_SECONDS) < WEEK_SECONDS
    row_count = values["rows"]
    bad_page_count = values["bad pages"]
    conditions = [
        (values["remap failed"], CRITICAL, "A memory row could not be remapped."),
        (values["remap pending"], CRITICAL, "A row remapping is pending until the GPU is reset."),
        (page_count > thresholds.retired_pages, CRITICAL, f"{page_count:.0f} pages are retired."),
        (is_deteriorating, CRITICAL, "Several pages were retired for double-bit errors within a week."),
        (values["retirement pending"], WARNING, "A page retirement is pending until the GPU is reset."),
        (row_count >= thresholds.remapped_rows, WARNING, f"{row_count:.0f} rows are remapped."),
        (bad_page_count > thresholds.retired_pages, WARNING, f"{bad_page_count:.0f} pages are retired."),
    ]
    return merge_results([CheckResult(level, message) for is_met, level, message in conditions if is_met])


def _check_throttling(inputs: InputValues, context: RuleContext) -> CheckResult:
    mask = int(inputs.get(("mask",), 0))
    pending_seconds = context.thresholds.throttling_for
    if causes := [cause for bit, cause in _HARDWARE_THROTTLE_CAUSES.items() if mask & bit]:
        return CheckResult(WARNING, f"The clocks are throttled by {' and '.join(causes)}.", pending_seconds)
    if mask & _SOFTWARE_THERMAL_BIT or inputs.get(("percent",)):
        return CheckResult(WARNING, "The clocks are throttled by overheating.", pending_seconds)
    return RESULT_OK


def _check_pcie_width(inputs: InputValues, context: RuleContext) -> CheckResult:
    """Do not compare with the GPU's maximum width, because many slots have fewer lanes."""
    lane_count = inputs[("lanes",)]
    if not lane_count:
        return RESULT_NO_INPUT
    max_lane_count = context.track_weekly_maximum("lanes", lane_count)
    if expected_lane_count := context.thresholds.pcie_width:
        if lane_count < expected_lane_count:
            return CheckResult(
                CRITICAL, f"The PCIe link has {lane_count:.0f} of {expected_lane_count} lanes."
            )
        return RESULT_OK
    if lane_count < max_lane_count:
        return CheckResult(
            WARNING, f"The PCIe link has {lane_count:.0f} lanes, down from {max_lane_count:.0f}."
        )
    peer_lane_counts = [state["lanes"] for state in context.peer_rule_states if "lanes" in state]
    if len(peer_lane_counts) > 1:
        median_count = statistics.median_low([*peer_lane_counts, lane_count])
        if lane_count < median_count:
            message = f"The PCIe link has {lane_count:.0f} lanes; the other GPUs have {median_count:.0f}."
            return CheckResult(WARNING, message)
    return RESULT_OK


def _check_pcie_replays(inputs: InputValues, context: RuleContext) -> CheckResult:
    replay_count = inputs.get(("replays",))
    if replay_count is None:
        return RESULT_NO_INPUT
    increase = context.track_counter_increase("replays", replay_count)
    if not increase:
        return RESULT_OK
    state = context.rule_state
    if context.time_seconds - state.get("replays since", 0) > 60:
        state["replays since"] = context.previous_time_seconds
        state["new replays"] = 0
    state["new replays"] += increase
    window_seconds = max(60, context.time_seconds - state["replays since"])
    replays_per_minute = state["new replays"] * 60 / window_seconds
    gigatransfers = _GIGATRANSFERS_BY_PCIE_GENERATION.get(int(inputs.get(("generation",), 5)), 32)
    default_limit = math.ceil(state.get("lanes", 16) * gigatransfers * 0.06)
    if replays_per_minute <= (context.thresholds.pcie_replays_per_minute or default_limit):
        return RESULT_OK
    message = f"{replays_per_minute:,.0f} PCIe replays per minute."
    return CheckResult(WARNING, message, keep_firing_seconds=context.thresholds.events_last)


def _check_gpu_link(inputs: InputValues, context: RuleContext) -> CheckResult:
    results = []
    thresholds = context.thresholds
    elapsed_seconds = context.time_seconds - context.previous_time_seconds
    for key, count in inputs.items():
        if increase := context.track_counter_increase(" ".join(("link", *key)), count):
            input_name = key[0]
            critical_crc_count = thresholds.link_crc_errors_per_second * elapsed_seconds
            level = WARNING if "CRC" in input_name and increase < critical_crc_count else CRITICAL
            error_type = input_name if input_name == "XGMI" else f"NVLink {input_name}"
            message = f"{increase:,.0f} new {error_type} errors."
            results.append(CheckResult(level, message, keep_firing_seconds=thresholds.events_last))
    return merge_results(results)


def _check_driver_status(inputs: InputValues, context: RuleContext) -> CheckResult:
    recovery_action = inputs.get(("action",))
    if recovery_action == _DRAIN_PEER_TO_PEER_ACTION:
        return CheckResult(WARNING, "The driver requests that peer-to-peer traffic be drained.")
    if recovery_action:
        return CheckResult(CRITICAL, "The driver requests a reset, a reboot or a drain.")
    if not inputs.get(("healthy",), 1):
        return CheckResult(CRITICAL, "The exporter reports the GPU as unhealthy.")
    return RESULT_OK


RULES: Mapping[str, CheckRule] = {
    "xid": check_xids,
    "ecc": _check_ecc,
    "memory_repair": _check_memory_repair,
    "throttling": _check_throttling,
    "pcie_width": _check_pcie_width,
    "pcie_replays": _check_pcie_replays,
    "gpu_link": _check_gpu_link,
    "driver_verdict": _check_driver_status,
}
CHECKS = (*RULES, "temperature", "leftovers")
