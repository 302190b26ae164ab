"""What processes need to find each other on loopback."""

import os
import socket


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def without_proxies():
    return {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
