# docker build -t hvdtrain .                               for NVIDIA GPUs, V100 and newer
# docker build -t hvdtrain --build-arg VARIANT=efa .       the same, with AWS's network for several p4d or p5 hosts
# docker build -t hvdtrain --build-arg VARIANT=cpu .
ARG VARIANT=gpu
ARG BASE=debian:bookworm-slim
# Only its compiler is used. CUDA 13 has dropped the V100. The libraries are pinned in constraints.txt.
ARG CUDA_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu22.04

FROM ${BASE} AS system
# The package makes host keys, which everyone who can pull the image would have. Each job brings its own.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates ibverbs-providers openmpi-bin openssh-client openssh-server python3 \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*

FROM system AS tools-cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libopenmpi-dev make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM ${CUDA_IMAGE} AS cuda

FROM tools-cpu AS tools-gpu
COPY --from=cuda /usr/local/cuda-12.9 /usr/local/cuda-12.9

FROM tools-gpu AS tools-efa

FROM tools-${VARIANT} AS build
ARG VARIANT
# More Python packages, such as sagemaker-training for SageMaker's script mode.
ARG EXTRA_PACKAGES=""
COPY . /source
# The cache keeps downloads and Horovod's wheel, so that a change to the source compiles nothing.
RUN --mount=type=cache,target=/root/.cache \
    export PIP_CONSTRAINT=/source/constraints.txt \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install '/source[all]' ${EXTRA_PACKAGES} \
    && /opt/venv/bin/hvdtrain setup "$([ "${VARIANT}" = cpu ] && echo --cpu || echo --gpu)"

FROM system AS runtime-cpu

FROM system AS runtime-gpu

FROM system AS runtime-efa
ARG EFA_VERSION=1.49.0
ARG EFA_INSTALLER=https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_VERSION}.tar.gz
# The host has the kernel's part, and Horovod is built for Debian's MPI. AWS's plugin for NCCL opens libcudart.so by that
# name, which CUDA's wheel does not have.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl \
    && mkdir /tmp/efa && cd /tmp/efa \
    && curl --fail --silent --show-error --location --output installer.tar.gz "${EFA_INSTALLER}" \
    && tar -xzf installer.tar.gz --strip-components=1 \
    && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify \
    && ls /opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so \
    && python=$(python3 -c 'import sys; print("python%d.%d" % sys.version_info[:2])') \
    && ln -s "/opt/venv/lib/$python/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12" /opt/amazon/efa/lib/libcudart.so \
    && rm -rf /tmp/efa /var/lib/apt/lists/*
# AWS's libfabric must come before Debian's, which Open MPI brings and which cannot reach a GPU's memory.
ENV LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib \
    NCCL_NET_PLUGIN=ofi

FROM runtime-${VARIANT}
COPY --from=build /opt/venv /opt/venv
COPY launch/entrypoint.sh /usr/local/bin/hvdtrain-entrypoint
COPY launch/ssh_config /etc/ssh/ssh_config.d/hvdtrain.conf
# Open MPI's single-copy transfers need ptrace, which containers lack.
# GKE mounts the driver in /usr/local/nvidia, and sets no path to it.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1 \
    OMPI_MCA_btl_vader_single_copy_mechanism=none \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/ml
ENTRYPOINT ["hvdtrain-entrypoint"]
