# Values for Actions Runner Controller's gha-runner-scale-set chart. Each pod runs one job.
githubConfigUrl: https://github.com/OWNER/REPOSITORY
# The name of a Kubernetes secret. The controller reads it; no runner pod mounts it.
githubConfigSecret: tolbot-runners
runnerScaleSetName: ascend-910b
scaleSetLabels: [self-hosted]
minRunners: 0
maxRunners: 4

template:
  metadata:
    labels:
      tolbot-runner: ascend-910b
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      runAsNonRoot: true
      runAsUser: 1001
      seccompProfile:
        type: RuntimeDefault
      # The group that owns the devices: `stat -c %g /dev/davinci_manager` on a node.
      supplementalGroups: [1000]
    containers:
      - name: runner
        image: REGISTRY/tolbot-runner:ascend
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
            # The name depends on the device plugin: see `kubectl describe node`.
            # Tests that need two NPUs skip unless this is 2.
            huawei.com/Ascend910: 1
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
          - {name: dcmi, mountPath: /usr/local/dcmi, readOnly: true}
          - {name: npu-smi, mountPath: /usr/local/bin/npu-smi, readOnly: true}
          - {name: install-info, mountPath: /etc/ascend_install.info, readOnly: true}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: 8Gi}
      - name: driver
        hostPath: {path: /usr/local/Ascend/driver, type: Directory}
      - name: dcmi
        hostPath: {path: /usr/local/dcmi, type: Directory}
      - name: npu-smi
        hostPath: {path: /usr/local/bin/npu-smi, type: File}
      - name: install-info
        hostPath: {path: /etc/ascend_install.info, type: File}
