# Keeps the limits on when a replica dies, for the listener `http` of the Gateway `eg` in the
# namespace `default`. The settings are those of ../envoy/envoy.yaml, which gives the reasons.
# Envoy Gateway takes patches only with `config.envoyGateway.extensionApis.enableEnvoyPatchPolicy: true`.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {name: rategate-retries, namespace: default}
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: eg}
  type: JSONPatch
  jsonPatches:
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      name: default/eg/http
      operation:
        op: add
        jsonPath: ..rate_limit_service.grpc_service
        path: /retry_policy
        value:
          retry_on: connect-failure,refused-stream,reset
          num_retries: 1
          retry_back_off: {base_interval: 0.001s, max_interval: 60s}
          retry_host_predicate:
          - name: envoy.retry_host_predicates.previous_hosts
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
          host_selection_retry_max_attempts: 20
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: ratelimit_cluster
      operation:
        op: add
        path: /outlier_detection
        value:
          interval: 0.1s
          enforcing_consecutive_5xx: 0
          enforcing_success_rate: 0
          enforcing_failure_percentage: 100
          failure_percentage_threshold: 100
          failure_percentage_request_volume: 10
          failure_percentage_minimum_hosts: 2
          max_ejection_percent: 50
          base_ejection_time: 5s
          max_ejection_time: 10s
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: ratelimit_cluster
      operation:
        op: add
        path: /circuit_breakers
        value:
          thresholds:
          - max_requests: 10000
            max_pending_requests: 10000
            retry_budget: {budget_percent: {value: 20}, min_retry_concurrency: 100}
