# An edge Envoy on port 10000 that asks rategate (127.0.0.1:8081) about each request before it
# reaches your application (127.0.0.1:8000). The limits are in rules.yaml; see docs/envoy.md.
#
#   rategate serve --rules deploy/envoy/rules.yaml
#   envoy -c deploy/envoy/envoy.yaml
static_resources:
  listeners:
  - name: edge
    address:
      socket_address: {address: "::", ipv4_compat: true, port_value: 10000}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: edge

          # The client is the peer of the connection, whatever X-Forwarded-For says. Behind load
          # balancers that append to that header, set the hops to their number.
          use_remote_address: true
          xff_num_trusted_hops: 0

          # One spelling for each path, for the limits and for the application alike.
          normalize_path: true
          merge_slashes: true
          path_with_escaped_slashes_action: REJECT_REQUEST

          # For `rategate replay`. Envoy's default format lacks the route, the user and the device.
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                json_format:
                  time: "%START_TIME%"
                  method: "%REQ(:METHOD)%"
                  path: "%PATH(NQ:PATH)%"
                  route: "%ROUTE_NAME%"
                  remote_address: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"
                  user: "%REQ(X-USER-ID)%"
                  device: "%REQ(X-DEVICE-ID)%"
                  status: "%RESPONSE_CODE%"
                  upstream_host: "%UPSTREAM_HOST%"

          route_config:
            virtual_hosts:
            - name: app
              domains: ["*"]
              routes:
              # Servlet containers drop a segment's parameters, and so take /;x/login and
              # /a/%2e%2e;/login for /login. Envoy's normalisation leaves both.
              - name: ambiguous
                match: {safe_regex: {regex: '.*/(\.\.?;|;[^/]*/).*'}}
                direct_response: {status: 400}
              - name: api
                match: {safe_regex: {regex: "(?i)/api([/;].*)?"}}
                route: {cluster: app}
              - name: site
                match: {prefix: /}
                route: {cluster: app}

              # One descriptor says all there is to say, and each rule picks the entries it needs.
              rate_limits:
              - actions:
                - extension:
                    name: envoy.rate_limit_descriptors.expr
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                      descriptor_key: route
                      text: xds.route_name
                # Unlike the header :path, this leaves out the query string.
                - extension:
                    name: envoy.rate_limit_descriptors.expr
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.rate_limit_descriptors.expr.v3.Descriptor
                      descriptor_key: path
                      text: request.url_path
                - request_headers: {header_name: ":method", descriptor_key: method}
                - remote_address: {}
                # An IPv6 client can pick any address in its /64.
                - masked_remote_address: {v4_prefix_mask_len: 32, v6_prefix_mask_len: 64}
                # Without skip_if_absent, a missing header drops the descriptor and all its limits.
                - request_headers: {header_name: x-user-id, descriptor_key: user, skip_if_absent: true}
                - request_headers: {header_name: x-device-id, descriptor_key: device, skip_if_absent: true}

          http_filters:
          # Your authentication filter goes here, so that it sets x-user-id before the limits apply.
          - name: envoy.filters.http.ratelimit
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
              domain: edge
              timeout: 0.02s
              failure_mode_deny: false
              enable_x_ratelimit_headers: DRAFT_VERSION_03
              enable_retry_after_header: true
              rate_limit_service:
                transport_api_version: V3
                grpc_service:
                  envoy_grpc: {cluster_name: rategate}
                  # A call whose replica died or refused it goes to another, once.
                  retry_policy:
                    retry_on: connect-failure,refused-stream,reset
                    num_retries: 1
                    # Envoy also takes max_interval for the timeout of each try. Keep it above the
                    # filter's timeout, or calls that are only slow are sent and charged twice.
                    retry_back_off: {base_interval: 0.001s, max_interval: 60s}
                    retry_host_predicate:
                    - name: envoy.retry_host_predicates.previous_hosts
                      typed_config:
                        "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                    host_selection_retry_max_attempts: 20
          - name: envoy.filters.http.router
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
  - name: app
    type: STRICT_DNS
    load_assignment:
      cluster_name: app
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8000}}}

  # List each replica, or give one DNS name that resolves to all of them.
  - name: rategate
    type: STRICT_DNS
    load_assignment:
      cluster_name: rategate
      endpoints:
      - lb_endpoints:
        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options: {}
    # Takes a replica out of use while it starts or drains.
    health_checks:
    - grpc_health_check: {}
      interval: 1s
      no_traffic_interval: 1s
      timeout: 1s
      unhealthy_threshold: 2
      healthy_threshold: 1
    # Takes out a replica that has answered nothing for a whole interval. Envoy's default, five
    # failures in a row, would also take out one that is shedding a flood and still answers most calls.
    outlier_detection:
      interval: 0.1s
      enforcing_consecutive_5xx: 0
      enforcing_success_rate: 0
      enforcing_failure_percentage: 100
      failure_percentage_threshold: 100
      failure_percentage_request_volume: 10
      failure_percentage_minimum_hosts: 2
      max_ejection_percent: 50
      # Longer than the health check takes to fail. A check that passes ends it early.
      base_ejection_time: 5s
      max_ejection_time: 10s
    # By default Envoy goes back to calling dead replicas when fewer than half are left.
    common_lb_config:
      healthy_panic_threshold: {value: 1}
    # A call over these bounds passes unlimited. The defaults are 1,024 calls and 3 retries at a time.
    circuit_breakers:
      thresholds:
      - max_requests: 10000
        max_pending_requests: 10000
        retry_budget: {budget_percent: {value: 20}, min_retry_concurrency: 100}
