# Four workers, one GPU each, for Kubernetes 1.28 or newer. docs/workers.md has the commands.
apiVersion: v1
kind: Service
metadata:
  name: zch
spec:
  # Headless: a client talks to every worker by name, and must never be balanced between them.
  clusterIP: None
  # Clients wait for a loading worker themselves; a name that is missing would be cached.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: zch
  ports:
    - {name: grpc, port: 50051}
    - {name: metrics, port: 9090}
---
# One volume for all: the trainer saves to it, and each worker reads its own buckets at start-up.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: zch-checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zch
spec:
  serviceName: zch
  replicas: 4  # Keep ZCH_WORLD_SIZE equal to it.
  podManagementPolicy: Parallel
  # A rolling update would empty the workers one by one under a running trainer.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app.kubernetes.io/name: zch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zch
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      # A Service named zch-metrics, say, would inject ZCH_METRICS_PORT=tcp://10.0.0.1:9090.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: registry.example/zch:cuda  # Where you pushed it.
          env:
            - name: ZCH_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - {name: ZCH_WORLD_SIZE, value: "4"}
            - {name: ZCH_PORT, value: "50051"}
            - {name: ZCH_METRICS_PORT, value: "9090"}
            # For the probes, which do not speak TLS.
            - {name: ZCH_HEALTH_PORT, value: "8081"}
            - {name: ZCH_TOKEN_FILE, value: /secrets/token}
            # Optional, because the first start has no checkpoint.
            - name: ZCH_CHECKPOINT
              valueFrom:
                configMapKeyRef: {name: zch, key: checkpoint, optional: true}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
            - {name: health, containerPort: 8081}
          # "liveness" is SERVING from the start, so a long load is never killed.
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # The unnamed service is SERVING once the checkpoint is loaded.
          readinessProbe:
            grpc: {port: 8081}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because without ZCH_JOURNAL a restart loses the shard.
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            - {name: token, mountPath: /secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: zch-checkpoints}
        - name: token
          secret: {secretName: zch-token}
        - name: tmp
          emptyDir: {}
