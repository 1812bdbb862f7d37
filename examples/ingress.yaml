# A swarm at https://llm.example.com, with TLS all the way to its gateways. Both Secrets are of the type
# kubernetes.io/tls. The annotations are ingress-nginx's; another controller needs the same settings under its own names.
apiVersion: blockswarm.io/v1alpha1
kind: ModelSwarm
metadata:
  name: smol
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  servers: {replicas: 2, device: cpu}
  gateway:
    tlsSecretName: smol-certificate # for smol.NAMESPACE.svc; without it, also drop backend-protocol below
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: smol
  annotations:
    nginx.ingress.kubernetes.io/backend-protocol: HTTPS
    nginx.ingress.kubernetes.io/proxy-body-size: 256m # a request may carry an adapter
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600" # an answer that is not streamed is silent until it ends
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [llm.example.com], secretName: llm-certificate}
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /v1 # leaves out the dashboard and /metrics, which needs no token
            pathType: Prefix
            backend:
              service: {name: smol, port: {number: 8000}}
