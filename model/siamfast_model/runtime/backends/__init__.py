"""Runner implementations. `runtime.factory` selects one."""
