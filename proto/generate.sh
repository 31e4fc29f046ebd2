#!/usr/bin/env bash
# Regenerate the Python stubs from tracker.proto, with the generators in uv.lock. Needs uv, which
# `make proto` installs. The stubs require protobuf and grpcio at least as new as the generators, so
# raise those minimum versions in pyproject.toml when the generators are upgraded.
set -euo pipefail
cd "$(dirname "$0")/.."

"${UV:-uv}" run --frozen --isolated --only-group proto python -m grpc_tools.protoc \
    --proto_path=proto --python_out=proto --grpc_python_out=proto \
    --mypy_out=quiet:proto --mypy_grpc_out=quiet:proto siamfast/v1/tracker.proto
