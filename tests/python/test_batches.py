"""The Batch API through the real client, and shards on a real Ray cluster."""

import hashlib
import importlib
import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from conftest import make_model
from harness import BINARY, LETTERS, ROOT, chat, millrace, wait_until

CHAT = "/v1/chat/completions"


def lines(count, tokens):
    def line(number):
        body = chat(f"Item {number}", max_tokens=tokens + number, logit_bias=LETTERS, temperature=1)
        return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": CHAT, "body": body})

    return "".join(f"{line(number)}\n" for number in range(count)).encode()


def submit(client, content):
    file = client.files.create(file=("night.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename) == (len(content), "night.jsonl")
    return client.batches.create(
        input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata={"month": "May"}
    )


def until(client, batch, condition):
    return wait_until(lambda: condition(now := client.batches.retrieve(batch.id)) and now, 120)


def test_a_batch_survives_a_kill_and_gives_what_the_command_gives(start, tmp_path):
    content, first = lines(30, 50), start()
    batch = submit(first.client, content + b"not json\n")
    first.client.files.delete(batch.input_file_id)
    assert first.client.chat.completions.create(**chat("Meanwhile", max_tokens=3)).choices
    wait_until(lambda: first.metric("generated_tokens") > 750)
    first.kill()

    client = start().client
    done = until(client, batch, lambda now: now.status == "completed")
    assert (done.request_counts.completed, done.request_counts.failed) == (30, 1)
    assert done.metadata == {"month": "May"} and done.completed_at >= done.created_at
    (tmp_path / "in").write_bytes(content)
    millrace("batch", "in", "--output=out", "--model-root=model", cwd=tmp_path)
    assert client.files.content(done.output_file_id).content == (tmp_path / "out").read_bytes()
    assert json.loads(client.files.content(done.error_file_id).text)["error"]["line"] == 31
    assert {file.id for file in client.files.list()} == {done.output_file_id, done.error_file_id}


def test_batches_are_listed_cancelled_and_refused_as_the_client_expects(start):
    client = start().client
    running, queued = (submit(client, lines(1, 1) + lines(3, 90_000)) for _ in range(2))
    until(client, running, lambda now: now.request_counts.completed == 1)
    assert [batch.id for batch in client.batches.list(limit=1)] == [queued.id, running.id]
    for batch in [queued, running]:
        client.batches.cancel(batch.id)
        ended = until(client, batch, lambda now: now.status == "cancelled")
    assert json.loads(client.files.content(ended.output_file_id).text)["custom_id"] == "r0"

    empty = until(client, submit(client, b"\n"), lambda now: now.status == "failed")
    assert "no requests" in empty.errors.data[0].message
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.files.create(file=("a", b"{}"), purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="endpoint"):
        client.batches.create(input_file_id="x", endpoint="/v1/embeddings", completion_window="24h")
    with pytest.raises(openai.NotFoundError):
        client.files.content("file-../../usage")


def test_a_batch_takes_no_place_in_the_queue(start):
    server = start("--queue=0")
    batch = submit(server.client, lines(8, 90_000))
    wait_until(lambda: server.metric("generated_tokens") > 0)
    assert server.call(CHAT, chat("Meanwhile", max_tokens=3))[0] == 200
    assert server.client.batches.retrieve(batch.id).status == "in_progress"


@pytest.fixture
def ray_job(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("ray_job")


@pytest.mark.parametrize("total_gib", [16, 64, 128, 1024])
def test_a_shard_keeps_its_machine_under_the_share_at_which_ray_kills(ray_job, total_gib):
    total = total_gib << 30
    others = 3 << 30
    for kill_share in [0.95, 0.8]:
        used = others + ray_job.memory_ceiling_bytes(total - others, total, kill_share)
        assert kill_share - 0.03 < used / total < kill_share - 0.01
    with pytest.raises(ray_job.ShardError, match="nearly full"):
        ray_job.memory_ceiling_bytes(total // 20, total, 0.95)


def test_a_shard_gets_a_memory_ceiling_unless_the_user_has_set_one(ray_job):
    [flag] = ray_job.memory_flags(BINARY, ["--gpu-memory=8GB"])
    assert 0 < int(flag.removeprefix("--memory=")) < 0.95 * ray_job.total_memory_bytes()
    assert ray_job.memory_flags(BINARY, ["--memory", "8GB"]) == []
    assert ray_job.memory_flags(BINARY, ["--memory=8GB"]) == []


def test_merged_results_replace_only_a_jobs_own_unchanged_results(ray_job, tmp_path, capsys):
    output = tmp_path / "out.csv"

    def publish(results):
        receipt = {"results_sha256": hashlib.sha256(results).hexdigest()}
        ray_job.publish(output, ray_job.Shard(results, receipt))

    output.write_bytes(b"a workbook")
    (tmp_path / "out.csv.receipt.json").write_bytes(b"[1, 2]")
    publish(b"first")
    assert "out.kept-1.csv" in capsys.readouterr().err
    publish(b"second")
    assert capsys.readouterr().err == ""
    output.write_bytes(b"corrected")
    publish(b"third")

    assert (tmp_path / "out.csv.receipt.kept-1.json").read_bytes() == b"[1, 2]"
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*.csv")} == {
        "out.kept-1.csv": b"a workbook",
        "out.kept-2.csv": b"corrected",
        "out.csv": b"third",
    }


def test_merged_results_go_over_no_input_and_no_directory(ray_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["in.csv", "rubric.txt", "a.receipt.json", "old.csv"]:
        Path(name).write_text("x")
    Path("link.csv").symlink_to("in.csv")
    words = ["in.csv", "--rubric=rubric.txt", "--labels-file", "a.receipt.json", "long" * 100]
    for output in ["in.csv", "link.csv", "rubric.txt", "a"]:
        assert "is an input" in ray_job.refusal_of(Path(output), words), output
    assert "not an ordinary file" in ray_job.refusal_of(tmp_path, words)
    assert "no directory" in ray_job.refusal_of(Path("absent/out.csv"), words)
    assert ray_job.refusal_of(Path("old.csv"), words) is None


def test_a_batch_begun_under_another_spine_is_cancelled_with_its_results(start):
    first = start("--spine=int8")
    batch = submit(first.client, lines(1, 1) + lines(3, 90_000))
    until(first.client, batch, lambda now: now.request_counts.completed == 1)
    first.stop()

    client = start("--spine=bf16").client
    message = until(client, batch, lambda now: now.errors).errors.data[0].message
    assert "another --spine" in message and "cancel" in message and "--restart" not in message
    client.batches.cancel(batch.id)
    ended = until(client, batch, lambda now: now.status == "cancelled")
    assert json.loads(client.files.content(ended.output_file_id).text)["custom_id"] == "r0"
    assert ended.errors is None and ended.request_counts.completed == 1


def test_untidy_and_huge_lines_keep_their_ids_and_stay_within_the_memory(tmp_path):
    cases = [
        ("cut \ud83c", chat("Lunch \ud83c", max_tokens=1), None),
        ("cut \ud83d", chat("Lunch", max_tokens=1), "duplicate_custom_id"),
        ("misspelt", {"messages": [{"role": "user", "Content": "Hi"}]}, "invalid_request"),
        ("long", chat("a b " * 900_000), "context_length_exceeded"),
        ("longer", chat("a b " * 3_900_000), "context_length_exceeded"),
        ("many values", {"messages": [[0]] * 3_000_000}, "context_length_exceeded"),
    ]
    with (tmp_path / "in").open("w") as file:
        for name, body, _ in cases:
            print(json.dumps({"custom_id": name, "url": CHAT, "body": body}), file=file)
    command = [BINARY, "batch", "in", "--output=out", "--demo", "--threads=1", "--memory=200MB"]
    limited = ["prlimit", "--data=200000000", *command]
    assert subprocess.run(limited, cwd=tmp_path, check=False).returncode == 3
    results = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    assert [result["error"] and result["error"]["code"] for result in results] == [
        code for *_, code in cases
    ]
    names = [name for name, *_ in cases[2:]]
    assert [result["custom_id"] for result in results] == ["cut \ufffd"] * 2 + names


def test_two_ray_workers_of_which_one_is_killed_equal_a_single_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    make_model(tmp_path)
    (tmp_path / "in.jsonl").write_bytes(lines(12, 120))
    (tmp_path / "in.csv").write_text("\ufeffmemo;n\na;1\nb;2\nc;3\n")
    small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        workers = [cluster.add_node(resources={"millrace": 1}, **small) for _ in range(2)]
        for job in [["batch", "in.jsonl"], ["classify", "in.csv", "--labels=a,b"]]:
            job.append(f"--model-root={tmp_path}/model")
            script = [sys.executable, ROOT / "scripts/ray_job.py", f"--address={cluster.address}"]
            flags = [f"--millrace={BINARY}", f"--work={tmp_path}/work", "--shards=2"]
            driver = subprocess.Popen([*script, *flags, "--output=ray", "--", *job], cwd=tmp_path)
            if len(workers) == 2:
                journals = tmp_path / "work"
                wait_until(lambda at=journals: len(list(at.glob("*/*.journal"))) == 2, 120)
                cluster.remove_node(workers.pop(), allow_graceful=False)
            assert driver.wait(300) == 0
            millrace(*job, "--output=single", cwd=tmp_path)
            for name in ["", ".receipt.json"]:
                found, expected = (tmp_path / f"{run}{name}" for run in ["ray", "single"])
                assert found.read_bytes() == expected.read_bytes()
    finally:
        cluster.shutdown()
