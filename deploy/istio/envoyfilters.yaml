# Has Istio's ingress gateway ask rategate, installed as the release `rategate` in the namespace
# `rategate`, about every request. Rules for the domain `edge` see the entries `path`,
# `masked_remote_address` and, when the header is sent, `user`. See docs/deploy.md.
#
# A gateway from istioctl has the label `istio: ingressgateway`. One from Istio's `gateway` chart,
# as the release `istio-ingress`, has `istio: ingress`. A selector cannot say "or", so each filter
# is given twice. For a gateway with another label, change the last two.
apiVersion: v1
kind: List
items:
  - apiVersion: networking.istio.io/v1alpha3
    kind: EnvoyFilter
    metadata: {name: rategate-filter, namespace: istio-system}
    spec:
      workloadSelector:
        labels: {istio: ingressgateway}
      configPatches: &filter
        - applyTo: HTTP_FILTER
          match:
            context: GATEWAY
            listener:
              filterChain:
                filter:
                  name: envoy.filters.network.http_connection_manager
                  subFilter: {name: envoy.filters.http.router}
          patch:
            operation: INSERT_BEFORE
            value:
              name: envoy.filters.http.ratelimit
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                domain: edge
                timeout: 0.05s
                failure_mode_deny: false
                enable_x_ratelimit_headers: DRAFT_VERSION_03
                rate_limit_service:
                  transport_api_version: V3
                  grpc_service:
                    envoy_grpc:
                      cluster_name: outbound|8081||rategate.rategate.svc.cluster.local
                      # The default is the cluster's name, and `|` is not valid in an authority.
                      authority: rategate.rategate.svc.cluster.local
                    # This and the next patch are as in ../envoy/envoy.yaml, which gives the reasons.
                    retry_policy:
                      retry_on: connect-failure,refused-stream,reset
                      num_retries: 1
                      retry_back_off: {base_interval: 0.001s, max_interval: 60s}
                      retry_host_predicate:
                      - name: envoy.retry_host_predicates.previous_hosts
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                      host_selection_retry_max_attempts: 20
        - applyTo: CLUSTER
          match:
            context: GATEWAY
            cluster: {service: rategate.rategate.svc.cluster.local, portNumber: 8081}
          patch:
            operation: MERGE
            value:
              outlier_detection:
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
  - apiVersion: networking.istio.io/v1alpha3
    kind: EnvoyFilter
    metadata: {name: rategate-descriptors, namespace: istio-system}
    spec:
      workloadSelector:
        labels: {istio: ingressgateway}
      configPatches: &descriptors
        - applyTo: VIRTUAL_HOST
          match: {context: GATEWAY}
          patch:
            operation: MERGE
            value:
              rate_limits:
                - actions:
                    - extension:
                        name: envoy.rate_limit_descriptors.expr
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                          descriptor_key: path
                          text: request.url_path
                    - masked_remote_address: {v4_prefix_mask_len: 32, v6_prefix_mask_len: 64}
                    - request_headers: {header_name: x-user-id, descriptor_key: user, skip_if_absent: true}
  - apiVersion: networking.istio.io/v1alpha3
    kind: EnvoyFilter
    metadata: {name: rategate-filter-ingress, namespace: istio-system}
    spec:
      workloadSelector:
        labels: {istio: ingress}
      configPatches: *filter
  - apiVersion: networking.istio.io/v1alpha3
    kind: EnvoyFilter
    metadata: {name: rategate-descriptors-ingress, namespace: istio-system}
    spec:
      workloadSelector:
        labels: {istio: ingress}
      configPatches: *descriptors
