"""An HTTP server on loopback that answers each request from the next of its scripts."""

import asyncio
import contextlib
import email
import email.policy
import json

from tests.support.serving import serving

DONE = b"data: [DONE]\n\n"
HANG = object()


def ok(content_type):
    return f"HTTP/1.1 200 OK\r\nContent-Type: {content_type}\r\nConnection: close\r\n\r\n".encode()


OK = ok("text/event-stream")


def status(code, body="", *headers):
    lines = [f"HTTP/1.1 {code} X", f"Content-Length: {len(body)}", "Connection: close", *headers]
    return "\r\n".join([*lines, "", body]).encode()


def refusal(message, code=400):
    return [
        status(code, json.dumps({"error": {"type": "invalid_request_error", "message": message}}))
    ]


def says(text):
    return [OK, chunk(text, "stop"), DONE]


def chunk(text=None, finish_reason=None, **delta):
    choice = {"delta": {"content": text, **delta}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\r\n\r\n".encode()


class Endpoint:
    """A script is a list of bytes to send, events to wait for and `HANG`.

    With no script left, `improvise` makes one from the request's body. A GET is answered
    from `pages`, and is not counted as a request. Nor is a HEAD. With `idle_s`, a connection is
    kept for that long after each answer.
    """

    def __init__(self, improvise, idle_s):
        self.scripts, self.requests, self.hung_up = [], [], asyncio.Queue()
        self.asked = asyncio.Queue()
        self.improvise = improvise
        self.pages = {}
        self.touches = 0
        self.idle_s = idle_s
        self.connections = set()
        self.were_warm = []  # whether each request came on a connection that had been used

    @property
    def bodies(self):
        return [body for _, body in self.requests]

    def hang_up_idle(self):
        for writer in self.connections:
            writer.close()

    async def answer(self, reader, writer):
        gone = contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, TimeoutError)
        with contextlib.closing(writer), gone:
            await self._answer(await reader.readuntil(b"\r\n\r\n"), reader, writer)
            while self.idle_s:
                self.connections.add(writer)
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), self.idle_s)
                await self._answer(head, reader, writer)
        self.connections.discard(writer)

    async def _answer(self, head, reader, writer):
        if (head := head.decode()).startswith("HEAD "):
            self.touches += 1
            writer.write(
                b"HTTP/1.1 405 X\r\nContent-Length: 0\r\n\r\n" if self.idle_s else status(405)
            )
        elif head.startswith("GET "):
            page = self.pages.get(head.split()[1])
            writer.write(status(200, json.dumps(page)) if page else status(404))
        else:
            self.were_warm.append(writer in self.connections)
            size = int(head.lower().split("content-length:")[1].split()[0])
            body = _parse(head, await reader.readexactly(size))
            self.requests.append((head.lower(), body))
            self.asked.put_nowait(body)
            for piece in self.scripts.pop(0) if self.scripts else self.improvise(body):
                if piece is HANG:
                    with contextlib.suppress(ConnectionResetError):
                        await reader.read()
                    self.hung_up.put_nowait(body)
                elif isinstance(piece, asyncio.Event):
                    await piece.wait()
                else:
                    writer.write(piece)


def _parse(head, body):
    if "multipart/form-data" not in head:
        return json.loads(body)
    headers = head.partition("\r\n")[2].encode()
    fields = {}
    for part in email.message_from_bytes(headers + body, policy=email.policy.HTTP).iter_parts():
        value = part.get_payload(decode=True)
        name = part.get_param("name", header="content-disposition")
        fields[name] = value if part.get_filename() else value.decode()
    return fields


@contextlib.asynccontextmanager
async def listening(improvise=None, idle_s=None):
    endpoint = Endpoint(improvise, idle_s)
    async with await asyncio.start_server(endpoint.answer, "127.0.0.1", 0) as server:
        endpoint.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield endpoint
        finally:
            endpoint.hang_up_idle()


@contextlib.asynccontextmanager
async def serving_beside(*arguments):
    """Start the server from a thread, so that the endpoints on this loop can answer its probes."""
    with contextlib.ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, serving(*arguments))
