# The dynamic configuration for traefik.yaml. Give the middleware `rategate` to each router to limit.
http:
  routers:
    app:
      # Traefik resolves `..` but not `..;`. An application that does not either would serve
      # /api/x/..;/..;/about from its API, while the limits saw /about.
      rule: '!PathRegexp(`/\.\.;`)'
      middlewares: [rategate]
      service: app
    rategate:
      entryPoints: [rategate]
      rule: Path(`/v1/auth`)
      # Without rategate-away, requests get the error while rategate is away.
      middlewares: [rategate-away, rategate-retry]
      service: rategate

  middlewares:
    rategate:
      chain: {middlewares: [rategate-forget, rategate-ask]}
    # Traefik believes these from a load balancer, which passes on whatever a client made up.
    rategate-forget:
      headers:
        customRequestHeaders: {X-Forwarded-Method: "", X-Forwarded-Host: "", X-Forwarded-Uri: ""}
    rategate-ask:
      forwardAuth:
        address: http://127.0.0.1:10001/v1/auth
        trustForwardHeader: true
        # A header for each --auth-entry.
        authRequestHeaders: [X-User-Id, X-Device-Id]
        maxResponseBodySize: 4096
    # Not 502: a client could bring that about, with more headers than rategate reads. Once the
    # health check has failed, the error is 503.
    rategate-away:
      errors:
        status: [503-504]
        statusRewrites: {503-504: 200}
        service: noop@internal
    rategate-retry:
      retry: {attempts: 2}

  services:
    app:
      loadBalancer:
        servers:
        - url: http://127.0.0.1:8000
    rategate:
      loadBalancer:
        # List each replica.
        servers:
        - url: http://127.0.0.1:8080
        serversTransport: rategate
        # This port has no page of its own, so a 404 shows that the replica answers.
        healthCheck: {path: /, status: 404, interval: 1s, timeout: 500ms}

  serversTransports:
    rategate:
      maxIdleConnsPerHost: 256
      # Longer than --redis-timeout, so that rategate's own failure policy has its turn.
      forwardingTimeouts: {dialTimeout: 500ms, responseHeaderTimeout: 500ms}
