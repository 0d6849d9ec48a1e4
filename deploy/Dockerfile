# The server. From the repository's root: docker build -t delphi-agent -f deploy/Dockerfile .
ARG BASE=debian:trixie-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv
RUN python3 -m venv /opt/delphi
COPY . /source
RUN /opt/delphi/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[otel]'

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap ca-certificates docker-cli python3 tini \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/delphi /opt/delphi
ENV PATH=/opt/delphi/bin:$PATH HOST=0.0.0.0 PORT=8080 PI_DATA_DIR=/var/lib/delphi
# delphi.yaml, skills/, prompts/ and resources/ go here.
WORKDIR /etc/delphi
EXPOSE 8080
HEALTHCHECK --interval=10s CMD ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/$PORT && printf 'GET /actuator/health HTTP/1.0\\r\\nHost: localhost\\r\\n\\r\\n' >&3 && head -1 <&3 | grep -q ' 200 '"]
# The server stays root, to hand each workspace to the unprivileged user that commands run as.
ENTRYPOINT ["tini", "--", "delphi"]
CMD ["serve"]
