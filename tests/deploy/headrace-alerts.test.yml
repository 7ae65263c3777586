rule_files: [headrace-alerts.yml]

tests:
  - name: a restart of the engine is not an outage, but minutes without one are
    interval: 1m
    input_series:
      - {series: 'headrace_up{model="m", instance="a"}', values: 1 0 1 1 0x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: HeadraceNoEngine}
      - {eval_time: 3m, alertname: HeadraceNoEngine}
      - eval_time: 7m
        alertname: HeadraceNoEngine
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: No engine serves m.
              description: /health names the cause. A first download also shows as this.

  - name: two gateways that report the same restarts count once
    interval: 1m
    input_series:
      - {series: 'headrace_worker_restarts_total{model="m", engine="e", instance="a"}', values: 0x15 1 2 2 2 3}
      - {series: 'headrace_worker_restarts_total{model="m", engine="e", instance="b"}', values: 0x15 1 2 2 2 3}
    alert_rule_test:
      - {eval_time: 19m, alertname: HeadraceWorkerRestarting}
      - eval_time: 20m
        alertname: HeadraceWorkerRestarting
        exp_alerts:
          - exp_labels: {model: m, engine: e, severity: warning}
            exp_annotations:
              summary: Workers of e were replaced three times in 15 minutes.
              description: The engine's log has the cause.

  - name: failures count, and invalid requests do not
    interval: 1m
    input_series:
      - {series: 'headrace_requests_total{model="m", outcome="stop"}', values: 0+100x30}
      - {series: 'headrace_requests_total{model="m", outcome="invalid"}', values: 0+50x30}
      - {series: 'headrace_requests_total{model="m", outcome="failed"}', values: 0x15 10+10x14}
    alert_rule_test:
      - {eval_time: 15m, alertname: HeadraceRequestsFailing}
      - eval_time: 28m
        alertname: HeadraceRequestsFailing
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: Over 2% of the requests to m fail or time out.
              description: The engine's log has the cause of each failure.
