# From the checkout's root:
#   docker build -f infra/Dockerfile --target cpu -t tfx-convoy:cpu .
# Targets: cpu, gpu, jax and tpu for training nodes; tfx, tfx-gpu and tfx-tpu for pipelines and
# run_fns; beam for the workers of a remote Beam runner.
# BASE needs Python 3.11 to 3.13 with pip, and for tfx glibc 2.39.
ARG BASE=python:3.11-slim-trixie
FROM $BASE AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --create-home --uid 1000 convoy
COPY pyproject.toml README.md requirements.txt /source/
COPY src /source/src
RUN pip install --constraint /source/requirements.txt "/source[s3,gcs]"
WORKDIR /home/convoy

FROM base AS gpu
RUN pip install --constraint /source/requirements.txt "tensorflow[and-cuda]"
# Where Vertex AI and GKE mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS jax
RUN pip install --constraint /source/requirements.txt jax
USER 1000

FROM jax AS tpu
USER 0
# JAX drives the TPU, since tensorflow-tpu ends at 2.20. The locked JAX pins its own libtpu.
RUN pip install --constraint /source/requirements.txt "jax[tpu]"
USER 1000

FROM base AS tfx
# The lock is complete, and overrides one pin, so it must not be resolved again.
RUN pip install --no-deps --requirement /source/requirements.txt
USER 1000

FROM tfx AS tfx-gpu
USER 0
# Only the extra's own packages, since the lock must not be resolved again.
RUN python -c "import importlib.metadata as m; \
print(*(r.split(';')[0] for r in m.requires('tensorflow') if 'and-cuda' in r), sep=chr(10))" \
    > /source/cuda.txt && pip install --requirement /source/cuda.txt
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM tfx AS tfx-tpu
USER 0
# The locked JAX pins its own libtpu, and the rest of the lock must not be resolved again.
RUN python -c "import importlib.metadata as m; \
print(*(r.split(';')[0] for r in m.requires('jax') if r.endswith('\"tpu\"')), sep=chr(10))" \
    | grep libtpu > /source/tpu.txt && pip install --no-deps --requirement /source/tpu.txt
USER 1000

FROM tfx AS beam
# A runner starts this program, whose release must be that of the locked Beam.
COPY --from=apache/beam_python3.11_sdk:2.78.0 /opt/apache/beam /opt/apache/beam
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1
ENTRYPOINT ["/opt/apache/beam/boot"]
# As in Beam's own image, since the program installs a job's wheels when it starts.
USER 0

FROM base AS cpu
USER 1000
