# An Envoy on port 10000 in front of an LLM API (127.0.0.1:8000). Each request holds a slot and an
# estimate of its tokens until its response ends, and is then settled with the tokens that it used.
# The limits are in llm-rules.yaml; see docs/holds.md. It is tested on Envoy 1.40.
#
#   rategate serve --rules deploy/envoy/llm-rules.yaml
#   envoy -c deploy/envoy/llm.yaml
static_resources:
  listeners:
  - name: llm
    address:
      socket_address: {address: "::", ipv4_compat: true, port_value: 10000}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: llm
          route_config:
            virtual_hosts:
            - name: app
              domains: ["*"]
              routes:
              # A slot is not renewed, so no response may outlast the `period` of the rule `streams`.
              - match: {prefix: /}
                route: {cluster: app, timeout: 600s}

          http_filters:
          # Your authentication filter goes here, so that it sets x-user-id before the limits apply.

          # A repeated hold is free, so the id must be Envoy's own. A client can choose x-request-id.
          - name: envoy.filters.http.header_mutation
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
              mutations:
                request_mutations:
                - append:
                    header: {key: x-rategate-hold, value: "%UNIQUE_ID%"}
                    append_action: OVERWRITE_IF_EXISTS_OR_ADD

          - name: envoy.filters.http.ratelimit
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
              domain: llm
              timeout: 0.02s
              failure_mode_deny: false
              enable_retry_after_header: true
              rate_limit_service:
                transport_api_version: V3
                grpc_service:
                  envoy_grpc: {cluster_name: rategate}
              rate_limits:
              # Before the request: a slot, a request, and this estimate of its tokens.
              - actions:
                - &user {request_headers: {header_name: x-user-id, descriptor_key: user, skip_if_absent: true}}
                - &hold {request_headers: {header_name: x-rategate-hold, descriptor_key: rategate.hold}}
                - &tokens {generic_key: {descriptor_key: rategate.unit, descriptor_value: tokens}}
                hits_addend: {number: 8000}
              # After the response: the tokens that it used.
              - apply_on_stream_done: true
                actions:
                - *user
                - *hold
                - *tokens
                - &settle {generic_key: {descriptor_key: rategate.settle, descriptor_value: "true"}}
                hits_addend: {format: "%DYNAMIC_METADATA(llm:tokens)%"}
              # Envoy leaves that descriptor out if the response never told its tokens, as when the
              # client goes away. This one then frees the slot, and the estimate stands.
              - apply_on_stream_done: true
                actions: [*user, *hold, *settle]

          # These two read `usage.total_tokens` from a stream of events, and from a plain JSON response.
          - name: envoy.filters.http.sse_to_metadata
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.sse_to_metadata.v3.SseToMetadata
              response_rules:
                content_parser:
                  name: envoy.content_parsers.json
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.content_parsers.json.v3.JsonContentParser
                    rules:
                    - rule: &usage
                        selectors: [{key: usage}, {key: total_tokens}]
                        on_present: {metadata_namespace: llm, key: tokens, type: NUMBER}
          - name: envoy.filters.http.json_to_metadata
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.json_to_metadata.v3.JsonToMetadata
              response_rules:
                rules: [*usage]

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

  # For several replicas, take this cluster and the retry policy from envoy.yaml.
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
