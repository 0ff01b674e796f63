# Traefik on port 10000, which asks rategate (127.0.0.1:8080) about each request before it reaches
# your application (127.0.0.1:8000). The routes are in routes.yaml; see docs/forward-auth.md.
#
#   rategate serve --rules deploy/envoy/rules.yaml --http-addr 127.0.0.1:8080 \
#     --auth-domain edge --auth-entry user=X-User-Id,device=X-Device-Id
#   traefik --configfile deploy/traefik/traefik.yaml
entryPoints:
  web:
    address: ":10000"
    asDefault: true
    # The client is the peer of the connection, whatever X-Forwarded-For says. Behind load balancers
    # that append to that header, name their addresses, and give rategate their number in a row
    # as --auth-trusted-hops:
    # forwardedHeaders: {trustedIPs: [10.0.0.0/8]}

  # forwardAuth keeps only two idle connections, waits 30 s, and cannot let a request through on an
  # error. So it calls Traefik itself here, where a service does better. Keep this on loopback.
  rategate:
    address: 127.0.0.1:10001
    forwardedHeaders: {insecure: true, notAppendXForwardedFor: true}

providers:
  file: {filename: deploy/traefik/routes.yaml}
