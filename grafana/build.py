"""Writes dashboards/*.json with Grafana's Foundation SDK. Run it after a change: python grafana/build.py"""

import json
from pathlib import Path
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as kinds
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode, HeatmapColorScale
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = styles.DataSourceRef("prometheus", "${datasource}")
INSTANCE = 'instance=~"$instance"'
HOLDS = "hold_duration_seconds"
CHOSEN_CAUSE = 'cause=~"$cause"'
CLOSED_THOUGHT = 'cause="closed_thought"'
STEP, RANGE = "$__rate_interval", "$__range"

Panel = timeseries.Panel | stat.Panel | heatmap.Panel
AnyPanel = TypeVar("AnyPanel", timeseries.Panel, stat.Panel, heatmap.Panel)
Query = tuple[str, str]  # an expression and its legend


def series(name: str, *filters: str) -> str:
    return "sluicegate_" + name + "{" + ", ".join(['model=~"$model"', INSTANCE, *filters]) + "}"


def rate(name: str, *filters: str, by: str = "", over: str = STEP) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({series(name, *filters)}[{over}]))"


def quantile(percent: int, name: str, *filters: str, by: str = "", over: str = STEP) -> str:
    buckets = rate(f"{name}_bucket", *filters, by=f"{by}, le" if by else "le", over=over)
    return f"histogram_quantile({percent / 100}, {buckets}) >= 0"  # drops the NaN of an unused series


def legend(by: str) -> str:
    return " ".join("{{" + label + "}}" for label in by.split(", "))


def rates(name: str, *filters: str, by: str) -> Query:
    """Most label values are never used, and would only crowd the legend."""
    used = f"sum by ({by}) (rate({series(name, *filters)}[{RANGE}] @ end()))"
    return f"{rate(name, *filters, by=by)} and {used} > 0", legend(by)


def percentiles(name: str, *filters: str, by: str) -> list[Query]:
    return [(quantile(one, name, *filters, by=by), f"p{one} {legend(by)}") for one in (50, 95, 99)]


def share(part: str, whole: str) -> str:
    return f"{part} / ({whole} > 0)"


def caught(by: str = "", over: str = STEP) -> str:
    """Of a hold that was cut short, nobody knows whether it was a thought."""
    return share(
        rate(f"{HOLDS}_count", CLOSED_THOUGHT, 'outcome="reasoning"', by=by, over=over),
        rate(f"{HOLDS}_count", CLOSED_THOUGHT, 'outcome!~"capped|error|cancelled"', by=by, over=over),
    )


def described(panel: AnyPanel, title: str, description: str, unit: str) -> AnyPanel:
    return panel.title(title).description(description).unit(unit).datasource(SOURCE)


def target(expression: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).ref_id(chr(ord("A") + index)).datasource(SOURCE)


def number(title: str, description: str, unit: str, expression: str) -> Panel:
    return (
        described(stat.Panel(), title, description, unit)
        .with_target(target(expression).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(styles.BigValueColorMode.NONE)
        .graph_mode(styles.BigValueGraphMode.NONE)
        .no_value("none")
        .span(6)
        .height(4)
    )


def graph(title: str, description: str, unit: str, *queries: Query) -> timeseries.Panel:
    panel = (
        described(timeseries.Panel(), title, description, unit)
        .legend(common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST))
        .tooltip(
            common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI).sort(styles.SortOrder.DESCENDING)
        )
        .min(0)
        .span(12)
        .height(8)
    )
    for index, (expression, name) in enumerate(queries):
        panel.with_target(target(expression, index).legend_format(name).range())
    return panel


def hold_heatmap(title: str, description: str, cause: str) -> Panel:
    buckets = rate(f"{HOLDS}_bucket", cause, by="le")
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
    return (
        described(heatmap.Panel(), title, description, units.OpsPerSecond)
        .with_target(target(buckets).format(PromQueryFormat.HEATMAP).legend_format("{{le}}").range())
        .calculate(False)
        .color(colours.scale(HeatmapColorScale.EXPONENTIAL).exponent(0.5).fill("dark-orange"))
        .y_axis(heatmap.YAxisConfig().unit(units.Seconds))
        .cell_values(heatmap.CellValues().unit(units.OpsPerSecond))
        .tooltip(heatmap.HeatmapTooltip().mode(styles.TooltipDisplayMode.SINGLE))
        .show_legend()
        .max_data_points(120)
        .span(12)
        .height(9)
    )


def variable(label: str, metric: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({metric}, {label})")
        .refresh(kinds.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(kinds.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # also matches requests that failed before they had a model
        .current(kinds.VariableOption(text="All", value="$__all"))
    )


def board(name: str, title: str, description: str, rows: dict[str, list[Panel]]) -> dashboard.Dashboard:
    others = dashboard.DashboardLink("Sluicegate").type(kinds.DashboardLinkType.DASHBOARDS)
    built = (
        dashboard.Dashboard(f"Sluicegate: {title}")
        .uid(f"sluicegate-{name}")
        .description(description)
        .tags(["sluicegate"])
        .link(others.tags(["sluicegate"]).include_vars(True).keep_time(True))
        .tooltip(kinds.DashboardCursorSync.CROSSHAIR)
        .time("now-1h", "now")
        .refresh("30s")
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("model", "sluicegate_backend_up"))
        .with_variable(variable("instance", "sluicegate_requests_in_flight"))
    )
    for row, (heading, panels) in enumerate(rows.items(), 1):
        built.with_row(dashboard.Row(heading).id(100 * row))
        for position, panel in enumerate(panels, 1):
            built.with_panel(panel.id(100 * row + position))
    return built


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


def files() -> dict[str, str]:
    boards = (holds().build(), overview().build())
    return {f"{one.uid}.json": json.dumps(one, cls=JSONEncoder, indent=2) + "\n" for one in boards}


if __name__ == "__main__":
    for file, text in files().items():
        (FOLDER / file).write_text(text)
