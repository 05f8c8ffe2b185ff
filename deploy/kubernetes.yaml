# One GPU. Push the image and name it below, then:
#   kubectl create secret generic jaxinfer --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: jaxinfer-cache}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: jaxinfer}
spec:
  replicas: 1
  strategy: {type: Recreate} # the GPU and the volume serve one pod at a time
  selector: {matchLabels: {app: jaxinfer}}
  template:
    metadata:
      labels: {app: jaxinfer}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 45 # the pause below, --drain-seconds, and a few more
      containers:
        - name: jaxinfer
          image: REGISTRY/jaxinfer:cuda
          args:
            - serve
            - ibm-granite/granite-3.1-1b-a400m-instruct
            - --host=0.0.0.0
            - --port=8000
            - --drain-seconds=30
            - --step-timeout=120
            - --log-format=json
            - --public-metrics
          env:
            - {name: JAXINFER_API_KEY, valueFrom: {secretKeyRef: {name: jaxinfer, key: api-key}}}
          ports: [{name: http, containerPort: 8000}]
          resources: {limits: {nvidia.com/gpu: 1}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: cache, mountPath: /cache}]
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # until the Service has stopped sending requests
          # /health answers 503 while the model downloads and compiles. This allows half an hour.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, failureThreshold: 180}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: jaxinfer-cache}}
---
apiVersion: v1
kind: Service
metadata: {name: jaxinfer}
spec:
  selector: {app: jaxinfer}
  ports: [{name: http, port: 80, targetPort: http}]
