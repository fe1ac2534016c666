# One recipe for both roles. The image starts a worker unless it is given another command.

# Any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE_IMAGE=python:3.12-slim
FROM ${BASE_IMAGE}

# The image holds no token. Without the file that is named here, a worker refuses to start.
ENV TELETENSOR_TOKEN_FILE=/run/secrets/token \
    CUPY_CACHE_DIR=/home/teletensor/.cache/cupy \
    PATH=/opt/teletensor/bin:$PATH \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1
EXPOSE 7711
HEALTHCHECK --interval=5s --timeout=10s --start-period=60s --retries=3 \
    CMD ["python", "-m", "teletensor_worker.health"]
CMD ["teletensor-worker", "--bind", "0.0.0.0:7711"]
WORKDIR /src

RUN useradd --uid 10001 --create-home teletensor \
    && install --directory --owner teletensor /home/teletensor/.cache /var/lib/teletensor \
    && python3 -m venv /opt/teletensor

# Dependencies get a layer of their own, so that a change of source does not fetch CUDA again.
# If the folder WHEELS holds any wheels, pip installs from them alone and needs no network.
ARG WHEELS=docker/wheels
ARG EXTRAS=demo
COPY ${WHEELS} /wheels
COPY pyproject.toml docker/requirements.py ./
RUN if ls /wheels/*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels; fi \
    && python requirements.py ${EXTRAS} >requirements.txt \
    && pip install --requirement requirements.txt

# .dockerignore lists what this takes.
COPY --chown=10001 . .
RUN pip install --no-deps --no-build-isolation .
USER 10001
