# promtool test rules deploy/prometheus/alerts_test.yaml
# Each alert fires for the job `ill`, and none for the job `well`.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rategate_calls_total{job="well"}', values: 0+1000x15}
      - {series: 'rategate_degraded_total{job="well"}', values: 0+5x15}
      - {series: 'rategate_decision_duration_seconds_count{job="well"}', values: 0+1000x15}
      - {series: 'rategate_decision_duration_seconds_bucket{job="well", le="0.015"}', values: 0+995x15}
      - {series: 'rategate_overload_total{job="well", bound="redis_queue"}', values: 7+0x15}
      - {series: 'rategate_rules_refreshed_timestamp_seconds{job="well"}', values: 0+60x15}
      - {series: 'rategate_rules_rejected{job="well"}', values: 0+0x15}
      - {series: 'rategate_calls_total{job="ill"}', values: 0+1000x15}
      - {series: 'rategate_degraded_total{job="ill"}', values: 0+20x15}
      - {series: 'rategate_decision_duration_seconds_count{job="ill"}', values: 0+1000x15}
      - {series: 'rategate_decision_duration_seconds_bucket{job="ill", le="0.015"}', values: 0+980x15}
      - {series: 'rategate_overload_total{job="ill", bound="redis_queue"}', values: 0+1x15}
      - {series: 'rategate_rules_refreshed_timestamp_seconds{job="ill"}', values: 0+0x15}
      - {series: 'rategate_rules_rejected{job="ill"}', values: 1+0x15}
      - {series: 'rategate_redis_evicted_keys_total{job="well"}', values: 7+0x15}
      - {series: 'rategate_redis_evicted_keys_total{job="ill"}', values: 0+5x15}
      - {series: 'rategate_overload_total{job="well", bound="deadline"}', values: 0+0.5x15}
      - {series: 'rategate_overload_total{job="ill", bound="deadline"}', values: 0+2x15}
    alert_rule_test:
      - alertname: RategateShedding
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: critical}
            exp_annotations:
              summary: Calls are shed for lack of CPU, and Envoy lets those through unlimited. Add replicas.
      - alertname: RategateDegraded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: critical}
            exp_annotations:
              summary: Over 1% of calls are decided without Redis, so limits are not exact.
      - alertname: RategateSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations:
              summary: Over 1% of decisions take more than 15 ms. Envoy's default timeout is 20 ms.
      - alertname: RategateOverloaded
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning, bound: redis_queue}
            exp_annotations:
              summary: Calls or connections are turned away at a bound. The label names it.
      - alertname: RategateRedisEvicting
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations:
              summary: Redis is evicting keys, which refills buckets. Set maxmemory-policy to noeviction.
      - alertname: RategateRulesStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations:
              summary: A rule source has not been read for five minutes. Edits do not apply, and a new replica cannot start.
      - alertname: RategateRulesRejected
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: ill, severity: warning}
            exp_annotations:
              summary: A rule, a caller or a file is invalid. `rategate status` names it.
