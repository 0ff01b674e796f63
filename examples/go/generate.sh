#!/bin/sh
# Writes the gRPC client to rategatev1/ in the current module: generate.sh [RATEGATE'S proto FOLDER]
# It needs protoc: on Debian, the packages protobuf-compiler and libprotobuf-dev.
set -eu
protos=${1:-$(dirname "$0")/../../proto}
module=$(go list -m)
options=module=$module,Mrategate/v1/rategate.proto=$module/rategatev1
messages=$(go tool -n protoc-gen-go)
client=$(go tool -n protoc-gen-go-grpc)

protoc --proto_path "$protos" rategate/v1/rategate.proto \
    --plugin "protoc-gen-go=$messages" --go_out "$options:." \
    --plugin "protoc-gen-go-grpc=$client" --go-grpc_out "$options:."
