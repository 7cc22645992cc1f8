# From the repository's root:
#   docker build -f deploy/Dockerfile -t hf2q .
#   docker build -f deploy/Dockerfile -t hf2q-router --target router .

FROM python:3.12-slim-bookworm AS router
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["vllm-router"]
CMD ["--host", "0.0.0.0", "--port", "8080", "--policy", "cache_aware"]

FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
# The Vulkan loader and EGL find the driver that a GPU's container runtime mounts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libegl1 libvulkan1 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /models
COPY --from=build /usr/local/bin/hf2q /usr/local/bin/hf2q
# Downloads and converted models both go under this folder.
ENV XDG_CACHE_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility
USER 10001:10001
VOLUME /models
EXPOSE 8080
ENTRYPOINT ["hf2q"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
