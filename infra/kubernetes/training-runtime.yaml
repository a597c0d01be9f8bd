# For Kubeflow Trainer 2.3 or later: kubectl apply -f this file, and give --set runtime=tfx-convoy.
# The launcher's TrainJob brings the image, the command, the nodes and their volumes.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: tfx-convoy
  labels:
    trainer.kubeflow.org/framework: tensorflow
spec:
  # With no framework's policy, since the nodes find each other through the run directory.
  mlPolicy:
    numNodes: 1
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
              # Only for agents that crash. Workers are restarted inside their Pods.
              backoffLimitPerIndex: 10
              maxFailedIndexes: 0
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  # A node that was told to stop asks to be replaced.
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [143]}
                  # Another try would end the same way.
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2, 66]}
              template:
                spec:
                  restartPolicy: Never
                  automountServiceAccountToken: false
                  containers:
                    - name: node
                      image: set-by-the-train-job
                      terminationMessagePolicy: FallbackToLogsOnError
