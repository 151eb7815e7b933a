apiVersion: apps/v1
kind: Deployment
metadata:
  name: aggregator
spec:
  # They share the runs, and each stands by for the other.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: runfold-aggregator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: runfold-aggregator
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      # A Service named runfold would otherwise set RUNFOLD_* variables.
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: runfold-aggregator
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: aggregator
          image: runfold
          args: [aggregate, --metrics-host, 0.0.0.0, --metrics-port, "9464"]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: redis
                  key: password
            - name: RUNFOLD_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379/0
            - name: RUNFOLD_HISTORY
              value: /history
          volumeMounts:
            - name: history
              mountPath: /history
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: history
          persistentVolumeClaim:
            claimName: history
---
# Both aggregators write it, so its storage class must be a shared file system. Where there is
# none, leave this and the mount out, and set RUNFOLD_HISTORY to an s3:// or gs:// URL.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: history
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: aggregator
spec:
  maxUnavailable: 1
  # While Redis is down neither is ready, which must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: runfold-aggregator
