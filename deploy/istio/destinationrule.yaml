# Bounds the retries of envoyfilters.yaml, which Istio otherwise does not. It needs an Istio that
# knows `retryBudget`. An EnvoyFilter cannot do this, as Envoy heeds only Istio's own thresholds.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {name: rategate, namespace: rategate}
spec:
  host: rategate.rategate.svc.cluster.local
  trafficPolicy:
    retryBudget: {percent: 20, minRetryConcurrency: 100}
