# Two replicas behind vllm-router. Push both images of the Dockerfile, and name them here.
# Neither takes a key, so only the router may reach the replicas, and only this cluster the router.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hf2q-models
spec:
  # The replicas share it, and convert a model once between them. It must support file locks.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hf2q
spec:
  # Each replica keeps its name, which the router's list has.
  serviceName: hf2q-replicas
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: hf2q}
  template:
    metadata:
      labels: {app: hf2q}
    spec:
      automountServiceAccountToken: false
      # Longer than --drain-timeout, so that running requests finish.
      terminationGracePeriodSeconds: 130
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: hf2q
          image: hf2q
          args:
            - serve
            - HuggingFaceTB/SmolLM2-1.7B-Instruct:q4_k_m
            - --host=0.0.0.0
            - --allow-unauthenticated
            - --memory=6GB
            - --drain-timeout=120
          ports:
            - {name: http, containerPort: 8080}
          # The thread count follows the limit.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # The first start downloads and converts, and may take an hour.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # It fails only when a model has stopped and could not be started again.
          livenessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: hf2q-models}
---
apiVersion: v1
kind: Service
metadata:
  name: hf2q-replicas
spec:
  clusterIP: None
  selector: {app: hf2q}
  ports:
    - {name: http, port: 8080}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hf2q-replicas
spec:
  podSelector:
    matchLabels: {app: hf2q}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: hf2q-router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hf2q-router
spec:
  # It remembers in its own memory which replica has which prompt.
  replicas: 1
  selector:
    matchLabels: {app: hf2q-router}
  template:
    metadata:
      labels: {app: hf2q-router}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      containers:
        - name: router
          image: hf2q-router
          args:
            - --host=0.0.0.0
            - --port=8080
            - --policy=cache_aware
            - --cache-threshold=0.6
            - --health-check-endpoint=/readyz
            - --health-check-interval-secs=5
            - --worker-startup-timeout-secs=3600
            - --worker-urls
            - http://hf2q-0.hf2q-replicas:8080
            - http://hf2q-1.hf2q-replicas:8080
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          readinessProbe:
            httpGet: {path: /health, port: http}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: hf2q
spec:
  selector: {app: hf2q-router}
  ports:
    - {name: http, port: 8080}
