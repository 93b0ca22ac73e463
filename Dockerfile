# docker build -t hvdtrain .                               for NVIDIA GPUs, V100 and newer
# docker build -t hvdtrain --build-arg VARIANT=cpu .
ARG VARIANT=gpu
ARG BASE=debian:bookworm-slim
# Only its compiler is used. CUDA 13 has dropped the V100. The libraries are pinned in constraints.txt.
ARG CUDA_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu22.04

FROM ${BASE} AS system
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates openmpi-bin openssh-client python3 \
    && rm -rf /var/lib/apt/lists/*

FROM system AS tools-cpu
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libopenmpi-dev make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM ${CUDA_IMAGE} AS cuda

FROM tools-cpu AS tools-gpu
COPY --from=cuda /usr/local/cuda-12.9 /usr/local/cuda-12.9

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
    && /opt/venv/bin/hvdtrain setup --${VARIANT}

FROM system
COPY --from=build /opt/venv /opt/venv
COPY launch/entrypoint.sh /usr/local/bin/hvdtrain-entrypoint
# Open MPI's single-copy transfers need ptrace, which containers lack.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    PYTHONUNBUFFERED=1 \
    OMPI_MCA_btl_vader_single_copy_mechanism=none \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /opt/ml
ENTRYPOINT ["hvdtrain-entrypoint"]
