# The pods also need the secret `headrace`, with api-keys, redis-password and, for a gated model, hf-token.
apiVersion: v1
kind: ConfigMap
metadata:
  name: headrace
data:
  HEADRACE_MODEL: HuggingFaceTB/SmolLM2-360M-Instruct
  HEADRACE_DEVICE: cuda
  HEADRACE_DRAIN_TIMEOUT: "30" # terminationGracePeriodSeconds follows from this
  HEADRACE_LOG_FORMAT: json
