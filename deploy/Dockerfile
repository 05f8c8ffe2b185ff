# From the root of a clone:
#   docker build -f deploy/Dockerfile --target cuda -t jaxinfer:cuda .
#   docker build -f deploy/Dockerfile --target tpu -t jaxinfer:tpu .
FROM python:3.12-slim AS base
RUN useradd --uid 1000 --create-home jaxinfer && install -d -o jaxinfer -g jaxinfer /cache
# Models, compiled programs, tuned tiles, and the server's files and batches.
ENV XDG_CACHE_HOME=/cache XDG_DATA_HOME=/cache/data HF_HOME=/cache/huggingface PYTHONUNBUFFERED=1
VOLUME /cache
EXPOSE 8000
COPY . /source
ENTRYPOINT ["jaxinfer"]
CMD ["--help"]

# CUDA comes as wheels, and the driver from the host. For a driver before 580: --build-arg CUDA=cuda12.
FROM base AS cuda
ARG CUDA=cuda
RUN pip install --no-cache-dir "/source[$CUDA]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

FROM base AS tpu
RUN pip install --no-cache-dir "/source[tpu]"
USER 1000:1000
