# From the top of the repository: docker build -f deploy/Dockerfile -t rategate:0.1.0 .

# The binary needs a C library that is no older than the one that it was built with.
ARG BUILD_IMAGE=docker.io/library/rust:1.100-trixie
ARG RUN_IMAGE=gcr.io/distroless/cc-debian13:nonroot

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked \
    && install -D --strip target/release/rategate /out/rategate \
    && ln -s rategate /out/ratelimit

# Only a C library and CA certificates. The service writes to no file.
FROM ${RUN_IMAGE}
# Under the name /bin/ratelimit it is a drop-in for envoyproxy/ratelimit.
COPY --from=build /out/ /bin/
USER 65532:65532
# For `serve`, whose admin port stays on loopback.
ENV RATEGATE_LISTEN_ALL=true
EXPOSE 8081 9464
ENTRYPOINT ["/bin/rategate"]
