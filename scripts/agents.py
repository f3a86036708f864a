#!/usr/bin/env python3
"""Drive a real coding agent against `serve`, and report what each of its requests costs.

The model is three layers of the preset `tiny`, with K3's tokenizer. A relay scripts its tokens through the API: it pins one tool's
arguments, and then asks for that call or for a fixed answer. Run this where only loopback can be reached, as under
`unshare -n` with `lo` up.
"""

import argparse
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

TINY = Path(__file__).parents[1] / "src/checkpoint/synth/presets/tiny.config.json"
K3_VOCABULARY = 163_840
NOTE = "The mill is by the river."
ANSWER = "I have read the note."
COMMAND = "cat note.txt"
# Each agent's tool that runs a command, and that tool's arguments.
SHELLS = {
    "exec_command": {"cmd": COMMAND},
    "Bash": {"command": COMMAND},
    "bash": {"command": COMMAND, "description": "Read the note"},
}
LOG_LINE = r"(\d+) prompt tokens \((\d+) cached.*?\), (\d+) generated, ([\d.]+) s, (.*)"
Json = dict[str, Any]


def post(port: int, path: str, body: Json | None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
    return connection.getresponse()


def script(path: str, body: Json, calls: bool) -> None:
    """Makes the reply a call of the shell, unless the last call has just been answered."""
    shell = None
    for tool in body.get("tools", []):
        function = tool.get("function", tool)
        if arguments := SHELLS.get(function.get("name")):
            shell = function["name"]
            properties = {key: {"enum": [value]} for key, value in arguments.items()}
            key = "input_schema" if "messages" in path else "parameters"
            function[key] = {"type": "object", "properties": properties, "required": [*arguments]}
    since_question = json.dumps(body.get("input") or body["messages"]).split("Read the note.")[-1]
    answer = {"type": "json_schema", "name": "answer", "schema": {"const": ANSWER}}
    body["thinking_budget"] = 12
    if calls and shell and NOTE not in since_question:
        chosen = {"type": "function", "name": shell, "function": {"name": shell}}
        body["tool_choice"] = {"type": "tool", "name": shell} if "messages" in path else chosen
    else:
        body["tool_choice"] = {"type": "none"} if "messages" in path else "none"
        if "responses" in path:
            body["text"] = {"format": answer}
        else:
            body["output_format" if "messages" in path else "response_format"] = answer


def opening_tokens(port: int, path: str, body: Json) -> int:
    """The tools and the system prompt, with the few tokens that frame a question."""
    key = "input" if "responses" in path else "messages"
    first = next(at for at, item in enumerate(body[key]) if item.get("role") == "user")
    opening = body | {key: [*body[key][:first], {"role": "user", "content": ""}]}
    for scripted in "tool_choice", "text", "output_format", "response_format":
        opening.pop(scripted, None)
    routes = {"responses": "/v1/responses/input_tokens", "messages": "/v1/messages/count_tokens"}
    route = next((route for word, route in routes.items() if word in path), "/tokenize")
    reply = json.load(post(port, route, opening))
    return int(reply.get("input_tokens") or reply["count"])


@dataclass
class Scene:
    directory: Path
    calls: bool
    port: int = 0
    openings: list[int] = field(default_factory=list)


def start_relay(scene: Scene) -> str:
    class Relay(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            script(self.path, body, scene.calls)
            scene.openings.append(opening_tokens(scene.port, self.path, body))
            reply = post(scene.port, self.path, body)
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            while piece := reply.read1():
                self.wfile.write(piece)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{relay.server_port}"


def make_model(options: argparse.Namespace, directory: Path) -> None:
    config = json.loads(TINY.read_text())
    config["text_config"] |= {"vocab_size": K3_VOCABULARY, "num_hidden_layers": 3}
    config["text_config"]["linear_attn_config"] |= {"kda_layers": [1, 2], "full_attn_layers": [3]}
    if options.slow:
        # No drive can be paced below 1 MB/s, so a slow model needs 1.1 MB of experts for each second.
        config["text_config"]["num_experts"] = 896
        config["text_config"]["moe_intermediate_size"] *= -(-options.slow // 40)
    (directory / "config.json").write_text(json.dumps(config))
    synth = [options.millrace, "synth", "--config=config.json", "--layout=deltafin", "model"]
    subprocess.run(synth, cwd=directory, check=True, capture_output=True)
    for name in "tiktoken.model", "tokenizer_config.json":
        shutil.copyfile(options.tokenizer / name, directory / "model/k3-meta" / name)


@contextmanager
def serving(options: argparse.Namespace, scene: Scene) -> Iterator[None]:
    command = [options.millrace, "serve", "--model-root=model", "--port=0", "--draft=off"]
    if options.slow:
        experts = sum(path.stat().st_size for path in scene.directory.glob("model/k3-experts/*"))
        command.append(f"--max-read-rate=model/k3-experts={experts // options.slow}")
    log = scene.directory / "server.log"
    start = len(log.read_text()) if log.exists() else 0
    environment = os.environ | {"MILLRACE_HOME": str(scene.directory / "millrace")}
    with (
        log.open("a") as out,
        subprocess.Popen(command, cwd=scene.directory, stderr=out, env=environment) as server,
    ):
        while not (found := re.search(r"listening on \S+:(\d+),", log.read_text()[start:])):
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)
        scene.port = int(found[1])
        try:
            yield
        finally:
            server.terminate()


def invocation(agent: str, url: str, resumes: bool) -> tuple[list[str], dict[str, str]]:
    """The arguments before the prompt, and the environment. docs/agents.md has the same settings."""
    if agent == "codex":
        provider = f"{{name='millrace',base_url='{url}/v1',wire_api='responses'}}"
        settings = ["model=kimi-k3", "model_provider=millrace", "model_reasoning_effort=low"]
        settings += ["model_context_window=131072", "show_raw_agent_reasoning=true"]
        settings += [f"model_providers.millrace={provider}", "sandbox_mode=danger-full-access"]
        words = ["exec", *["resume", "--last"] * resumes, "--skip-git-repo-check"]
        return [*words, *(f"--config={setting}" for setting in settings)], {}
    if agent == "claude":
        return ["--allowedTools=Bash", *["-c"] * resumes, "-p"], {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "any",
            "ANTHROPIC_MODEL": "kimi-k3",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "131072",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
    model = {"kimi-k3": {"reasoning": True, "interleaved": {"field": "reasoning_content"}}}
    millrace = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "timeout": False},
        "models": model,
    }
    config = {
        "model": "millrace/kimi-k3",
        "provider": {"millrace": millrace},
        "agent": {"title": {"disable": True}},
    }
    return ["run", *["--continue"] * resumes], {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }


def turn(
    options: argparse.Namespace, scene: Scene, url: str, name: str, project: str = "mill"
) -> None:
    folder = scene.directory / project
    folder.mkdir(exist_ok=True)
    (folder / "note.txt").write_text(NOTE)
    home = scene.directory / "home"
    home.mkdir(exist_ok=True)
    words, environment = invocation(options.agent, url, resumes=name == "resumed turn")
    before = len(scene.openings)
    done = subprocess.run(
        [options.program, *words, f"This is a {name}. Read the note."],
        cwd=folder,
        env=environment | {"HOME": str(home), "PATH": os.defpath, "PWD": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    log = (scene.directory / "server.log").read_text()
    if done.returncode or ANSWER not in done.stdout:
        sys.exit(f"{options.agent} did not finish the {name}:\n{done.stdout}{done.stderr}{log}")
    for opening, line in zip(
        scene.openings[before:], re.findall(LOG_LINE, log)[before:], strict=True
    ):
        share = min(100, 100 * int(line[1]) // opening)
        print("|", " | ".join([name, *line, str(opening), f"{share} %"]), "|", flush=True)


def count(scene: Scene, name: str) -> int:
    return int(json.load(post(scene.port, "/status", None))[name])


def time_first_token(scene: Scene) -> None:
    while not scene.openings:
        time.sleep(0.1)
    asked = time.monotonic()
    while not count(scene, "generated_tokens"):
        time.sleep(0.5)
    print(f"The first token came after {time.monotonic() - asked:.0f} s.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=["codex", "claude", "opencode"])
    parser.add_argument("program", type=Path, help="the agent's executable")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a directory with K3's")
    parser.add_argument("--millrace", type=Path, default=Path("target/release/millrace"))
    parser.add_argument(
        "--slow", type=int, help="one reply, whose first token takes so many seconds"
    )
    options = parser.parse_args()
    options.millrace = options.millrace.resolve()
    subprocess.run([options.program, "--version"], check=True)
    print("| Turn | Prompt | Cached | Generated | Seconds | End | Opening | Of it cached |")
    with tempfile.TemporaryDirectory() as directory:
        scene = Scene(Path(directory), calls=not options.slow)
        make_model(options, scene.directory)
        url = start_relay(scene)
        with serving(options, scene):
            if options.slow:
                threading.Thread(target=time_first_token, args=[scene], daemon=True).start()
            turn(options, scene, url, "first turn")
            if options.slow:
                print(
                    f"{count(scene, 'rows')} rows ran. Each token but the reply's last needs one."
                )
                return
            turn(options, scene, url, "resumed turn")
            turn(options, scene, url, "new conversation")
        with serving(options, scene):
            turn(options, scene, url, "conversation after a restart")
            turn(options, scene, url, "conversation in another project", "forge")
            turn(options, scene, url, "conversation in a third project", "kiln")


if __name__ == "__main__":
    main()
