"""Refuses a search as soon as its head is parsed, with no task and in one write.

A refusal from the application takes a third as much of the loop's time as an answer. At twice the
service's capacity, such refusals would take most of that time.
"""

from fastapi.responses import JSONResponse
from routes import RETRY_HEADERS, SEARCH
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aioze.serving import Admission

OVERLOADED = JSONResponse({"detail": "the service is overloaded"}, 503, RETRY_HEADERS)
PLAIN_SEARCH = b"POST", SEARCH.encode(), "1.1"
HEADER_LINES = b"".join(b"%s: %s\r\n" % header for header in OVERLOADED.raw_headers)
REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\n" + HEADER_LINES + b"\r\n" + OVERLOADED.body


def refusing_protocol(admission: Admission) -> type[HttpToolsProtocol]:
    """Return an HTTP protocol for uvicorn that answers 503 itself while the batcher is full."""

    class Refusing(HttpToolsProtocol):
        _refused = False
        """Whether the latest request was refused here, so that uvicorn must see no more of it."""

        def _is_plain_search(self) -> bool:
            """Return whether one write can refuse this request. The application refuses others."""
            parser = self.parser
            return (
                (parser.get_method(), self.url, parser.get_http_version()) == PLAIN_SEARCH
                and (self.cycle is None or self.cycle.response_complete)
                and parser.should_keep_alive()
                and not (parser.should_upgrade() or self.expect_100_continue)
                and not self.flow.write_paused
            )

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self._refused:
                self.on_response_complete()  # It starts the timer that closes an idle connection.

        def on_headers_complete(self) -> None:
            self._refused = self._is_plain_search() and admission.refuse_if_full()
            if self._refused:
                self.transport.write(REFUSAL)
            else:
                super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            if not self._refused:
                super().on_body(body)

        def on_message_complete(self) -> None:
            if not self._refused:
                super().on_message_complete()

    return Refusing
