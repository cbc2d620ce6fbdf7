# A Kubernetes job that saves when its pod is pre-empted, and resumes in the next one.
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  podFailurePolicy:
    rules:
      - action: Ignore  # a pre-emption does not count against backoffLimit
        onExitCodes: {operator: In, values: [75]}
  podReplacementPolicy: Failed  # the old pod must leave output_dir first
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 150  # more than HVTRAIN_GRACE_SECONDS
      containers:
        - name: train
          image: hvtrain:cuda
          # No shell, because only the first process is signalled.
          command: [hvtrain, restart, /storage/a, --, horovodrun, -np, "4", python, train.py]
          volumeMounts: [{name: storage, mountPath: /storage}]
      volumes: [{name: storage, persistentVolumeClaim: {claimName: runs}}]
