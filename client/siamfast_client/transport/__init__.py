"""The I/O that the protocol needs: gRPC channels and streams, DNS, threads and files."""
