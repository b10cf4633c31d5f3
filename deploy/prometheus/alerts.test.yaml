# promtool test rules alerts.test.yaml
# Each case has a series on either side of the threshold, and checks that the alert waits.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="sluicegate", instance="gone"}', values: 0x10}
      - {series: 'up{job="sluicegate", instance="well"}', values: 1x10}
      - {series: 'up{job="other", instance="gone"}', values: 0x10}
    alert_rule_test:
      - {alertname: SluicegateDown, eval_time: 4m}
      - alertname: SluicegateDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluicegate, instance: gone}
            exp_annotations:
              summary: gone cannot be scraped.
              runbook: docs/monitoring.md#sluicegatedown

  - interval: 1m
    input_series:
      - {series: 'sluicegate_requests_in_flight{namespace="unresolved"}', values: 0x20}
      - {series: 'sluicegate_requests_in_flight{namespace="a"}', values: 0x20}
      - {series: 'sluicegate_backend_up{namespace="a", instance="p", model="lost", backend="1"}', values: 0x10 1x10}
      - {series: 'sluicegate_backend_up{namespace="a", instance="p", model="half", backend="2"}', values: 0x20}
      - {series: 'sluicegate_backend_up{namespace="a", instance="p", model="half", backend="3"}', values: 1x20}
      - {series: 'sluicegate_backend_up{namespace="a", instance="p", backend="loading"}', values: 0x10}
    alert_rule_test:
      - {alertname: SluicegateNoBackend, eval_time: 4m}
      - alertname: SluicegateNoBackend
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: unresolved}
            exp_annotations:
              summary: No backend is ready for any model.
              runbook: docs/monitoring.md#sluicegatenobackend
          - exp_labels: {severity: critical, namespace: a, model: lost}
            exp_annotations:
              summary: No backend is ready for lost.
              runbook: docs/monitoring.md#sluicegatenobackend
      - {alertname: SluicegateBackendDown, eval_time: 14m}
      - alertname: SluicegateBackendDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, instance: p, backend: "2"}
            exp_annotations:
              summary: p cannot use 2.
              runbook: docs/monitoring.md#sluicegatebackenddown

  - interval: 1m
    input_series:
      - {series: 'sluicegate_requests_total{model="bad", outcome="error"}', values: 0+6x20}
      - {series: 'sluicegate_requests_total{model="bad", outcome="stop"}', values: 0+94x20}
      - {series: 'sluicegate_requests_total{model="good", outcome="error"}', values: 0+4x20}
      - {series: 'sluicegate_requests_total{model="good", outcome="rejected"}', values: 0+96x20}
      - {series: 'sluicegate_requests_total{model="idle", outcome="error"}', values: 0x20}
      - {series: 'sluicegate_requests_total{outcome="error"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: SluicegateErrors, eval_time: 9m}
      - alertname: SluicegateErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations:
              summary: 6% of requests for bad fail.
              runbook: docs/monitoring.md#sluicegateerrors

  - interval: 1m
    input_series:
      - {series: 'sluicegate_requests_total{namespace="full", outcome="overloaded"}', values: 0+2x20}
      - {series: 'sluicegate_requests_total{namespace="full", model="m", outcome="stop"}', values: 0+98x20}
      - {series: 'sluicegate_requests_total{namespace="busy", outcome="overloaded"}', values: 0+1x20}
      - {series: 'sluicegate_requests_total{namespace="busy", model="m", outcome="stop"}', values: 0+199x20}
    alert_rule_test:
      - {alertname: SluicegateOverloaded, eval_time: 9m}
      - alertname: SluicegateOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: full}
            exp_annotations:
              summary: 2% of requests get 429.
              runbook: docs/monitoring.md#sluicegateoverloaded

  - interval: 1m
    input_series:
      - {series: 'process_cpu_seconds_total{job="sluicegate", instance="hot"}', values: 0+54x20}
      - {series: 'process_cpu_seconds_total{job="sluicegate", instance="warm"}', values: 0+48x20}
      - {series: 'process_cpu_seconds_total{job="other", instance="hot"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: SluicegateCpuSaturated, eval_time: 9m}
      - alertname: SluicegateCpuSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: sluicegate, instance: hot}
            exp_annotations:
              summary: hot uses 90% of the one core that it can.
              runbook: docs/monitoring.md#sluicegatecpusaturated

  - interval: 1m
    input_series:
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="slow", cause="closed_thought", outcome="answer", le="20.0"}', values: 0+90x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="slow", cause="closed_thought", outcome="answer", le="40.0"}', values: 0+100x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="slow", cause="closed_thought", outcome="answer", le="+Inf"}', values: 0+100x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="thinks", cause="closed_thought", outcome="answer", le="20.0"}', values: 0+96x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="thinks", cause="closed_thought", outcome="answer", le="40.0"}', values: 0+100x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="thinks", cause="closed_thought", outcome="answer", le="+Inf"}', values: 0+100x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="thinks", cause="closed_thought", outcome="reasoning", le="40.0"}', values: 0+100x40}
      - {series: 'sluicegate_hold_duration_seconds_bucket{model="thinks", cause="closed_thought", outcome="reasoning", le="+Inf"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: SluicegateAnswersHeldLong, eval_time: 29m}
      - alertname: SluicegateAnswersHeldLong
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations:
              summary: Plain answers of slow are held for over 20 s (95th percentile).
              runbook: docs/monitoring.md#sluicegateanswersheldlong

  - interval: 1m
    input_series:
      - {series: 'sluicegate_parser_recoveries_total{model="sloppy", reason="missing_closer"}', values: 0+6x40}
      - {series: 'sluicegate_parser_recoveries_total{model="sloppy", reason="markup_as_text"}', values: 0+6x40}
      - {series: 'sluicegate_requests_total{model="sloppy", outcome="stop"}', values: 0+100x40}
      - {series: 'sluicegate_parser_recoveries_total{model="neat", reason="missing_closer"}', values: 0+9x40}
      - {series: 'sluicegate_requests_total{model="neat", outcome="stop"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: SluicegateParserRecoveries, eval_time: 29m}
      - alertname: SluicegateParserRecoveries
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: sloppy}
            exp_annotations:
              summary: sloppy breaks its format 0.12 times a request.
              runbook: docs/monitoring.md#sluicegateparserrecoveries
