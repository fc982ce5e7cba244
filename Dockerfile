# docker build -t facetrail .    (for a driver older than CUDA 13, add --build-arg CUDA=12)
# docker run --rm --gpus all --user "$(id -u):$(id -g)" -v "$PWD:/data" facetrail run videos/ -o out/
# The base has no CUDA of its own: the extra brings one, which torch and CuPy share.
FROM python:3.14-slim
ARG CUDA=13

WORKDIR /src
COPY . .
RUN pip install --no-cache-dir ".[cuda${CUDA},train]"

# The container toolkit mounts NVDEC's library only if `video` is asked for.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
RUN useradd --create-home facetrail && install --directory --owner facetrail /data
USER facetrail
# Compiled kernels are cached where any --user can write.
ENV NUMBA_CACHE_DIR=/tmp/numba CUPY_CACHE_DIR=/tmp/cupy
WORKDIR /data
ENTRYPOINT ["facetrail"]
CMD ["--help"]
