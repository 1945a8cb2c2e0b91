# NOT RUN ON A CLUSTER. The detection of Kubernetes is tested with stand-in variables only.
#
# Two pods with eight GPUs each. A pod's rank is its JOB_COMPLETION_INDEX. When one pod goes, the other stops
# too; both are replaced, and the same command goes on in --out.
apiVersion: v1
kind: Service
metadata:
  name: bert
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: bert
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bert
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore # Stopped with a checkpoint, which is no failure.
        onExitCodes: { operator: In, values: [75] }
      - action: FailJob # Bad input, which trying again does not repair.
        onExitCodes: { operator: In, values: [2] }
  template:
    spec:
      subdomain: bert
      restartPolicy: Never
      terminationGracePeriodSeconds: 180
      containers:
        - name: train
          image: YOUR-IMAGE # With meshloom[cuda,s3] installed.
          command: [meshloom, train, bert-pretrain]
          args: [--size, large, --data, "s3://BUCKET/store", --out, "s3://BUCKET/run", --mesh, "data=2,fsdp=8"]
          env:
            - { name: JAX_COORDINATOR_ADDRESS, value: "bert-0.bert:8476" }
            - { name: JAX_NUM_PROCESSES, value: "2" }
          resources:
            limits:
              nvidia.com/gpu: 8
