# All that the kubernetes launcher and a push to KServe need, in the namespace that you apply this to.
# It is for whoever submits. The training Pods need no rights, and get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tfx-convoy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: tfx-convoy
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, delete]
  # Only with tfjob = true.
  - apiGroups: [kubeflow.org]
    resources: [tfjobs]
    verbs: [create, get, delete]
  # Only with a runtime.
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [create, get, delete]
  # Only for a push to KServe.
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [create, get, patch]
  # The patch makes the job their owner, so that they are deleted with it.
  - apiGroups: [""]
    resources: [services]
    verbs: [create, patch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create, patch]
  # To say why a job waits, or has failed.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
  # To take a Pod that was preempted, or whose node is dead, out of its Job, which replaces it then.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: tfx-convoy
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: tfx-convoy
subjects:
  - kind: ServiceAccount
    name: tfx-convoy
