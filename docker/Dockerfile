# Build from the repository's root: docker build -f docker/Dockerfile -t whyphi .
FROM python:3.12-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY app app
RUN python -m venv /opt/whyphi \
    && /opt/whyphi/bin/pip install --no-cache-dir -c constraints.txt ".[all]"
# For models that were saved by another Python. The server never downloads one.
RUN /opt/whyphi/bin/uv python install --no-bin --install-dir /opt/pythons 3.11 3.13 3.14 \
    && for python in /opt/pythons/*/bin/python3; do "$python" -m compileall -qq "${python%/bin/*}/lib" || true; done

FROM python:3.12-slim-bookworm
# LightGBM needs OpenMP, and confining a model's code needs libseccomp.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home whyphi \
    && install -d -o whyphi -m 700 /data /environments /var/cache/whyphi
COPY --from=build /opt/whyphi /opt/whyphi
COPY --from=build /opt/pythons /opt/pythons

ENV PATH=/opt/whyphi/bin:$PATH \
    UV_PYTHON_INSTALL_DIR=/opt/pythons \
    WHYPHI_ENVIRONMENT_DIR=/environments \
    WHYPHI_HOST=0.0.0.0 \
    WHYPHI_DATA_DIR=/data \
    WHYPHI_KERNEL_CACHE=/var/cache/whyphi
USER 10001
WORKDIR /home/whyphi
RUN python -c "from whyphi.explain.warmup import compile_kernels; compile_kernels()" \
    && python -c "from whyphi.recourse.search import compile_search; compile_search()"

COPY docker/healthcheck.py /opt/healthcheck.py
VOLUME /data
EXPOSE 8000
# On another type of CPU than the builder's, the first start compiles the kernels again.
HEALTHCHECK --interval=10s --timeout=10s --start-period=5m CMD ["python", "/opt/healthcheck.py"]
CMD ["whyphi", "serve"]
