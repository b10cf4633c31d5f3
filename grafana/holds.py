"""The hold latency dashboard."""

from grafana_foundation_sdk.builders import common, dashboard
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import units

from panels import Panel, board, graph, hold_heatmap, number, variable
from queries import (
    CHOSEN_CAUSE,
    CLOSED_THOUGHT,
    HOLDS,
    RANGE,
    STEP,
    legend,
    percentiles,
    quantile,
    rate,
    rates,
    series,
    share,
)


def caught(by: str = "", over: str = STEP) -> str:
    """Of a hold that was cut short, nobody knows whether it was a thought."""
    return share(
        rate(f"{HOLDS}_count", CLOSED_THOUGHT, 'outcome="reasoning"', by=by, over=over),
        rate(f"{HOLDS}_count", CLOSED_THOUGHT, 'outcome!~"capped|error|cancelled"', by=by, over=over),
    )


def holds() -> dashboard.Dashboard:
    count, total = f"{HOLDS}_count", f"{HOLDS}_sum"
    summary: list[Panel] = [
        number(
            "Holds that caught a thought",
            "Of the closed_thought holds that ran to their end in this time range, those whose text proved "
            "to be reasoning. Near zero, a cap costs little. Otherwise a cap may show thoughts as answers.",
            units.PercentUnit,
            caught(over=RANGE),
        ),
        number(
            "Mean hold",
            "The mean length of closed_thought holds in this time range. It is exact, unlike a percentile.",
            units.Seconds,
            share(rate(total, CLOSED_THOUGHT, over=RANGE), rate(count, CLOSED_THOUGHT, over=RANGE)),
        ),
        number(
            "Added first-token delay, p95",
            "From the backend's first token to the first text released, over all replies in this time range.",
            units.Seconds,
            quantile(95, "first_token_delay_seconds", over=RANGE),
        ),
        number(
            "Held now",
            "Replies that are in a closed_thought hold.",
            units.Short,
            f"sum({series('holds_in_progress', CLOSED_THOUGHT)})",
        ),
    ]
    closed_thoughts: list[Panel] = [
        hold_heatmap(
            "Hold length after a closed thought",
            "Holds a second, by length. A hold is counted when it ends.",
            CLOSED_THOUGHT,
        ),
        graph(
            "Hold length by ending",
            "`answer` is what holding costs for nothing. A cap above `reasoning` cuts few thoughts short.",
            units.Seconds,
            *percentiles(HOLDS, CLOSED_THOUGHT, by="outcome"),
        ).height(9),
        graph(
            "Share that caught a thought",
            "Holds whose text proved to be reasoning. Capped, failed and cancelled holds are left out.",
            units.PercentUnit,
            (caught(by="model, family"), legend("model, family")),
        ).max(1),
        graph(
            "How holds end",
            "What the text of a closed_thought hold became. `capped` text may have been a thought.",
            units.OpsPerSecond,
            rates(count, CLOSED_THOUGHT, by="outcome"),
        ),
    ]
    first_token: list[Panel] = [
        graph(
            "First-token delay that the proxy adds",
            "From the backend's first token to the first text released for the client.",
            units.Seconds,
            *percentiles("first_token_delay_seconds", by="family"),
        ),
        graph(
            "Time to first token, p95",
            "From a request's arrival to the backend's first token, and to the client's.",
            units.Seconds,
            (quantile(95, "backend_first_token_seconds", by="model"), "backend {{model}}"),
            (quantile(95, "client_first_token_seconds", by="model"), "client {{model}}"),
        ),
    ]
    every_cause: list[Panel] = [
        hold_heatmap(
            "Withholding by length",
            "Every wait of the chosen causes. Most are for the rest of a marker, and last one token.",
            CHOSEN_CAUSE,
        ),
        graph(
            "Percentiles by cause and family",
            "How long text was withheld, estimated from the histogram's buckets.",
            units.Seconds,
            *percentiles(HOLDS, CHOSEN_CAUSE, by="cause, family"),
        )
        .scale_distribution(common.ScaleDistributionConfig().type(styles.ScaleDistribution.LOG).log(10))
        .min(0.0001)
        .height(9),
        graph(
            "Holds in progress",
            "Replies that were withholding text at each scrape.",
            units.Short,
            (f"sum by (cause) ({series('holds_in_progress', CHOSEN_CAUSE)})", "{{cause}}"),
        ).span(8),
        graph(
            "Endings by cause",
            "What withheld text became.",
            units.OpsPerSecond,
            rates(count, CHOSEN_CAUSE, by="cause, outcome"),
        ).span(8),
        graph(
            "Mean size",
            "Bytes that arrived during one hold. Compare with hold_max_bytes.",
            units.BytesIEC,
            (
                share(
                    rate("held_bytes_total", CHOSEN_CAUSE, by="cause"), rate(count, CHOSEN_CAUSE, by="cause")
                ),
                "{{cause}}",
            ),
        ).span(8),
    ]
    rows = {
        "Summary": summary,
        "After a thought that the proxy closed": closed_thoughts,
        "First token": first_token,
        "Every cause of withholding": every_cause,
    }
    about = "What withholding text costs, and whether it is worth it."
    return board("holds", "Hold latency", about, rows).with_variable(
        variable("cause", "sluicegate_holds_in_progress")
    )
