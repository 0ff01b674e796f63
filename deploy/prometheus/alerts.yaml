groups:
  - name: rategate
    rules:
      - alert: RategateDegraded
        expr: >
          sum by (job) (rate(rategate_degraded_total[5m])) / sum by (job) (rate(rategate_calls_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of calls are decided without Redis, so limits are not exact.

      - alert: RategateSlow
        expr: >
          sum by (job) (rate(rategate_decision_duration_seconds_bucket{le="0.015"}[5m]))
          / sum by (job) (rate(rategate_decision_duration_seconds_count[5m])) < 0.99
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of decisions take more than 15 ms. Envoy's default timeout is 20 ms.

      - alert: RategateShedding
        expr: >
          sum by (job) (rate(rategate_overload_total{bound="deadline"}[2m])) / sum by (job) (rate(rategate_calls_total[2m])) > 0.001
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Calls are shed for lack of CPU, and Envoy lets those through unlimited. Add replicas.

      - alert: RategateOverloaded
        expr: >
          sum by (job, bound) (rate(rategate_overload_total{bound!="deadline"}[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Calls or connections are turned away at a bound. The label names it.

      - alert: RategateRedisEvicting
        expr: >
          max by (job) (increase(rategate_redis_evicted_keys_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Redis is evicting keys, which refills buckets. Set maxmemory-policy to noeviction.

      - alert: RategateRulesStale
        expr: >
          time() - rategate_rules_refreshed_timestamp_seconds > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A rule source has not been read for five minutes. Edits do not apply, and a new replica cannot start.

      - alert: RategateRulesRejected
        expr: >
          max by (job) (rategate_rules_rejected) > 0 or max by (job) (rategate_callers_rejected) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A rule, a caller or a file is invalid. `rategate status` names it.
