# Each alert has a runbook entry under its name in docs/monitoring.md.
groups:
  - name: sluicegate
    rules:
      - alert: SluicegateDown
        expr: up{job="sluicegate"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          runbook: docs/monitoring.md#sluicegatedown

      - alert: SluicegateNoBackend
        # The first half covers a name that does not resolve, which leaves no backend series at all.
        expr: |
          count by (namespace) (sluicegate_requests_in_flight)
          unless count by (namespace) (sluicegate_backend_up == 1)
          or max by (namespace, model) (sluicegate_backend_up{model!=""}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'No backend is ready for {{ or $labels.model "any model" }}.'
          runbook: docs/monitoring.md#sluicegatenobackend

      - alert: SluicegateBackendDown
        expr: max by (namespace, backend, instance) (sluicegate_backend_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use {{ $labels.backend }}."
          runbook: docs/monitoring.md#sluicegatebackenddown

      - alert: SluicegateErrors
        # Requests with no model never succeed, so their share says nothing. SluicegateNoBackend covers them.
        expr: |
          sum by (namespace, model) (rate(sluicegate_requests_total{outcome="error", model!=""}[5m]))
          / sum by (namespace, model) (rate(sluicegate_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          runbook: docs/monitoring.md#sluicegateerrors

      - alert: SluicegateOverloaded
        expr: |
          sum by (namespace) (rate(sluicegate_requests_total{outcome="overloaded"}[5m]))
          / sum by (namespace) (rate(sluicegate_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429."
          runbook: docs/monitoring.md#sluicegateoverloaded

      - alert: SluicegateCpuSaturated
        expr: rate(process_cpu_seconds_total{job="sluicegate"}[5m]) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of the one core that it can."
          runbook: docs/monitoring.md#sluicegatecpusaturated

      - alert: SluicegateAnswersHeldLong
        # Holds that end as the answer are the ones that gained nothing.
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (
            rate(sluicegate_hold_duration_seconds_bucket{cause="closed_thought", outcome="answer"}[15m])
          )) > 20
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Plain answers of {{ $labels.model }} are held for over 20 s (95th percentile)."
          runbook: docs/monitoring.md#sluicegateanswersheldlong

      - alert: SluicegateParserRecoveries
        expr: |
          sum by (namespace, model) (rate(sluicegate_parser_recoveries_total[15m]))
          / sum by (namespace, model) (rate(sluicegate_requests_total[15m])) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} breaks its format {{ $value | printf \"%.2f\" }} times a request."
          runbook: docs/monitoring.md#sluicegateparserrecoveries
