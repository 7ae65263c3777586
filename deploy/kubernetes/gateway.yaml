apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: headrace-gateway}
  template:
    metadata:
      labels: {app: headrace-gateway}
    spec:
      terminationGracePeriodSeconds: 50 # preStop, drain_timeout and 15 s
      automountServiceAccountToken: false
      enableServiceLinks: false # They would be variables named HEADRACE_*, like the settings.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: headrace:gateway
          envFrom:
            - configMapRef: {name: headrace}
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: headrace, key: redis-password}}
            - name: HEADRACE_BRIDGE
              value: redis://:$(REDIS_PASSWORD)@headrace-redis:6379
            - name: HEADRACE_API_KEYS
              valueFrom: {secretKeyRef: {name: headrace, key: api-keys}}
          ports:
            - {name: http, containerPort: 8000}
          # Not /health: without an engine, a gateway still holds open streams, takes jobs and names the cause.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A minute: gunicorn replaces a stuck worker by itself after 30 s.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # gunicorn stops accepting at SIGTERM, so the Service must have dropped this pod by then.
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector: {app: headrace-gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace-gateway}
