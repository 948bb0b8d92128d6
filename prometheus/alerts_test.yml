# Each case has a series that must fire the alert, beside others that must not. A step is a minute.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: The metrics stop
    interval: 1m
    input_series:
      - {series: 'ray_serve_application_status{application="app"}', values: 6x10 stale}
    alert_rule_test:
      - {alertname: BeamsplitMetricsMissing, eval_time: 14m}
      - alertname: BeamsplitMetricsMissing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Serve's controller exports no metrics. Check the head node and the scrape's token.

  - name: A deployment fails, while others update or recover
    interval: 1m
    input_series:
      - {series: 'ray_serve_deployment_status{application="app", deployment="failed"}', values: 2x2 1x10}
      - {series: 'ray_serve_deployment_status{application="app", deployment="updating"}', values: 3x12}
      - {series: 'ray_serve_deployment_status{application="app", deployment="recovers"}', values: 2x3 6x10}
    alert_rule_test:
      - alertname: BeamsplitDeploymentFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, application: app, deployment: failed}
            exp_annotations: {summary: failed is failing. /console or /status has the cause.}

  - name: A model never gets its replica, while another sleeps and a third starts slowly
    interval: 1m
    input_series:
      - {series: 'ray_serve_autoscaling_target_replicas{application="app", deployment="stuck"}', values: 1x20}
      - {series: 'ray_serve_autoscaling_target_replicas{application="app", deployment="asleep"}', values: 0x20}
      - {series: 'ray_serve_autoscaling_target_replicas{application="app", deployment="slow"}', values: 1x20}
      - {series: 'ray_serve_deployment_replica_healthy{application="app", deployment="slow"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: BeamsplitNoReplica, eval_time: 10m}
      - alertname: BeamsplitNoReplica
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, application: app, deployment: stuck}
            exp_annotations: {summary: stuck needs a replica and has none. /console has the cause.}

  - name: Server errors count, but a client's errors and a few on a quiet model do not
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_requests_total{model="bad", status="200"}', values: 0+80x20}
      - {series: 'ray_beamsplit_requests_total{model="bad", status="503"}', values: 0+20x20}
      - {series: 'ray_beamsplit_requests_total{status="500"}', values: 0+20x20}
      - {series: 'ray_beamsplit_requests_total{model="misused", status="400"}', values: 0+50x20}
      - {series: 'ray_beamsplit_requests_total{model="quiet", status="500"}', values: 0+0.5x20}
    alert_rule_test:
      - alertname: BeamsplitServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, model: bad}
            exp_annotations: {summary: 20% of requests to bad fail.}
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 100% of requests to the ingress fail.}

  - name: A full model is told apart from a team at its limit
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_requests_total{model="full", status="200"}', values: 0+70x20}
      - {series: 'ray_beamsplit_requests_total{model="full", status="429"}', values: 0+30x20}
      - {series: 'ray_beamsplit_requests_total{model="free", status="200"}', values: 0+50x20}
      - {series: 'ray_beamsplit_requests_total{model="free", status="429"}', values: 0+51x20}
      - {series: 'ray_beamsplit_team_requests_total{model="free", team="red", status="429"}', values: 0+50x20}
      - {series: 'ray_beamsplit_team_requests_total{model="free", team="red", status="200"}', values: 0+50x20}
      - {series: 'ray_beamsplit_team_requests_total{model="full", team="blue", status="200"}', values: 0+70x20}
      - {series: 'ray_beamsplit_team_refusals_total{model="free", team="red", limit="max_concurrent"}', values: 0+50x20}
      - {series: 'ray_beamsplit_team_refusals_total{model="free", team="blue", limit="max_concurrent"}', values: 0+1x20}
    alert_rule_test:
      - alertname: BeamsplitOverloaded
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: full}
            exp_annotations: {summary: 30% of requests to full find it full. Raise max_replicas.}
      - alertname: BeamsplitTeamAtLimit
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, team: red, limit: max_concurrent}
            exp_annotations: {summary: max_concurrent refuses 50% of the requests of team red.}

  - name: First tokens are slow
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="slow", le="10.0"}', values: 0+90x20}
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="slow", le="30.0"}', values: 0+100x20}
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="quick", le="10.0"}', values: 0+97x20}
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="quick", le="30.0"}', values: 0+100x20}
      - {series: 'ray_beamsplit_time_to_first_token_seconds_bucket{model="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: BeamsplitSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: slow}
            exp_annotations: {summary: One stream in 20 waits over 10 s for its first token from slow.}

  - name: Replicas are lost again and again, and not only once
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_failovers_total{model="often"}', values: 0x1 9x7 18x7 27x7 36x7}
      - {series: 'ray_beamsplit_failovers_total{model="once"}', values: 0x1 500x32}
    alert_rule_test:
      - {alertname: BeamsplitLosingReplicas, eval_time: 10m}
      - alertname: BeamsplitLosingReplicas
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, model: often}
            exp_annotations: {summary: often keeps losing replicas. Their logs have the cause.}

  - name: A full KV cache matters only when requests wait
    interval: 1m
    input_series:
      - {series: 'ray_vllm_kv_cache_usage_perc{model_name="tight"}', values: 0.99x20}
      - {series: 'ray_vllm_num_requests_waiting{model_name="tight"}', values: 4x20}
      - {series: 'ray_vllm_kv_cache_usage_perc{model_name="snug"}', values: 0.99x20}
      - {series: 'ray_vllm_num_requests_waiting{model_name="snug"}', values: 0x20}
    alert_rule_test:
      - alertname: BeamsplitKvCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: tight}
            exp_annotations: {summary: Requests wait for room in the KV cache of tight.}

  - name: A route leans on its fallbacks
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_route_requests_total{route="chat", model="a", role="target"}', values: 0+40x20}
      - {series: 'ray_beamsplit_route_requests_total{route="chat", model="b", role="fallback"}', values: 0+60x20}
      - {series: 'ray_beamsplit_route_requests_total{route="code", model="a", role="target"}', values: 0+99x20}
      - {series: 'ray_beamsplit_route_requests_total{route="code", model="b", role="fallback"}', values: 0+1x20}
    alert_rule_test:
      - alertname: BeamsplitRouteFallingBack
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, route: chat}
            exp_annotations: {summary: Fallbacks answer 60% of route chat. Its targets are down or full.}

  - name: A teams file stays refused, and a key file is mended at once
    interval: 1m
    input_series:
      - {series: 'ray_beamsplit_refused_file_reads_total{file="ingress.teams_file"}', values: 0+40x10}
      - {series: 'ray_beamsplit_refused_file_reads_total{file="ingress.api_keys_file"}', values: 0 9x10}
    alert_rule_test:
      - alertname: BeamsplitKeysRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, file: ingress.teams_file}
            exp_annotations:
              summary: ingress.teams_file is refused, so its new keys and limits do not apply. /status names the line.
