# Untested: this image has never been built. docs/how-to/install.md shows how it is meant to be used.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out

FROM debian:bookworm-slim
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin caddis \
    && install -d -o caddis -g caddis -m 0700 /var/lib/caddis
COPY --from=build /out/bin/caddis /usr/local/bin/
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY config/container.toml /etc/caddis/caddis.toml

USER 10001
WORKDIR /var/lib/caddis
VOLUME /var/lib/caddis
EXPOSE 1883 8083
ENTRYPOINT ["caddis"]
CMD ["--config", "/etc/caddis/caddis.toml"]
