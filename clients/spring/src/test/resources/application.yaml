# `app` is the address of the application behind the gateway.
server:
  address: 127.0.0.1
  max-http-request-header-size: 64KB

spring.cloud.gateway.server.webflux.routes:
  - id: user
    uri: ${app}
    predicates: ["Path=/,/user/**"]
    filters:
      - name: RequestRateLimiter
        args:
          redis-rate-limiter.replenishRate: 1
          redis-rate-limiter.burstCapacity: 100000
  - id: uri
    uri: ${app}
    predicates: [Path=/uri/**]
    filters:
      - name: RequestRateLimiter
        args: {key-resolver: "#{@byUri}"}
  - id: address
    uri: ${app}
    predicates: [Path=/address/**]
    filters:
      - name: RequestRateLimiter
        args: {key-resolver: "#{@byAddress}"}
  - id: optional
    uri: ${app}
    predicates: [Path=/optional/**]
    filters:
      - name: RequestRateLimiter
        args: {deny-empty-key: false}
  - id: slots
    uri: ${app}
    predicates: [Path=/slots/**]
    filters: [RequestRateLimiter]
