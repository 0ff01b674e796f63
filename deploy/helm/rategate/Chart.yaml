apiVersion: v2
name: rategate
description: An exact, fast rate-limit decision service for Envoy, Istio and backends
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.23.0-0"
