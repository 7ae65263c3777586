apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: headrace-redis
spec:
  serviceName: headrace-redis
  replicas: 1
  selector:
    matchLabels: {app: headrace-redis}
  template:
    metadata:
      labels: {app: headrace-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2-alpine
          args:
            - redis-server
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --maxmemory
            - 2gb # half the limit, since rewriting its log forks it
            - --maxmemory-policy
            - noeviction
            - --requirepass
            - $(REDISCLI_AUTH)
          env:
            - name: REDISCLI_AUTH
              valueFrom: {secretKeyRef: {name: headrace, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
            failureThreshold: 30
          # It listens while it reads its log, but says PONG only afterwards.
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 10Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-redis
spec:
  selector: {app: headrace-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
