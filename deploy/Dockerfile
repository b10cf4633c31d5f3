# From the repository's root: docker build -f deploy/Dockerfile -t sluicegate:0.2.1 .
# orjson's wheel needs glibc 2.39, which bookworm lacks.
ARG BASE=python:3.15.1-slim-trixie

FROM ${BASE} AS build
WORKDIR /src
COPY README.md constraints.txt pyproject.toml ./
COPY handlers handlers
COPY proxy proxy
# pip compiles the bytecode now, since nothing can be written at run time.
RUN python -m venv --without-pip /opt/sluicegate \
    && pip --python /opt/sluicegate/bin/python install --no-cache-dir --only-binary :all: \
        --constraint constraints.txt ".[otel,tokenizers]"

FROM ${BASE}
COPY --from=build /opt/sluicegate /opt/sluicegate
# Tokenizer files from the hub are all that is written, unless captures are on.
ENV PATH=/opt/sluicegate/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    SLUICEGATE_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["sluicegate"]
CMD ["serve"]
