# The aggregator. Build it from the repository's root:
#
#     docker build -f deploy/Dockerfile -t runfold:0.1.0 .

FROM python:3.11-slim AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/runfold && /opt/runfold/bin/pip install --no-cache-dir ".[prometheus]"

FROM python:3.11-slim
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin runfold
# A new volume takes its owner from the folder that it is mounted on.
RUN install --directory --owner runfold /history
COPY --from=build /opt/runfold /opt/runfold
ENV PATH=/opt/runfold/bin:$PATH
# A number, since Kubernetes can't check runAsNonRoot against a name.
USER 10001
EXPOSE 9464
# Not urllib, which would send this through any proxy that the environment names.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464, timeout=4); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["runfold"]
CMD ["aggregate", "--metrics-host", "0.0.0.0", "--metrics-port", "9464"]
