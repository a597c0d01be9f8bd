# kubectl apply -k serving
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: taxi-serving
    files:
      - config/monitoring.config
