"""A TCP proxy that makes a local database seem far away, and counts round trips."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

from sqlalchemy import make_url


class DelayProxy:
    """Connect to `url` instead of `database_url`, and each round trip takes `seconds` longer."""

    def __init__(self, database_url, seconds=0.0):
        self.seconds = seconds
        self.round_trips = 0
        target = make_url(database_url)
        self._target = target.host, target.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        own = target.set(host="127.0.0.1", port=self._listener.getsockname()[1])
        self.url = own.render_as_string(hide_password=False)
        _in_background(self._accept)

    def close(self):
        """Connections that are open last until either end closes them."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        def receive(source, on_the_way):
            nonlocal last_speaker
            with suppress(OSError):
                while data := source.recv(2**20):
                    self.round_trips += source is client and last_speaker is not client
                    last_speaker = source
                    on_the_way.put((time.monotonic() + self.seconds / 2, data))
            on_the_way.put(None)

        last_speaker, threads = None, []
        with client, socket.create_connection(self._target) as database:
            for source, sink in ((client, database), (database, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                on_the_way = SimpleQueue()
                threads.append(_in_background(receive, source, on_the_way))
                threads.append(_in_background(_deliver, on_the_way, sink))
            for thread in threads:
                thread.join()


def _deliver(on_the_way, sink):
    with suppress(OSError):
        for due, data in iter(on_the_way.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def _in_background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
