"""A judge on loopback that speaks OpenAI's protocol, and behaves as a test tells it to."""

import json
import random
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def grade(text):
    """What the judge thinks of a response, from 0 to 10."""
    return zlib.crc32(str(text).encode()) % 11


def by_grade(shown):
    if "responses" in shown:
        ranking = sorted(shown["responses"], key=lambda number: -grade(shown["responses"][number]))
        return json.dumps({"reason": "by grade", "ranking": list(map(int, ranking))})
    return json.dumps({"reason": "<b>by grade</b>", "score": grade(shown.get("response", ""))})


class MockJudge(ThreadingHTTPServer):
    """`reply` gets the JSON that the judge was shown, and returns text, or a status with its headers and body."""

    request_queue_size = 256

    def __init__(self, reply=by_grade, *, at_once=None, busy=0.0, delay_s=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply, self.at_once, self.busy, self.delay_s = reply, at_once, busy, delay_s
        self.requests, self.running, self.peak, self.turned_away = [], 0, 0, 0
        self.lock, self.random = threading.Lock(), random.Random(0)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has timed out has hung up."""

    def settings(self, **more):
        return {"base_url": self.url, "model": "mock", "rubric": "Be brief.", **more}

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            self.running += 1
            self.peak = max(self.peak, self.running)
            refused = self.running > (self.at_once or self.running) or self.random.random() < self.busy
            self.turned_away += refused
        try:
            if refused:
                return 429, {"Retry-After": "0.1"}, "slow down"
            time.sleep(self.delay_s)
            content = request["messages"][-1]["content"]
            reply = self.reply(json.loads(content) if content.startswith("{") else {})
        finally:
            with self.lock:
                self.running -= 1
        if isinstance(reply, str):
            return 200, {}, json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]})
        return reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"path": self.path, "key": self.headers["Authorization"], "at": time.monotonic()}
        status, headers, body = self.server.answer(request)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body.encode())}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
