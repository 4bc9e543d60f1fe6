# Build this in a package's folder, as "make image" does. The base must be the Debian release that
# built the package.
ARG BASE=debian:bookworm-slim
FROM $BASE

COPY DEPENDS RECOMMENDS /opt/flint/
RUN packages=$(cat /opt/flint/DEPENDS /opt/flint/RECOMMENDS) && \
    if ! dpkg -s $packages >/dev/null 2>&1; then \
        apt-get update && apt-get install -y --no-install-recommends $packages && \
        rm -rf /var/lib/apt/lists/*; \
    fi && \
    useradd --uid 7400 --user-group --no-create-home --home-dir /data flint && \
    install -d -o flint -g flint -m 700 /data /objects /secrets /agent-secrets /router-secrets

# Further Debian packages, such as "postgresql-18-pgvector postgresql-18-cron"
ARG EXTRA_PACKAGES=
COPY deploy/install-packages /opt/flint/deploy/
RUN /opt/flint/deploy/install-packages "$EXTRA_PACKAGES"

COPY . /opt/flint/
# The package may have been unpacked under a strict umask.
RUN find /opt/flint ! -perm -o=r -exec chmod a+rX {} +

ENV PATH=/opt/flint/bin:/opt/flint/pgsql/bin:$PATH FLINT_PG_DIR=/opt/flint/pgsql FLINT_DIR=/data
USER 7400:7400
CMD ["flint", "--help"]
