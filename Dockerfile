# docker build --target api .
# docker build --target worker --build-arg TENSORRT=tensorrt .
# docker build --target worker --build-arg TENSORRT=tensorrt-cu12 --build-arg TENSORRT_VERSION=10.9 .
# docker build --target worker --build-arg EXTRAS="executorch dlc" .

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY app app
COPY migrations migrations
COPY modelkiln modelkiln
COPY workers workers
RUN python -m pip wheel --no-deps --wheel-dir /wheels .

# The dependencies come before the code, so that a change of code does not fetch torch again.
FROM base AS venv
WORKDIR /src
COPY pyproject.toml constraints.txt scripts/requirements.py ./
RUN python -m venv /opt/venv

FROM venv AS api-venv
RUN python requirements.py api > requirements.txt \
    && /opt/venv/bin/pip install --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheels /wheels
RUN /opt/venv/bin/pip install --no-deps /wheels/*.whl

FROM venv AS worker-venv
# `rtx` builds engines with no GPU. `tensorrt` is for a machine that has one. With a driver
# before r580, take `rtx-cu12` or `tensorrt-cu12`.
ARG TENSORRT=rtx
# An engine loads only in the version that built it, so name that of the Triton that will serve it.
ARG TENSORRT_VERSION=""
# Further targets, with spaces between: `executorch`, `dlc`.
ARG EXTRAS=""
# hadolint ignore=SC2086
RUN python requirements.py worker huggingface $TENSORRT $EXTRAS > requirements.txt \
    && python requirements.py constraints > pins.txt \
    && /opt/venv/bin/pip install --constraint pins.txt --requirement requirements.txt
COPY --from=wheel /wheels /wheels
RUN /opt/venv/bin/pip install --no-deps /wheels/*.whl

FROM base AS runtime
RUN useradd --uid 10001 --user-group --create-home modelkiln \
    && install --directory --owner modelkiln --group modelkiln --mode 0700 /data
ENV PATH=/opt/venv/bin:$PATH MODELKILN_DATA_DIR=/data
VOLUME /data
WORKDIR /data
USER 10001
ENTRYPOINT ["modelkiln"]

FROM runtime AS api
COPY --from=api-venv /opt/venv /opt/venv
ENV MODELKILN_HOST=0.0.0.0 MODELKILN_PORT=8000
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['MODELKILN_PORT'])); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["serve", "--no-worker", "--json"]

FROM runtime AS worker
COPY --from=worker-venv /opt/venv /opt/venv
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A worker touches this file four times a lease, while it reaches the database and can take work.
HEALTHCHECK --interval=10s --timeout=10s --start-period=180s \
    CMD ["python", "-c", "import os, time; e = os.environ; age = time.time() - os.path.getmtime(e['MODELKILN_DATA_DIR'] + '/worker.alive'); raise SystemExit(age > float(e.get('MODELKILN_LEASE_SECONDS') or 20))"]
CMD ["worker", "--json"]
