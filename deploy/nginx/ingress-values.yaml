# Helm values for the ingress-nginx controller, for ingress.yaml. They apply to all its Ingresses,
# and need no snippet annotations. rategate.conf gives the reasons for each line.
controller:
  config:
    # The annotation auth-keepalive would do this only with HTTP/2 off. Install rategate first:
    # nginx refuses a configuration in which this name does not resolve.
    http-snippet: |
      upstream rategate {
          server rategate.rategate.svc.cluster.local:8080;
          keepalive 256;
      }
    server-snippet: |
      if ($request_uri ~* "^[^?]*[/\x5c](\.|%2e){2}([/\x5c;?]|$)") { return 400; }
      location @rategate_refused {
          default_type text/plain;
          add_header X-RateLimit-Remaining $rategate_remaining always;
          add_header X-RateLimit-Replenish-Rate $rategate_rate always;
          add_header X-RateLimit-Burst-Capacity $rategate_burst always;
          add_header X-RateLimit-Requested-Tokens $rategate_cost always;
          add_header Retry-After $rategate_wait always;
          if ($rategate_status = 429) { return 429 "Too Many Requests\n"; }
          if ($rategate_status) { return 400; }
          return 403;
      }
    # With this error_page, a location no longer inherits the controller's custom-http-errors.
    location-snippet: |
      error_page 403 = @rategate_refused;
      auth_request_set $rategate_status $upstream_http_rategate_status;
      auth_request_set $rategate_remaining $upstream_http_x_ratelimit_remaining;
      auth_request_set $rategate_rate $upstream_http_x_ratelimit_replenish_rate;
      auth_request_set $rategate_burst $upstream_http_x_ratelimit_burst_capacity;
      auth_request_set $rategate_cost $upstream_http_x_ratelimit_requested_tokens;
      auth_request_set $rategate_wait $upstream_http_retry_after;
      add_header X-RateLimit-Remaining $rategate_remaining always;
      add_header X-RateLimit-Replenish-Rate $rategate_rate always;
      add_header X-RateLimit-Burst-Capacity $rategate_burst always;
      add_header X-RateLimit-Requested-Tokens $rategate_cost always;
      add_header Retry-After $rategate_wait always;
