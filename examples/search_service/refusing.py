"""Refuses a search as soon as its head is parsed, with no task and in one write.

A refusal from the application costs a third of an answer, so at twice the capacity refusals would
take most of the loop.
"""

from fastapi.responses import JSONResponse
from routes import RETRY, SEARCH
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aioze.serving import Admission

OVERLOADED = JSONResponse({"detail": "the service is overloaded"}, 503, RETRY)
TARGET = b"POST", SEARCH.encode(), "1.1"
HEAD = b"".join(b"%s: %s\r\n" % header for header in OVERLOADED.raw_headers)
REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\n" + HEAD + b"\r\n" + OVERLOADED.body


def refusing_protocol(admission: Admission) -> type[HttpToolsProtocol]:
    class Refusing(HttpToolsProtocol):
        _refused = False

        def _is_plain_search(self) -> bool:
            """Any other request needs more than one write, and the application refuses it."""
            parser = self.parser
            return (
                (parser.get_method(), self.url, parser.get_http_version()) == TARGET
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
