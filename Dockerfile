# docker build --target cpu --tag tonic:cpu .
# docker build --target cuda --tag tonic:cuda .
# docker build --target hip --tag tonic:hip .

FROM nvidia/cuda:13.0.0-devel-ubuntu24.04 AS toolkit
FROM rocm/dev-ubuntu-22.04:6.4.3-complete AS rocm

FROM debian:12-slim AS source
WORKDIR /src
COPY . .

FROM source AS cpu-package
RUN ./dev package cpu

FROM source AS cuda-package
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH
RUN ./dev package cuda

FROM source AS hip-package
RUN apt-get update && apt-get install -y --no-install-recommends libdrm-amdgpu1 libelf1 libnuma1 libxml2
RUN --mount=from=rocm,source=/opt/rocm-6.4.3,target=/opt/rocm ./dev package hip && mkdir /rocm-libraries && \
    cd /opt/rocm/lib && cp -P libamdhip64.so* libamd_comgr.so* libhsa-runtime64.so* librocprofiler-register.so* \
      librocm-core.so* /rocm-libraries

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

# The container needs the host's /dev/kfd and /dev/dri, and the group that owns them.
FROM runtime AS hip
COPY --from=hip-package /rocm-libraries /opt/rocm/lib
RUN --mount=from=hip-package,source=/src/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends /dist/*.deb curl jq libdrm-amdgpu1 libelf1 libnuma1 && \
    rm -rf /var/lib/apt/lists/* && echo /opt/rocm/lib >/etc/ld.so.conf.d/rocm.conf && ldconfig
USER 1000:1000

FROM runtime AS cpu
RUN --mount=from=cpu-package,source=/src/dist,target=/dist \
    apt-get update && apt-get install -y --no-install-recommends /dist/*.deb curl jq && rm -rf /var/lib/apt/lists/*
USER 1000:1000
