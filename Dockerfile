# docker build -t siamfast .                              for NVIDIA GPUs, with driver 580 or newer
# docker build -t siamfast:cuda12 --build-arg CUDA=12 .   for older drivers, and GPUs before Turing
# docker build -t siamfast:cpu --build-arg VARIANT=cpu .  for CPUs, with no torch
# Add --build-arg CPU_EXTRA=server to the last one for custom weights, which torch must compile.

# Any Debian base with Python 3.14. Torch's wheels include their own CUDA libraries.
ARG BASE_IMAGE=python:3.14-slim-trixie
ARG VARIANT=cuda

FROM ${BASE_IMAGE} AS build
ARG VARIANT
ARG CUDA=13
ARG CPU_EXTRA=cpu
# uv.lock has PyPI's torch, which on Linux is the CUDA 13 build. These indexes have the others.
ARG CUDA_12_TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cu126"
ARG CPU_TORCH_SOURCE="--index-url https://download.pytorch.org/whl/cpu"
# PyTorch's last release series with CUDA 12.6 wheels.
ARG CUDA_12_TORCH="torch==2.14.*"
ENV PATH=/opt/uv/bin:$PATH VIRTUAL_ENV=/opt/siamfast \
    UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src

# The dependencies come first, so that a change of code does not download them again. Behind a proxy
# that inspects TLS, add `--secret id=ca,src=BUNDLE`.
COPY .python-version pyproject.toml uv.lock ./
RUN --mount=type=secret,id=ca set -ef; \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca SSL_CERT_FILE=/run/secrets/ca; fi; \
    python3 -m venv /opt/uv; \
    /opt/uv/bin/pip install --no-cache-dir "uv>=0.14.1"; \
    uv venv /opt/siamfast; \
    export_lock="uv export --frozen --no-dev --no-emit-project"; extra=server; torch=; \
    case "$VARIANT:$CUDA:$CPU_EXTRA" in \
        cpu:*:cpu) extra=cpu ;; \
        cpu:*:server) source="$CPU_TORCH_SOURCE"; \
            torch=$($export_lock --extra server | grep -o '^torch==[0-9.]*') ;; \
        cuda:12:*) source="$CUDA_12_TORCH_SOURCE"; torch="$CUDA_12_TORCH" ;; \
        cuda:13:*) ;; \
        *) echo "VARIANT must be cuda or cpu, CUDA 12 or 13, and CPU_EXTRA cpu or server" >&2; exit 1 ;; \
    esac; \
    $export_lock --extra $extra ${torch:+--prune torch} > requirements.txt; \
    uv pip install --no-deps --requirements requirements.txt; \
    if [ -n "$torch" ]; then uv pip install $source "$torch"; fi

COPY . .
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export SSL_CERT_FILE=/run/secrets/ca; fi; \
    uv pip install --no-deps .

FROM ${BASE_IMAGE}
ARG VARIANT
COPY --from=build /opt/siamfast /opt/siamfast
# On this address the server starts only with SIAMFAST_TOKEN, mutual TLS or --insecure.
ENV PATH=/opt/siamfast/bin:$PATH \
    SIAMFAST_DEVICE=$VARIANT \
    SIAMFAST_LISTEN=0.0.0.0:50051 \
    SIAMFAST_METRICS_LISTEN=0.0.0.0:9090 \
    HOME=/tmp
# The capability `video` mounts NVDEC's library. GKE mounts the driver in /usr/local/nvidia, and
# does not add it to the loader's search path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin siamfast
USER 10001
EXPOSE 50051 9090
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-m", "siamfast_server.observability.probe"]
ENTRYPOINT ["siamfast"]
CMD ["serve"]
