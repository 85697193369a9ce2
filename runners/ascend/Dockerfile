# From the repository's root: docker build -f runners/ascend/Dockerfile -t tolbot-runner:ascend .
# CANN, torch, torch_npu and triton-ascend must be a set from torch_npu's installation guide, which offers a compiler
# for no torch after 2.9. The tag names the chip family.
ARG CANN_TAG=9.0.0-910b-ubuntu22.04-py3.11

FROM ghcr.io/actions/actions-runner:2.338.2 AS runner

FROM quay.io/ascend/cann:${CANN_TAG}

# The runner needs ICU and Kerberos. Inductor needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates g++ git libgssapi-krb5-2 libicu70 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1001 runner \
    && install --directory --owner=runner /opt/venv /opt/doctor
COPY --from=runner --chown=runner:runner /home/runner /home/runner

# Jobs install their own packages into this environment, and it is thrown away with the container.
USER 1001
ENV PATH=/opt/venv/bin:$PATH
ARG TORCH_VERSION=2.9.0
ARG TORCH_NPU_VERSION=2.9.0.post2
ARG TRITON_ASCEND_VERSION=3.2.1
# torch_npu extends the CPU build of torch. CANN's own Python packages come from the base image.
RUN python3 -m venv --system-site-packages /opt/venv \
    && pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch==${TORCH_VERSION}" \
    && pip install --no-cache-dir "torch-npu==${TORCH_NPU_VERSION}" "numpy>=1.26,<2" "pyyaml>=6" \
    && release="https://gitcode.com/Ascend/triton-ascend/releases/download/v${TRITON_ASCEND_VERSION}" \
    && python="$(python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')" \
    && platform="manylinux_2_27_$(uname -m).manylinux_2_28_$(uname -m)" \
    && pip install --no-cache-dir "${release}/triton_ascend-${TRITON_ASCEND_VERSION}-${python}-${python}-${platform}.whl"

# A copy for `tolbot doctor` alone. Each workflow installs the version that it pins.
COPY pyproject.toml README.md /opt/tolbot-source/
COPY bot /opt/tolbot-source/bot
RUN pip install --no-cache-dir --target /opt/doctor /opt/tolbot-source
COPY --chmod=755 runners/image/ runners/ascend/set-env.sh /opt/runner/

ENV RUNNER_MANUALLY_TRAP_SIG=1 \
    ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT=1 \
    ACTIONS_RUNNER_HOOK_JOB_STARTED=/opt/runner/job-started.sh \
    RUNNER_SETUP=/opt/runner/set-env.sh \
    RUNNER_DEVICE=npu \
    RUNNER_CHIP=ascend910b*
WORKDIR /home/runner
ENTRYPOINT ["/opt/runner/start.sh"]
CMD ["/home/runner/run.sh"]
