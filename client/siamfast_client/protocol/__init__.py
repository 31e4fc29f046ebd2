"""The client side of the session protocol. It performs no I/O, and reads no clock."""
