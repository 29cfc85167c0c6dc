# Build from the repository's root: docker build -f docker/Dockerfile -t whyphi .
FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY app app
RUN python -m venv /opt/whyphi \
    && /opt/whyphi/bin/pip install --no-cache-dir -c constraints.txt ".[all]"

FROM python:3.12-slim-bookworm
# LightGBM needs OpenMP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home whyphi \
    && install -d -o whyphi -m 700 /data /var/cache/whyphi
COPY --from=build /opt/whyphi /opt/whyphi

ENV PATH=/opt/whyphi/bin:$PATH \
    WHYPHI_HOST=0.0.0.0 \
    WHYPHI_DATA_DIR=/data \
    WHYPHI_KERNEL_CACHE=/var/cache/whyphi
USER 10001
WORKDIR /home/whyphi
RUN python -c "from whyphi.explain.warmup import compile_kernels; compile_kernels()"

COPY docker/healthcheck.py /opt/healthcheck.py
VOLUME /data
EXPOSE 8000
# On another type of CPU than the builder's, the first start compiles the kernels again.
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD ["python", "/opt/healthcheck.py"]
CMD ["whyphi", "serve"]
