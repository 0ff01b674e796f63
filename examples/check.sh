#!/bin/sh
# Asks rategate whether alice may place an order, through each gRPC API: check.sh [HOST:PORT]
set -eu
address=${1:-127.0.0.1:8081}

grpcurl -plaintext -emit-defaults -d '{"route": "orders", "key": "alice"}' \
    "$address" rategate.v1.RateLimiter/ShouldRateLimit

grpcurl -plaintext -d '{"domain": "default", "descriptors": [{"entries": [
        {"key": "route", "value": "orders"}, {"key": "key", "value": "alice"}]}]}' \
    "$address" envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit
