# docs/guide/deploying.md says how to build and run this image.
FROM python:3.11-slim AS build

# The index of a smaller build of torch, such as the one for CPUs on PyTorch's install page.
ARG TORCH_INDEX_URL=""
# Extras to install, with commas between them, such as "mcp".
ARG EXTRAS=""

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PATH=/opt/duplex/bin:$PATH
WORKDIR /src
COPY constraints.txt .
RUN python -m venv /opt/duplex \
    && pip install --no-deps torch ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"}
COPY . .
# vLLM needs older releases of several packages than those that are pinned.
RUN case "$EXTRAS" in *vllm*) unset PIP_CONSTRAINT ;; esac; pip install ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim

# On a GPU, Triton compiles the kernels of vLLM and of the 8-bit KV ring as a stage starts.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home --home-dir /var/lib/duplex duplex \
    && install -d -o duplex -g duplex /models
COPY --from=build /opt/duplex /opt/duplex
ENV PATH=/opt/duplex/bin:$PATH HF_HOME=/models
USER 10001
WORKDIR /var/lib/duplex
VOLUME ["/models", "/var/lib/duplex"]
EXPOSE 8998

# The first start downloads the models.
HEALTHCHECK --start-period=15m --timeout=10s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8998/health', trust_env=False).raise_for_status()"]
ENTRYPOINT ["duplex"]
CMD ["serve", "--host", "0.0.0.0"]
