apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-engine
spec:
  replicas: 2
  progressDeadlineSeconds: 3600 # a download and a load
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # needs no spare GPU
  selector:
    matchLabels: {app: headrace-engine}
  template:
    metadata:
      labels: {app: headrace-engine}
    spec:
      terminationGracePeriodSeconds: 45 # drain_timeout and 15 s
      automountServiceAccountToken: false
      enableServiceLinks: false # They would be variables named HEADRACE_*, like the settings.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: engine
          image: headrace:cuda
          args: [engine, --probes, "0.0.0.0:8001"]
          envFrom:
            - configMapRef: {name: headrace}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: headrace, key: redis-password}}
            - name: HEADRACE_BRIDGE
              value: redis://:$(REDIS_PASSWORD)@headrace-redis:6379
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: headrace, key: hf-token, optional: true}}
          ports:
            - {name: probes, containerPort: 8001}
          # /live answers during a load, so this sets no limit on it. An engine that cannot load exits by itself.
          startupProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 2
            failureThreshold: 60
          # Paces a rollout. Work is claimed from Redis, not routed.
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          # Only a frozen engine fails this: it replaces its own workers, and waits for Redis.
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}} # With a shared volume instead, a new pod need not download the model.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}} # for NCCL
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace-engine}
