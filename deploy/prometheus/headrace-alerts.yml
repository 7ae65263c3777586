# Every gateway reports all engines, so `max without (instance, pod)` comes before any sum.
groups:
  - name: headrace
    rules:
      - alert: HeadraceGatewayDown
        expr: up{job="headrace"} == 0 or absent(up{job="headrace"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot read a gateway's /metrics."
          description: "Check that the gateway runs, and that the scrape has a valid API key."

      - alert: HeadraceNoEngine
        expr: max by (model) (headrace_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No engine serves {{ $labels.model }}."
          description: "/health names the cause. A first download also shows as this."

      - alert: HeadraceRequestsFailing
        expr: |
          sum by (model) (max without (instance, pod) (rate(headrace_requests_total{outcome=~"failed|timeout"}[5m])))
          / sum by (model) (max without (instance, pod) (rate(headrace_requests_total[5m]))) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 2% of the requests to {{ $labels.model }} fail or time out."
          description: "The engine's log has the cause of each failure."

      - alert: HeadraceOverloaded
        expr: |
          sum by (model) (max without (instance, pod) (rate(headrace_requests_total{outcome="overloaded"}[5m]))) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps refusing requests with a 429."
          description: "Add engines or replicas."

      - alert: HeadraceSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (model, le) (
            max without (instance, pod) (rate(headrace_time_to_first_token_seconds_bucket[5m]))
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in twenty requests to {{ $labels.model }} waits over 10 s for its first token."
          description: "Compare the time in the queue. If that is most of it, add engines or replicas."

      - alert: HeadracePreempting
        expr: sum by (model, engine) (max without (instance, pod) (rate(headrace_preemptions_total[5m]))) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} keeps displacing running requests."
          description: "Its KV pool may be too small. Raise kv_cache_bytes or gpu_memory_utilization, or lower max_running."

      - alert: HeadraceWorkerRestarting
        expr: |
          sum by (model, engine) (max without (instance, pod) (increase(headrace_worker_restarts_total[15m]))) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.engine }} were replaced three times in 15 minutes."
          description: "The engine's log has the cause."

      - alert: HeadraceEngineRestarting
        expr: max by (model, engine) (changes(headrace_engine_start_time_seconds[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.engine }} was restarted three times in 15 minutes."
          description: "See its log, and the kernel's for a lack of memory."

      - alert: HeadraceDeadJobs
        expr: max by (model) (headrace_jobs{state="dead"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has {{ $value }} dead jobs."
          description: "GET /v1/jobs?status=dead lists them with their causes."
