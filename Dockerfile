# See "Docker" in docs/platforms.md.
FROM python:3.14-slim-trixie

# The engine is fetched at the first start, when the GPU can be seen. The compiler is for when no archive can be had.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ make libgomp1 libvulkan1 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home --home-dir /data pannier

RUN --mount=type=bind,target=/source pip install --no-cache-dir /source

USER 1000
WORKDIR /data
VOLUME /data
# The server refuses this address unless it is given a key, or PANNIER_ALLOW_UNAUTHENTICATED=1.
ENV OLLAMA_HOST=0.0.0.0:11434 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 11434
ENTRYPOINT ["pannier"]
CMD ["serve"]
