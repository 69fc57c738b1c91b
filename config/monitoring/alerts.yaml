# A Prometheus rule file. With the Prometheus Operator, it is the `spec` of a PrometheusRule.
groups:
  - name: inferlane-requests
    rules:
      - alert: InferlaneHighErrorRate
        expr: |
          sum by (job, model) (
            rate(kthena_router_requests_total{status_code=~"5.."}[5m])
            or rate(kthena_router_requests_total{status_code="200", error_type!="successful_request"}[5m])
          )
            / sum by (job, model) (rate(kthena_router_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model }} fail."
          description: The error_type label of kthena_router_requests_total gives the cause.
      - alert: InferlaneNoReadyPods
        expr: |
          sum by (job, backend_name) (rate(kthena_router_requests_total{error_type="pod_discovery"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Requests for {{ $labels.backend_name }} find no ready pod."
          description: Run `inferlane status` in a router pod for the reason.
      - alert: InferlaneSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (rate(inferlane_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in twenty for {{ $labels.model }} waits over 10 s for its first token."
          description: The engines are saturated, or their caches miss. Add pods.
      - alert: InferlaneQueueRefusing
        expr: sum by (job, model_server) (rate(inferlane_queue_refusals_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model_server }} turns requests away."
          description: It is full, or requests wait past its limit. Add pods.
      - alert: InferlaneTargetFailing
        expr: sum by (job, backend_name) (rate(inferlane_fallbacks_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep leaving {{ $labels.backend_name }} for another target."
          description: Clients are still served. `inferlane status` gives the cause.
      - alert: InferlanePodsEjected
        expr: max by (job) (inferlane_ejected_pods) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} Ready pod(s) keep failing requests."
          description: "`inferlane status` shows them as Ejected."

  - name: inferlane-process
    rules:
      - alert: InferlaneRouterOverloaded
        expr: |
          histogram_quantile(0.9, sum by (job, instance, le) (rate(inferlane_event_loop_lag_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} delays every stream."
          description: A router uses one core. Add replicas, or lift its CPU limit.
      - alert: InferlaneEditRefused
        expr: max by (job, source) (inferlane_file_stale) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last edit of the {{ $labels.source }} was rejected."
          description: The last good state is in use, but a new replica will not start. The log has the cause.
      - alert: InferlaneRateLimitStoreDown
        expr: min by (job, address) (inferlane_rate_limit_store_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.address }} does not answer."
          description: Each replica admits its share of the limits of routes and tenants meanwhile.

  - name: inferlane-cluster
    rules:
      - alert: InferlaneWatchStale
        expr: |
          max by (job, instance, resource) (inferlane_watch_age_seconds{resource=~"pods|model.*"}) > 300
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not heard of {{ $labels.resource }} for {{ $value | humanizeDuration }}."
          description: It works from its last state. Check the API server and RBAC; the log has the cause.
      - alert: InferlaneNoLeader
        expr: max by (job, lease) (inferlane_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No replica holds the Lease {{ $labels.lease }}."
          description: Requests are still routed, but status or workloads are not updated.
      - alert: InferlaneStatusWritesFailing
        expr: sum by (job, kind) (rate(inferlane_status_writes_total{result="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The status of {{ $labels.kind }} objects is out of date."
          description: Routing is not affected. Check RBAC on the status subresource.
