# From the repository's root: docker build -f runners/a100/Dockerfile -t tolbot-runner:a100 .
FROM ghcr.io/actions/actions-runner:2.338.2

USER 0
# Triton and Inductor compile at run time, so they need a compiler and Python's headers.
# The base image gives its user sudo, which a job must not have.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* /etc/sudoers /etc/sudoers.d \
    && install --directory --owner=runner /opt/venv /opt/doctor

# Jobs install their own packages into this environment, and it is thrown away with the container.
USER 1001
ENV PATH=/opt/venv/bin:$PATH
# torch's wheel brings the CUDA libraries. The driver and nvidia-smi come from the host.
# PyPI's is built for CUDA 13.0, which needs driver 580 or newer. For drivers from 525 on, take the CUDA 12.6 build:
#   --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
# torch 2.14 is the last release to have one.
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX=https://pypi.org/simple
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir --index-url "${TORCH_INDEX}" "torch==${TORCH_VERSION}" \
    && pip install --no-cache-dir numpy==2.4.6

# A copy for `tolbot doctor` alone. Each workflow installs the version that it pins.
COPY pyproject.toml README.md /opt/tolbot-source/
COPY bot /opt/tolbot-source/bot
RUN pip install --no-cache-dir --target /opt/doctor /opt/tolbot-source
COPY --chmod=755 runners/image/ /opt/runner/

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    ACTIONS_RUNNER_HOOK_JOB_STARTED=/opt/runner/job-started.sh \
    RUNNER_DEVICE=cuda \
    RUNNER_CHIP=a100
WORKDIR /home/runner
ENTRYPOINT ["/opt/runner/start.sh"]
CMD ["/home/runner/run.sh"]
