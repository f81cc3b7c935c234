# docker build --target cpu --tag tonic:cpu .
# docker build --target cuda --tag tonic:cuda .

FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS toolkit

FROM debian:12-slim AS source
WORKDIR /src
COPY . .

FROM source AS cpu-package
RUN ./dev package cpu

FROM source AS cuda-package
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH
RUN ./dev package cuda

FROM debian:12-slim AS runtime
RUN useradd --uid 1000 --create-home --home-dir /work tonic
WORKDIR /work
ENV HF_HOME=/work/.cache/huggingface
EXPOSE 8000
ENTRYPOINT ["tonic"]
CMD ["--help"]

# The driver's library comes from the host, through NVIDIA's container toolkit.
FROM runtime AS cuda
COPY --from=toolkit /usr/local/cuda-13.0/targets/x86_64-linux/lib/libcublasLt.so.13 /usr/lib/x86_64-linux-gnu/
RUN --mount=from=cuda-package,source=/src/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends /dist/*.deb curl jq && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

FROM runtime AS cpu
RUN --mount=from=cpu-package,source=/src/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends /dist/*.deb curl jq && rm -rf /var/lib/apt/lists/*
USER 1000:1000
