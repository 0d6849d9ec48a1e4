# Where commands run under PI_SANDBOX=docker: docker build -t delphi-sandbox -f deploy/sandbox.Dockerfile deploy
# Commands have no network, so add here whatever they need. Any image with bash 4.3 or later will do.
ARG BASE=debian:trixie-slim
FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends git jq procps python3 python-is-python3 ripgrep unzip \
    && rm -rf /var/lib/apt/lists/*
USER nobody
