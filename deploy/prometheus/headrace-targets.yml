# Gateways that share a Redis give the same figures, so one of them, or their load balancer, is enough.
- targets: ["127.0.0.1:8000"]
