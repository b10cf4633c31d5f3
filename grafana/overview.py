"""The overview dashboard."""

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import units

from panels import Panel, board, graph, number
from queries import INSTANCE, RANGE, STEP, percentiles, rate, rates, series, share


def overview() -> dashboard.Dashboard:
    requests = "requests_total"
    process = f'{{job="sluicegate", {INSTANCE}}}'
    summary: list[Panel] = [
        number(
            "Requests",
            "Requests that ended, over this time range.",
            units.RequestsPerSecond,
            rate(requests, over=RANGE),
        ),
        number(
            "Failed",
            "Requests in this time range that the proxy or a backend failed, in mid-stream too.",
            units.PercentUnit,
            share(rate(requests, 'outcome="error"', over=RANGE), rate(requests, over=RANGE)),
        ),
        number(
            "In flight",
            "Requests that are being served, for any model.",
            units.Short,
            f"sum(sluicegate_requests_in_flight{{{INSTANCE}}})",
        ),
        number(
            "Prompt cache hits",
            "Prompt tokens in this time range that the backend had cached. TGI does not report them.",
            units.PercentUnit,
            share(
                rate("tokens_total", 'kind="cached"', over=RANGE),
                rate("tokens_total", 'kind="prompt"', over=RANGE),
            ),
        ),
    ]
    traffic: list[Panel] = [
        graph(
            "Requests by outcome",
            "Requests, counted when they end.",
            units.RequestsPerSecond,
            rates(requests, by="api, outcome"),
        ),
        graph(
            "Errors",
            "`error` is the proxy's or a backend's fault, `rejected` is the client's, `overloaded` is a 429.",
            units.RequestsPerSecond,
            rates(requests, 'outcome=~"error|rejected|overloaded"', by="outcome, model"),
        ),
        graph(
            "Request duration",
            "From a request's arrival to its end.",
            units.Seconds,
            *percentiles("request_duration_seconds", by="api"),
        ),
        graph(
            "Tokens by kind",
            "Tokens a second, counted when a reply ends. Cached tokens are also prompt tokens.",
            units.CountsPerSecond,
            rates("tokens_total", by="kind"),
        ),
    ]
    backends: list[Panel] = [
        graph(
            "Backends ready",
            "For each backend, the share of proxies that can use it. All sidecars call theirs by one name.",
            units.PercentUnit,
            (f"avg by (backend) ({series('backend_up')})", "{{backend}}"),
        ).span(8),
        graph(
            "Requests on each backend",
            "Requests that are open on the replica, queued ones included.",
            units.Short,
            (f"sum by (backend) ({series('backend_requests_in_flight')})", "{{backend}}"),
        ).span(8),
        graph(
            "Backend failures",
            "Failed backend requests, whether or not another replica took the reply over.",
            units.OpsPerSecond,
            rates("backend_failures_total", by="backend, reason"),
        ).span(8),
    ]
    replies: list[Panel] = [
        graph(
            "Parser recoveries",
            "Times that a model broke its format. A steady rate suggests that the family is wrong.",
            units.OpsPerSecond,
            rates("parser_recoveries_total", by="family, reason"),
        ).span(8),
        graph(
            "Continuations by reason",
            "Times that a reply went on in a new backend request. `resume` means that a replica failed.",
            units.OpsPerSecond,
            rates("continuations_total", by="reason"),
        ).span(8),
        graph(
            "Continuation delay",
            "The pause until a continuation's first token. It is long when the backend's cache misses.",
            units.Seconds,
            *percentiles("continuation_delay_seconds", by="reason"),
        ).span(8),
    ]
    processes: list[Panel] = [
        graph(
            "CPU",
            "The share of one core, which is all that a process can use.",
            units.PercentUnit,
            (f"rate(process_cpu_seconds_total{process}[{STEP}])", "{{instance}}"),
        ),
        graph(
            "Memory",
            "Resident memory.",
            units.BytesIEC,
            (f"process_resident_memory_bytes{process}", "{{instance}}"),
        ),
    ]
    rows = {
        "Summary": summary,
        "Traffic": traffic,
        "Backends": backends,
        "Recoveries and continuations": replies,
        "Processes": processes,
    }
    return board("overview", "Overview", "Traffic, errors, tokens, backends and parsing.", rows)
