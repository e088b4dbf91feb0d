"""Convert the output and the exit status of an active test to a check result."""

import re

from otelproc.health.results import CRITICAL, OK, UNKNOWN, WARNING, CheckResult
from otelproc.processors.health.commands import ActiveTestConfig, CommandResult

_MAX_MESSAGE_LENGTH = 300
_SUBTEST_RESULT = re.compile(r"^[|\s]*([^|:\n]*?)\s*[|:]\s*(?:GPU ?\d+: *)?(Pass|Fail|Warn)\b", re.MULTILINE)
"""dcgmi and rdci print one line per subtest, with its result in a table column or after a colon."""


def _get_last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].strip()[:_MAX_MESSAGE_LENGTH]


def _evaluate_vendor_diagnostic(result: CommandResult) -> CheckResult:
    subtests = _SUBTEST_RESULT.findall(result.output)
    for level, keyword, heading in ((CRITICAL, "Fail", "Failed"), (WARNING, "Warn", "Warned")):
        names = [name for name, subtest_result in subtests if subtest_result == keyword]
        if names:
            name_list = ", ".join(dict.fromkeys(filter(None, names))) or "see the command's output"
            return CheckResult(level, f"{heading}: {name_list}.")
    if subtests and not result.exit_status:
        return CheckResult(OK, "The test passed.")
    return CheckResult(UNKNOWN, f"The output has no test result: {_get_last_line(result.output)}")


def _evaluate_device_query(result: CommandResult, expected_gpu_count: int) -> CheckResult:
    match = re.search(r"Detected (\d+) CUDA Capable", result.output)
    if not match and "Result = FAIL" not in result.output:
        return CheckResult(UNKNOWN, f"The output has no GPU count: {_get_last_line(result.output)}")
    gpu_count = int(match[1]) if match else 0
    level = CRITICAL if gpu_count < expected_gpu_count or result.exit_status else OK
    return CheckResult(level, f"CUDA detects {gpu_count} of {expected_gpu_count} GPUs.")


def _evaluate_nccl_test(result: CommandResult, min_bandwidth: float) -> CheckResult:
    if re.search(r"Out of bounds values *: *[1-9]|Test (NCCL|CUDA) failure", result.output):
        return CheckResult(CRITICAL, "NCCL failed, or computed wrong results.")
    if "Invalid number of GPUs" in result.output:
        return CheckResult(CRITICAL, "NCCL detects fewer GPUs than the test requests.")
    match = re.search(r"Avg bus bandwidth *: *(\d+\.?\d*)", result.output)
    if result.exit_status or not match:
        return CheckResult(UNKNOWN, f"The test measured no bandwidth: {_get_last_line(result.output)}")
    message = f"The bus bandwidth is {match[1]} GB/s"
    if float(match[1]) < min_bandwidth:
        return CheckResult(CRITICAL, f"{message}, below the min_bandwidth of {min_bandwidth:g}.")
    return CheckResult(OK, f"{message}.")


def evaluate_test_result(
    test: ActiveTestConfig, result: CommandResult, expected_gpu_count: int
) -> CheckResult:
    if result.exit_status is None:
        # A collective operation that hangs in the test would hang in a job too.
        level = CRITICAL if result.has_timed_out and test.kind == "nccl" else UNKNOWN
        return CheckResult(level, result.error_message)
    match test.kind:
        case "deviceQuery":
            return _evaluate_device_query(result, expected_gpu_count)
        case "nccl":
            return _evaluate_nccl_test(result, test.min_bandwidth)
        case "dcgmi" | "rdci":
            return _evaluate_vendor_diagnostic(result)
        case "nagios":
            # The text after "|" is performance data.
            first_line = result.output.strip().partition("\n")[0]
            message = first_line.partition("|")[0].strip()[:_MAX_MESSAGE_LENGTH]
            return CheckResult(
                result.exit_status if OK <= result.exit_status <= UNKNOWN else UNKNOWN, message
            )
