"""Workers and steps in Chrome's Trace Event Format, which Perfetto opens."""

import json
from collections.abc import Sequence
from typing import Any

from feedrate.records.diagnosis import Diagnosis


def trace_json(diagnoses: Sequence[Diagnosis]) -> str:
    zero = min((each.start for found in diagnoses for each in found.trace), default=0)
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], int] = {}
    for process, found in enumerate(diagnoses, start=1):
        title = f"{found.loader}, rank {found.rank}"
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for each in found.trace:
            if (process, each.track) not in threads:
                thread = threads[process, each.track] = len(diagnoses) + len(threads) + 1
                named = {"ph": "M", "name": "thread_name", "args": {"name": each.track}}
                events.append(named | {"pid": process, "tid": thread})
            # Both ends are rounded, so that neighbours never overlap.
            start, end = (
                round((at - zero) * 1e6) for at in (each.start, each.start + each.seconds)
            )
            place = {"pid": process, "tid": threads[process, each.track]}
            events.append({"ph": "X", "name": each.name, "ts": start, "dur": end - start} | place)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
