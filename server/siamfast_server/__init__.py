"""The gRPC server: request validation, sessions, batching, metrics and access control."""
