"""A judge on localhost, whose answers a test chooses and can hold back."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATIENCE = 60  # seconds, so that a failing test ends


class StandInJudge:
    """An OpenAI-compatible endpoint at `url`, as a context manager.

    `answer` is its text, an HTTP status, the bytes of a whole body, or a function from the request's body to one of
    these. It answers only while `may_answer` is set. `requests` has each request's body, and `headers` its headers.
    """

    def __init__(self, answer="NO"):
        self.answer = answer
        self.requests = []
        self.headers = []
        self.was_asked = threading.Event()
        self.may_answer = threading.Event()
        self.may_answer.set()

    def __enter__(self):
        judge = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, body = judge.respond(request, self.headers)
                with suppress(ConnectionError):  # the client may have given up
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.may_answer.set()
        self._server.shutdown()
        self._server.server_close()

    def respond(self, request, headers):
        self.requests.append(request)
        self.headers.append(headers)
        self.was_asked.set()
        self.may_answer.wait(PATIENCE)
        answer = self.answer(request) if callable(self.answer) else self.answer
        if isinstance(answer, int):
            param = "temperature" if "temperature" in request else None
            return answer, json.dumps({"error": {"message": "Refused.", "param": param}}).encode()
        if isinstance(answer, bytes):
            return 200, answer
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        return 200, json.dumps({"choices": [choice]}).encode()


def quoted_turns(request):
    """The exchange in a request to the judge."""
    lines = request["messages"][-1]["content"].splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]
