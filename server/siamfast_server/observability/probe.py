"""The image's health check: exit with 0 if the server in this container is ready."""

import os
import sys
from http.client import HTTPConnection

from siamfast_core.addresses import WILDCARD_HOSTS, split_address
from siamfast_server.config import ServerConfig, get_variable_name


def main() -> int:
    listen = os.environ.get(get_variable_name("metrics_listen")) or ServerConfig.metrics_listen
    host, port = split_address(listen)
    # An IPv6-only pod still has an IPv4 loopback address.
    connection = HTTPConnection("127.0.0.1" if host in WILDCARD_HOSTS else host, port, 4)
    try:
        connection.request("GET", "/ready")
        return int(connection.getresponse().status != 200)
    except OSError as error:
        print(f"{listen}: {error}", file=sys.stderr)
        return 1
    finally:
        connection.close()


if __name__ == "__main__":
    sys.exit(main())
