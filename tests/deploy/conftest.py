from tests.server.harness import serve, server  # noqa: F401
