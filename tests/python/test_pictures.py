"""Pictures through a server, and the vision weights through `setup`."""

import base64
import json
import shutil

import pytest
from harness import ROOT, Server, millrace
from test_setup import FULL, User

DATA = ROOT / "tests/data/vision"
CASES = {
    case["name"]: case for case in json.loads((DATA / "seeing.golden.json").read_text())["cases"]
}
LOOK = ["--file", str(DATA / "pictures/badge.png"), "--effort=none", "--max-new=1", "--json"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seeing")
    millrace("synth", "--vision", f"--config={DATA}/seeing.config.json", "shards", cwd=directory)
    return directory


def with_url(url):
    part = {"type": "image_url", "image_url": {"url": url, "detail": "low"}}
    return {"messages": [{"role": "user", "content": ["Hi", part]}], "max_tokens": 1}


def test_two_pictures_with_the_same_ids_get_their_own_answers_from_one_server(seeing):
    server = Server(seeing, "--spine=bf16", model="--model-root=shards")
    try:
        for case in CASES["one-image"], CASES["same-ids-other-image"]:
            request = case["request"] | {"max_tokens": 1}
            assert server.call("/tokenize", request)[1]["tokens"] == case["ids"]
            reply = server.call("/v1/chat/completions", request)[1]
            top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            expected = case["steps"][0]["top_logprobs"]
            assert [it["logprob"] for it in top[:5]] == pytest.approx(expected, abs=1e-3)
        assert "messages[0].content[1]: 140x112, 20 tokens, modelled" in server.log()

        flags = ["run", "--model-root=shards", "--spine=bf16", *LOOK]
        joined, alone = (
            json.loads(millrace(*flags, *more, cwd=seeing)) for more in ([], ["--alone"])
        )
        assert joined["logits_sha256"] == alone["logits_sha256"]

        png = (DATA / "pictures/badge.png").read_bytes()
        wrapped = "DATA:image/jpeg;base64," + base64.encodebytes(png).decode()
        assert server.call("/tokenize", with_url(wrapped))[0] == 200
        cut = "data:image/png;base64," + base64.b64encode(png[:300]).decode()
        for url in cut, "data:image/png;base64,!", f"{server.url}/health", LOOK[1]:
            status, reply = server.call("/v1/chat/completions", with_url(url))
            assert (status, reply["error"]["param"]) == (400, "messages[0].content[1]"), reply
    finally:
        server.stop()


def test_setup_fetches_the_vision_weights_also_for_an_existing_model(seeing, tmp_path):
    flags = ["run", "--model-root=shards", "--alone", *LOOK]
    expected = json.loads(millrace(*flags, cwd=seeing))["logits_sha256"]
    user = User(tmp_path, (seeing, expected))
    user.run(*FULL)
    for path in (user.root / "k3-resident/tensors").glob("vision_tower.*"):
        path.unlink()
    assert "Run `millrace setup`" in user.run("run", *LOOK, status=1)
    user.run("setup")
    assert user.json("run", *LOOK)["logits_sha256"] == expected

    text_only = shutil.ignore_patterns("model-0001[12]-*", "millrace")
    shutil.copytree(seeing / "shards", tmp_path / "copy", ignore=text_only)
    assert "Only its vision weights" in user.run(*FULL, "--model-root=copy")
    assert user.json("run", "--model-root=copy", *LOOK)["logits_sha256"] == expected
