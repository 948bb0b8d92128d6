# Alert rules for a Beamsplit cluster. List this file under `rule_files` in Prometheus's config.
# The thresholds are a starting point. `promtool test rules prometheus/alerts_test.yml` tests them.
groups:
  - name: beamsplit-cluster
    rules:
      - alert: BeamsplitMetricsMissing
        expr: absent(ray_serve_application_status)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Serve's controller exports no metrics. Check the head node and the scrape's token.

      # Serve's status is 1 for a failed deploy and 2 for an unhealthy deployment.
      - alert: BeamsplitDeploymentFailing
        expr: max by (application, deployment) (ray_serve_deployment_status >= 1 <= 2)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} is failing. /console or /status has the cause."

      # A model that is asleep wants no replica. The wait allows for a new node and a download.
      - alert: BeamsplitNoReplica
        expr: |
          max by (application, deployment) (ray_serve_autoscaling_target_replicas) > 0
          unless sum by (application, deployment) (ray_serve_deployment_replica_healthy) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} needs a replica and has none. /console has the cause."

  - name: beamsplit-models
    rules:
      # It takes at least five errors, so that one on a quiet night wakes nobody.
      - alert: BeamsplitServerErrors
        expr: |
          (sum by (model) (increase(ray_beamsplit_requests_total{status=~"5.."}[5m])) >= 5)
          / sum by (model) (increase(ray_beamsplit_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "the ingress" }} fail.'

      # A team that meets its own limit gets 429 too, which says nothing about capacity.
      - alert: BeamsplitOverloaded
        expr: |
          (
            sum by (model) (rate(ray_beamsplit_requests_total{status="429"}[5m]))
            - sum by (model) (rate(ray_beamsplit_team_refusals_total[5m]))
            or sum by (model) (rate(ray_beamsplit_requests_total{status="429"}[5m]))
          ) / sum by (model) (rate(ray_beamsplit_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "the ingress" }} find it full. Raise max_replicas.'

      - alert: BeamsplitSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (le, model) (rate(ray_beamsplit_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One stream in 20 waits over 10 s for its first token from {{ $labels.model }}."

      # One lost replica moves all its replies at once, and has left the window before this fires.
      - alert: BeamsplitLosingReplicas
        expr: sum by (model) (increase(ray_beamsplit_failovers_total[10m])) > 0
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps losing replicas. Their logs have the cause."

      - alert: BeamsplitKvCacheFull
        expr: |
          max by (model_name) (ray_vllm_kv_cache_usage_perc) > 0.95
          and sum by (model_name) (ray_vllm_num_requests_waiting) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for room in the KV cache of {{ $labels.model_name }}."

  - name: beamsplit-teams
    rules:
      # Each ingress replica reads the file every second or two.
      - alert: BeamsplitKeysRefused
        expr: sum by (file) (increase(ray_beamsplit_refused_file_reads_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.file }} is refused, so its new keys and limits do not apply. /status names the line."

      - alert: BeamsplitTeamAtLimit
        expr: |
          sum by (team, limit) (rate(ray_beamsplit_team_refusals_total[5m]))
          / on (team) group_left sum by (team) (rate(ray_beamsplit_team_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.limit }} refuses {{ $value | humanizePercentage }} of the requests of team {{ $labels.team }}."

      - alert: BeamsplitRouteFallingBack
        expr: |
          sum by (route) (rate(ray_beamsplit_route_requests_total{role="fallback"}[5m]))
          / sum by (route) (rate(ray_beamsplit_route_requests_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Fallbacks answer {{ $value | humanizePercentage }} of route {{ $labels.route }}. Its targets are down or full."
