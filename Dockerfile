# docker build --target operator -t blockswarm-operator .
# docker build --target server -t blockswarm-server .
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates catatonit python3 python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --no-create-home --home-dir /tmp blockswarm \
 && python3 -m venv /opt/blockswarm
ENV PATH=/opt/blockswarm/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# Each image's requirements in a file of their own, so that other edits keep the large layers cached.
FROM python AS build
WORKDIR /src
COPY pyproject.toml constraints.txt ./
RUN grep '^torch==' constraints.txt >torch.txt && python -c "\
import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('pyproject.toml').read_text())['project']; \
extras = project['optional-dependencies']; \
pathlib.Path('operator.txt').write_text('\n'.join(extras['operator'])); \
pathlib.Path('server.txt').write_text('\n'.join(project['dependencies'] + extras['server']))"
COPY README.md LICENSE ./
COPY client client
COPY operator operator
COPY server_image server_image
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM python AS operator
COPY --from=build /src/constraints.txt /src/operator.txt /opt/install/
RUN pip install -c /opt/install/constraints.txt -r /opt/install/operator.txt
COPY --from=build /wheels /opt/install/
RUN pip install --no-deps /opt/install/*.whl
USER 10001
ENTRYPOINT ["catatonit", "--", "blockswarm"]
CMD ["operator"]

# Servers and gateways. PyPI's torch brings CUDA with it, and runs on a CPU too.
FROM python AS server
# Triton and Inductor compile kernels when a server starts.
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ python3-dev \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/torch.txt /opt/install/
RUN pip install -r /opt/install/torch.txt
COPY --from=build /src/constraints.txt /src/server.txt /opt/install/
RUN pip install -c /opt/install/constraints.txt -r /opt/install/server.txt
COPY --from=build /wheels /opt/install/
RUN pip install --no-deps /opt/install/*.whl
# Where GKE mounts the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Blocks come and go in a running server, which would otherwise fragment the GPU's memory.
ENV PYTORCH_ALLOC_CONF=expandable_segments:True
# Idle OpenMP threads would spin for milliseconds, on the cores and the quota that the next batch needs.
ENV GOMP_SPINCOUNT=10000
USER 10001
# An init process passes SIGTERM on even before Python handles it, and reaps hivemind's children.
ENTRYPOINT ["catatonit", "--", "blockswarm"]
CMD ["server"]
