# Build this in a package's folder, as "make image" does. The base must be the Debian release that
# built the package.
ARG BASE=debian:bookworm-slim
FROM $BASE

COPY DEPENDS /opt/flint/
RUN if ! xargs dpkg -s </opt/flint/DEPENDS >/dev/null 2>&1; then \
        apt-get update && xargs apt-get install -y --no-install-recommends </opt/flint/DEPENDS && \
        rm -rf /var/lib/apt/lists/*; \
    fi && \
    useradd --uid 7400 --user-group --no-create-home --home-dir /data flint && \
    install -d -o flint -g flint -m 700 /data /objects /secrets /agent-secrets /router-secrets

COPY . /opt/flint/
# The package may have been unpacked under a strict umask.
RUN find /opt/flint ! -perm -o=r -exec chmod a+rX {} +

ENV PATH=/opt/flint/bin:/opt/flint/pgsql/bin:$PATH FLINT_PG_DIR=/opt/flint/pgsql FLINT_DIR=/data
USER 7400:7400
CMD ["flint", "--help"]
