"""Listening with certificates that change under a running process. Each handshake uses the files of that moment."""

import ssl
from collections.abc import Callable
from pathlib import Path

from blockswarm_server.mesh.watched import WatchedFile


def following(context: ssl.SSLContext, current: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """Has `context`, which sets the rules of a handshake, take its certificates from `current()`."""

    def switch(connection: ssl.SSLObject, _name: str | None, _context: ssl.SSLContext) -> None:
        connection.context = current()

    context.sni_callback = switch
    return context


def listening_with(folder: str) -> ssl.SSLContext:
    """For clients, with the tls.crt and tls.key of a kubernetes.io/tls Secret."""
    certificate, key = Path(folder, "tls.crt"), Path(folder, "tls.key")

    def load(_text: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, password="")  # with none, OpenSSL would ask for one
        except OSError as error:
            raise ValueError(f"expected a PEM certificate, and its key without a password in {key}: {error}") from None
        return context

    return following(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), WatchedFile(certificate, load, key).current)
