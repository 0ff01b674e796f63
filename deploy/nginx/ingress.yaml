# An Ingress for ingress-nginx that asks the Helm release in docs/deploy.md, installed with
#   --set ports.http=8080 --set 'args={--auth-domain=edge,--auth-entry=user=X-User-Id}'
# It needs ingress-values.yaml on the controller. Neither file has been run in a cluster.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: shop
  annotations:
    # The host is the upstream that ingress-values.yaml defines.
    nginx.ingress.kubernetes.io/auth-url: http://rategate/v1/auth/nginx
    nginx.ingress.kubernetes.io/auth-method: HEAD
    nginx.ingress.kubernetes.io/auth-proxy-set-headers: rategate-headers
spec:
  ingressClassName: nginx
  rules:
  - host: shop.example
    http:
      paths:
      - path: /
        pathType: Prefix
        backend: {service: {name: shop, port: {number: 8000}}}
---
# The controller sets X-Forwarded-For itself, and passes on the client's other headers.
apiVersion: v1
kind: ConfigMap
metadata:
  name: rategate-headers
data:
  Connection: ""
  X-Forwarded-Host: $host
  X-Forwarded-Method: $request_method
  X-Forwarded-Uri: $request_uri
