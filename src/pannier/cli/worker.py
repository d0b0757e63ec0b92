"""`pannier worker`."""

import ipaddress
import os
import socket

import click

from pannier.address import split_host
from pannier.cli.first_use import prepare_engine
from pannier.errors import PannierError
from pannier.settings import Settings
from pannier.units import parse_size


@click.command()
@click.option("--listen", default="127.0.0.1:50052", show_default=True, metavar="HOST:PORT", help="Where to listen.")
@click.option("--memory", type=parse_size, metavar="SIZE", help="Most memory to offer of each device, like 8GiB.")
@click.option("--allow-unauthenticated", is_flag=True, help="Listen beyond loopback, where anyone can take control.")
def worker(listen: str, memory: int | None, allow_unauthenticated: bool) -> None:
    """Offer this machine's devices to a server."""
    if memory == 0:
        raise PannierError("--memory is 0; give a size such as 8GiB, or leave it out to offer all that is free")
    address = _claim(listen, allow_unauthenticated)
    prepare_engine()
    from pannier.devices.environment import PROCESS_ENVIRONMENT

    os.environ.update({**PROCESS_ENVIRONMENT, **os.environ})

    from pannier.devices.cores import thread_count
    from pannier.engine.programs.worker import serve

    serve(address, memory, Settings.from_env().threads or thread_count())


def _claim(listen: str, allow_unauthenticated: bool) -> str:
    """The address as llama.cpp wants it, once it is known to be allowed and free. Port 0 becomes a free one."""
    try:
        name, port = split_host(listen)
    except ValueError as error:
        raise PannierError(f"--listen {listen!r}: {error}") from None
    if port is None or ":" in name:
        raise PannierError(f"--listen {listen!r}: write an IPv4 address and a port, like 127.0.0.1:50052")
    try:
        ip = socket.gethostbyname(name or "0.0.0.0")
        if not ipaddress.ip_address(ip).is_loopback and not allow_unauthenticated:
            raise PannierError(
                f"{ip} is not a loopback address, and anyone who reaches a worker can run code as its user; "
                "listen on 127.0.0.1 behind an SSH tunnel, or pass --allow-unauthenticated on a network that you trust"
            )
        with socket.create_server((ip, port)) as trial:
            return f"{ip}:{trial.getsockname()[1]}"
    except (OSError, UnicodeError) as error:
        raise PannierError(f"cannot listen on {listen}: {error}") from None
