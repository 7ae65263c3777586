# A gateway without torch, for engines behind Redis.
# From the repository's root: docker build -f deploy/docker/gateway.Dockerfile -t headrace:gateway .
FROM python:3.11-slim-bookworm AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim-bookworm
COPY requirements-web.txt deploy/gunicorn.conf.py /etc/headrace/
RUN pip install --no-cache-dir -r /etc/headrace/requirements-web.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir --no-deps /wheel/*.whl

RUN groupadd --gid 10001 headrace && useradd --uid 10001 --gid 10001 headrace
ENV PYTHONUNBUFFERED=1
USER 10001:10001
EXPOSE 8000
CMD ["gunicorn", "-c", "/etc/headrace/gunicorn.conf.py", "--bind", "0.0.0.0:8000"]
