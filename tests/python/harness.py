"""The real binary on a made-up model."""

import http.client
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import openai

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("MILLRACE", str(ROOT / "target/release/millrace"))
CLOSE, END, EOS = 260, 258, 257
# With these, made-up weights write only lower-case letters, and never stop by themselves.
LETTERS = {str(byte): 100 for byte in range(97, 123)}


def millrace(*words, cwd):
    env = os.environ | {"MILLRACE_HOME": str(cwd / "home")}
    return subprocess.run(
        [BINARY, *words], cwd=cwd, env=env, check=True, capture_output=True
    ).stdout


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, directory, *flags, model="--model-root=model", wrapper=(), env=None, port=0):
        self.log_path = directory / f"log-{time.monotonic_ns()}"
        command = [*wrapper, BINARY, "serve", *filter(None, [model]), f"--port={port}", *flags]
        env = {"PATH": os.environ["PATH"], "MILLRACE_HOME": str(directory / "home"), **(env or {})}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, cwd=directory, stderr=log, env=env)
        self.port = int(wait_until(self._announced_port))
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def _announced_port(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"listening on http://\S+:(\d+),", self.log())
        return found and found[1]

    def log(self):
        return self.log_path.read_text()

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, for `getresponse`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        payload = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(
            method or ("GET" if body is None else "POST"), path, payload, headers or {}
        )
        return connection

    def call(self, path, body=None, headers=None):
        response = self.send(path, body, headers).getresponse()
        return response.status, json.loads(response.read())

    def metric(self, name):
        text = self.send("/metrics").getresponse().read().decode()
        return int(re.search(rf"^millrace_{name}(_total)? (\d+)$", text, re.MULTILINE)[2])

    def wait_idle(self):
        """Waits also for passes that only clients who have left are in."""
        rows = None
        while rows != (rows := self.metric("rows")) or self.metric("active_sequences"):
            time.sleep(0.3)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.stop = lambda: None

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0 and "panicked" not in self.log(), self.log()


def events(response):
    """The JSON of each event of a stream; `[DONE]` as None."""
    for line in response:
        if line.startswith(b"data: "):
            yield None if line.strip() == b"data: [DONE]" else json.loads(line[6:])


def chat(text, **more):
    messages = [{"role": "user", "content": text}]
    return {"model": "any", "messages": messages, "reasoning_effort": "none", **more}
