"""The manual's commands and links, and the first hour that it describes."""

import configparser
import os
import plistlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest
from harness import BINARY, ROOT, Server, wait_until

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need the network, a GPU, a model that sees, or hours. Only their flags are checked.
BEYOND_THE_DEMO = re.compile(r"setup --full|--device gpu|receipt\.jpg|benchmark --model-root")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Reader:
    """Someone who has installed millrace, and has the demo where K3 would be."""

    def __init__(self, home):
        self.home = self.directory = home
        shutil.copytree(ROOT / "demo/model", home / "demo")
        (home / ".cargo/bin").mkdir(parents=True)
        (home / ".cargo/bin/millrace").symlink_to(Path(BINARY).resolve())
        (home / ".local/share/bash-completion/completions").mkdir(parents=True)
        path = f"{home}/.cargo/bin:{os.environ['PATH']}"
        self.env = {"HOME": str(home), "PATH": path, "HF_HUB_OFFLINE": "1"}

    def run(self, line, typed="", status=0):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            input=typed,
            cwd=self.directory,
            env=self.env,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    def follow(self, block):
        """Returns the output of the block's commands."""
        output, server = "", None
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"\s+#.*", "", line).replace("cargo run --release --", "millrace")
            line = re.sub(r"--model-root \S+", f"--model-root {self.home}/demo", line)
            line = re.sub(r"/mnt/(\w)/k3", r"drive-\1", line)
            program, command, *_ = [*shlex.split(line), "", ""]
            is_for_k3 = program == "millrace" and not re.search("--demo|--model-root", line)
            if is_for_k3 and command in ("chat", "serve", "run"):
                line += " --demo"
            if program == "cd":
                self.directory /= command
            elif program == "millrace" and BEYOND_THE_DEMO.search(line):
                self.run(f"{line} --help")
            elif program == "millrace" and command == "serve":
                server = Server(self.directory, *shlex.split(line)[2:], model=None)
            elif program in ("millrace", "jq", "curl"):
                line = line.replace("localhost:8000", server.url if server else "")
                line += " --yes" if command == "place" else ""
                output += self.run(line, "Who are you?\n", status=int(line == "millrace doctor"))
        if server:
            server.stop()
        return output


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def test_every_command_that_the_demo_can_run_does(reader):
    outputs, seen = {}, set()
    for page in PAGES:
        reader.directory = reader.home / f"for-{page.stem}"
        reader.directory.mkdir()
        for block in blocks(page, "sh"):
            # These two measure the drive for seconds, so once is enough.
            for slow in re.findall(
                r"^millrace (?:doctor|setup --dry-run)(?: +#.*)?\n", block, re.MULTILINE
            ):
                block = block.replace(slow, "") if slow[:14] in seen else block
                seen.add(slow[:14])
            outputs[page.stem] = outputs.get(page.stem, "") + reader.follow(block)
    promised = re.search(
        r"```\n(reconcile-1.*?)```", (ROOT / "docs/jobs.md").read_text(), re.DOTALL
    )
    assert promised[1] in outputs["jobs"] and "travel" in outputs["start"]
    assert '"finish_reason":"stop"' in outputs["server"]

    judged = outputs["README"]
    assert "the forecast is for Kimi K3" in judged and "/s sustained" in judged
    assert re.search("binds? it", judged) and "would help most" in judged
    if shutil.disk_usage(reader.home).free < 1.5e12:
        assert re.search("does not fit: .*\nThis plan streams.*\nTo hold it all", outputs["setup"])
    assert re.search("binds? it", outputs["setup"])


def test_the_python_examples_run(tmp_path):
    server = Server(tmp_path, model="--demo")
    (example,) = blocks(ROOT / "docs/dialects.md", "python")
    try:
        code = example.replace("http://localhost:8000", server.url)
        exec(code, {"openai": openai, "anthropic": anthropic})  # noqa: S102
        assert server.log().count(", stop") == 2
    finally:
        server.stop()


def test_every_link_has_its_page_and_its_heading():
    def anchors(page):
        headings = re.findall("^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings]

    for page in [*PAGES, *ROOT.glob("results/*.md"), ROOT / "k3-public-bench/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_samples_are_all_there_and_replace_nothing(reader):
    reader.run("mkdir out; echo mine > out/ledger.csv; millrace samples out")
    differences = reader.run(f"diff -rq out {ROOT}/demo/samples", status=1)
    assert len(differences.splitlines()) == 1 and "ledger.csv" in differences


def test_a_chat_changes_its_sampling_and_saves_markdown(reader):
    (reader.home / "notes.md").write_text("Mine")
    lines = ["/set max-new 2", "Who are you?", "/set max_new=off", "/retry", "/save notes.md"]
    output = reader.run("millrace --demo chat", "\n".join(lines))
    assert output.count("cut off") == 1 and "max-new off" in output
    assert (
        (reader.home / "notes.md")
        .read_text()
        .startswith("## You\n\nWho are you?\n\n## Model\n\n> ")
    )
    assert (reader.home / "notes.kept-1.md").read_text() == "Mine"
    for line, cause in ("/set temperature 9", "temperature"), ("/set heat 1", "no setting"):
        assert cause in reader.run("millrace chat --demo", line, status=1)


def test_a_message_that_is_taken_back_is_not_kept(reader):
    reader.run("millrace chat --model-root demo", "Who are you?\nTaxi\n/undo\n")
    assert "loaded 2 messages" in reader.run("millrace chat --model-root demo", "/load\n")


def test_each_unit_starts_a_server_with_its_settings(reader):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "packaging/millrace.service")
    service = {key: value.replace("%h", "~") for key, value in unit["Service"].items()}
    log = reader.home / "Library/Logs/millrace.log"
    as_systemd = f"set -a; . {service['environmentfile'][1:]}; exec {service['execstart']} 2> {log}"
    agent = plistlib.loads((ROOT / "packaging/local.millrace.plist").read_bytes())
    reader.run("mkdir -p .config Library/Logs")
    (reader.home / ".config/millrace.env").write_text('MILLRACE_FLAGS="--demo --port 0"\n')
    for command in ["sh", "-c", as_systemd], agent["ProgramArguments"]:
        log.write_text("")
        with subprocess.Popen(command, env=reader.env) as server:
            wait_until(lambda: "listening on" in log.read_text() or server.poll())
            server.terminate()
        assert server.returncode == 0 and "[serve] stopped" in log.read_text()


def test_the_package_has_every_file_that_is_built_in():
    listing = ["cargo", "package", "--list", "--allow-dirty"]
    packaged = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    built_in = {
        (source.parent / path).resolve().relative_to(ROOT.resolve())
        for source in ROOT.glob("src/**/*.rs")
        for path in re.findall(r'include_(?:str|bytes)!\("([^"]+)"\)', source.read_text())
    }
    needed = {str(path) for path in built_in if path.parts[0] != "tests"}
    assert needed and needed <= set(packaged)
