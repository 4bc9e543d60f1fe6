# "make image" builds the package and then this. The base must be the Debian release that built it.
ARG BASE=debian:bookworm-slim
FROM $BASE

ADD package/flint-*.tar.gz /opt/
RUN if ! xargs dpkg -s </opt/flint/DEPENDS >/dev/null 2>&1; then \
        apt-get update && xargs apt-get install -y --no-install-recommends </opt/flint/DEPENDS && \
        rm -rf /var/lib/apt/lists/*; \
    fi && \
    useradd --uid 7400 --user-group --no-create-home --home-dir /data flint && \
    install -d -o flint -g flint -m 700 /data /objects /secrets /agent-secrets /router-secrets

ENV PATH=/opt/flint/bin:/opt/flint/pgsql/bin:$PATH FLINT_PG_DIR=/opt/flint/pgsql FLINT_DIR=/data
USER 7400:7400
CMD ["flint", "--help"]
