"""The gRPC API: authentication, handlers, request parsing and the Track stream."""
