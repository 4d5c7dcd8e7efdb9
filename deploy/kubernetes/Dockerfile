# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t r-server:0.1.0 .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked -p r-server -p r-ctl -p r-gateway

FROM debian:bookworm-slim
COPY --from=build /source/target/release/r-server /source/target/release/r-ctl \
    /source/target/release/r-gateway /usr/local/bin/
RUN useradd --uid 7454 --user-group --create-home --home-dir /var/lib/r-server r-server
USER 7454:7454
EXPOSE 7454/udp 7454/tcp 7455/tcp
ENTRYPOINT ["r-server"]
