# Values for Actions Runner Controller's gha-runner-scale-set chart. Each pod runs one job.
githubConfigUrl: https://github.com/OWNER/REPOSITORY
# The name of a Kubernetes secret. The controller reads it; no runner pod mounts it.
githubConfigSecret: tolbot-runners
runnerScaleSetName: a100
scaleSetLabels: [self-hosted]
minRunners: 0
maxRunners: 4

template:
  metadata:
    labels:
      tolbot-runner: a100
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 1001
      seccompProfile:
        type: RuntimeDefault
    # As `kubectl get nodes -L nvidia.com/gpu.product` spells it.
    nodeSelector:
      nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    containers:
      - name: runner
        image: REGISTRY/tolbot-runner:a100
        command: [/opt/runner/start.sh, /home/runner/run.sh]
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
        resources:
          requests:
            cpu: "8"
          limits:
            memory: 64Gi
            # A MIG slice has a name of its own, such as nvidia.com/mig-3g.20gb.
            # Tests that need two GPUs skip unless this is 2.
            nvidia.com/gpu: 1
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 8Gi}
