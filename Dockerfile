FROM debian:bookworm-slim

# Debian drops superseded versions from its archive, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 1000 mpirl
ENV PATH=/opt/venv/bin:$PATH

# PyPI's torch brings gigabytes of CUDA libraries. In a layer of its own, it outlasts code changes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /opt/mpirl
COPY constraints.txt .
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

# The compiler builds the kernels, and leaves again within the same layer.
COPY . .
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libpython3-dev \
    && pip install --no-cache-dir --constraint constraints.txt ".[mpich]" \
    && apt-get purge --yes --auto-remove gcc libc6-dev libpython3-dev \
    && rm -rf build /var/lib/apt/lists/*

# Under Apptainer each rank has its own user namespace, and may not read another's memory.
ENV MPIR_CVAR_CH4_CMA_ENABLE=0 UCX_POSIX_USE_PROC_LINK=n
USER 1000
WORKDIR /home/mpirl
CMD ["mpirun", "-np", "2", "python", "-m", "mpirl.run"]
