"""The Batch API through the real client, and shards on a real Ray cluster."""

import json
import subprocess
import sys

import pytest
from conftest import make_model
from harness import BINARY, LETTERS, ROOT, chat, millrace, wait_until

import openai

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
    content, first = lines(30, 100), start()
    batch = submit(first.client, content + b"not json\n")
    first.client.files.delete(batch.input_file_id)
    assert first.client.chat.completions.create(**chat("Meanwhile", max_tokens=3)).choices
    wait_until(lambda: first.metric("generated_tokens") > 1500)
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


def test_two_ray_workers_of_which_one_is_killed_equal_a_single_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    make_model(tmp_path)
    (tmp_path / "in.jsonl").write_bytes(lines(12, 300))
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
