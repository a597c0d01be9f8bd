# Serves the versions in the folder taxi of the volume claim "models", which Pusher also mounts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: taxi-serving
spec:
  replicas: 2
  selector:
    matchLabels:
      app: taxi-serving
  template:
    metadata:
      labels:
        app: taxi-serving
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      containers:
        - name: serving
          image: tensorflow/serving:2.20.0
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_config_file=/models/taxi/models.config
            - --model_config_file_poll_wait_seconds=1
            - --allow_version_labels_for_unavailable_models=true
            - --max_num_load_retries=0
            - --monitoring_config_file=/config/monitoring.config
          ports:
            - name: grpc
              containerPort: 8500
            - name: rest
              containerPort: 8501
          # The ports open once the first load has ended.
          startupProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 5
            failureThreshold: 120
          # The status URL would answer 200 for a version that has failed, too.
          readinessProbe:
            httpGet:
              path: /v1/models/taxi/labels/stable/metadata
              port: rest
            periodSeconds: 5
          livenessProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 10
          # Leave room for four versions: stable, its copy, a canary and one that is loading.
          resources:
            requests:
              cpu: "2"
              memory: 1Gi
            limits:
              memory: 2Gi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: config
              mountPath: /config
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: models
        - name: config
          configMap:
            name: taxi-serving
---
apiVersion: v1
kind: Service
metadata:
  name: taxi-serving
spec:
  selector:
    app: taxi-serving
  ports:
    - name: grpc
      port: 8500
      targetPort: grpc
    - name: rest
      port: 8501
      targetPort: rest
