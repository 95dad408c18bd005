"""Time pairs of equivalent calls in one process, and print the speedups as a Markdown table."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence

type Call = Callable[[], object]
# The row label, the baseline's name, fastnn's call and the baseline's call. A call may return a float score.
type Comparison = tuple[str, str, Call, Call]


def time_calls(calls: list[Call]) -> tuple[list[float], list[object]]:
    """Return the median seconds and the last return value of each of `calls`.

    The calls run in five interleaved rounds, or fewer once their recorded times total ten seconds.
    """
    timings: list[list[float]] = [[] for _ in calls]
    while len(timings[0]) < 5 and sum(map(sum, timings)) < 10:
        results = []
        for call_timings, call in zip(timings, calls, strict=True):
            time.sleep(0.15)  # lets the previous call's threads stop spinning
            start_time, call_count = time.perf_counter(), 0
            while time.perf_counter() - start_time < 0.03:
                result, call_count = call(), call_count + 1
            call_timings.append((time.perf_counter() - start_time) / call_count)
            results.append(result)
    return list(map(statistics.median, timings)), results


def run_comparisons(comparisons: Iterable[Comparison], keywords: Sequence[str]) -> None:
    """Time and print the `comparisons` whose label contains one of `keywords`, or all if that is empty."""
    warnings.simplefilter("ignore")
    print("| Task | fastnn, ms | Baseline | Speedup |\n| --- | ---: | --- | ---: |")
    for label, baseline_name, *calls in comparisons:
        if any(keyword in label for keyword in keywords or [""]):
            (fastnn_seconds, baseline_seconds), results = time_calls(calls)
            scores = " and ".join(f"{result:.3f}" for result in results if isinstance(result, float))
            suffix = f" (scores {scores})" if scores else ""
            milliseconds, speedup = float(f"{1000 * fastnn_seconds:.3g}"), baseline_seconds / fastnn_seconds
            print(f"| {label}{suffix} | {milliseconds:g} | {baseline_name} | {speedup:.1f}x |", flush=True)
