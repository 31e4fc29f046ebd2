"""The eager torch backend, which `cuda_graph` extends."""
