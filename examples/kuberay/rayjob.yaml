# A run on KubeRay, whose autoscaler adds and removes the pods that the fleet asks for.
# It follows KubeRay's reference. docs/reference/limits.md says what has been tested.
#
#     kubectl apply -f examples/kuberay/rayjob.yaml
#
# Build the image yourself, with Tidemill and `ray[default]` at the version that Tidemill installs. The volume holds
# your config, tasks and code, and receives the run folder. Only the head mounts it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tidemill
spec:
  entrypoint: >-
    tidemill train /project/config.toml
    --set cluster.address=auto
    --set fleet.provider=ray --set fleet.max_blocks=8 --set fleet.cpus=8 --set fleet.gpus=1
  shutdownAfterJobFinishes: true
  backoffLimit: 3 # the same command resumes the run
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no block lands here: the head is for the trainer and the store
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits: { cpu: 8, memory: 64Gi, nvidia.com/gpu: 1 }
              volumeMounts:
                - { name: project, mountPath: /project }
          volumes:
            - name: project
              persistentVolumeClaim: { claimName: YOUR_CLAIM }
    workerGroupSpecs:
      - groupName: rollouts
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits: { cpu: 8, memory: 32Gi, nvidia.com/gpu: 1 }
