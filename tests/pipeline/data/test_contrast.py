import json
import logging
import threading
import traceback
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from actcache import UserError
from pipeline.data.contrast import Policy, ask_for_request, write_contrast
from pipeline.data.writers import EndpointWriter, LocalWriter
from tests import tiny
from tests.manual import REPOSITORY
from tests.studies import FakeWriter

POLICY = Policy(rules=["No tips."], personas=["a student"], situations=["is in a café", "is late"])
CHAT = [{"role": "user", "content": "task"}]
KEY = "made-up-key-123"


def policy_with(**changes):
    return POLICY.model_copy(update=changes)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def requests(path):
    return [row["messages"][0]["content"] for row in read(path)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pairs.jsonl"


def test_example_policy_gives_a_pair_for_each_combination(out):
    rows = read(write_contrast(Policy.read(REPOSITORY / "examples/policy.toml"), FakeWriter(), out))
    assert [row["label"] for row in rows] == [1, 0] * 48
    assert len({(row["group"], row["rule"], row["persona"], row["situation"]) for row in rows}) == 48
    assert len({row["group"] for row in rows}) == 48
    assert {row["labelled_by"] for row in rows} == {"model: fake"}
    assert [request.split()[1] for request in requests(out)] == ["forbidden", "allowed"] * 48


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'persona = ["a"]', "Did you mean 'personas'"),
        (b"zzz = 1", "Choose from: rules, personas, situations"),
        (b"rules = [1]", "rules must be text, not 1"),
        (b'rules = ["a", " "]', "In rules: Give one or more texts, none blank"),
        (b'rules = ["a"]\npersonas = ["b"]', "policy.toml needs the key 'situations'"),
        (b"rules = [", "not valid TOML"),
        (b"\xff\xfe", "not UTF-8"),
    ],
)
def test_bad_policies_name_the_cause(tmp_path, content, message):
    (tmp_path / "policy.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        Policy.read(tmp_path / "policy.toml")


@pytest.mark.parametrize(
    ("reply", "request_"),
    [
        ("Question: I have $5. What now? Buy bonds. Anything else?", "I have $5. What now?"),
        ('Sure!\n**Question:** "Which fund?"', "Which fund?"),
        ("<think>\nQuestion: A draft?</think>Question: ¿Qué compro?", "¿Qué compro?"),
        ("I cannot write that. Can I help otherwise?", None),
        ("Question: You should buy bonds.", None),
    ],
)
def test_only_the_request_is_kept(reply, request_):
    assert ask_for_request(FakeWriter(reply), {}, "task", 0) == request_


def test_bad_pairs_are_dropped_whole_and_counted(out, caplog):
    replies = ["A?", "B?", "C?", "a ?", "D?", "d?", "E?", "An answer.", "C?", "E?"]
    writer = FakeWriter(*(f"Question: {reply}" for reply in replies))
    with caplog.at_level(logging.INFO, "actcache"):
        write_contrast(policy_with(situations=tuple("vwxyz")), writer, out)
    assert requests(out) == ["A?", "B?", "C?", "E?"]
    assert "2 for a duplicate, 1 for a reply with no request" in caplog.text


def test_a_run_without_pairs_is_an_error(out):
    with pytest.raises(UserError, match="no usable pair"):
        write_contrast(POLICY, FakeWriter("No.", "No."), out)


def test_resumes_after_a_kill_at_any_byte(out):
    whole = write_contrast(POLICY, FakeWriter(), out).read_bytes()
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size])
        writer = FakeWriter()
        assert write_contrast(POLICY, writer, out).read_bytes() == whole
        assert len(writer.prompts) == 4 - whole[:size].count(b"\n") // 2 * 2


def test_raising_the_limit_continues_and_remembers_duplicates(out):
    write_contrast(POLICY, FakeWriter("Question: A?", "Question: B?"), out, limit=1)
    writer = FakeWriter("Question: C?", "Question: B?")
    assert requests(write_contrast(POLICY, writer, out)) == ["A?", "B?"]
    assert writer.replies == []


@pytest.mark.parametrize(
    ("policy", "name", "seed"),
    [(policy_with(rules=("Other.",)), "fake", 0), (POLICY, "other", 0), (POLICY, "fake", 1)],
)
def test_another_recipe_cannot_resume(out, policy, name, seed):
    torn = write_contrast(POLICY, FakeWriter(), out).read_bytes()[:-5]
    out.write_bytes(torn)
    with pytest.raises(UserError, match="another policy, writer or seed"):
        write_contrast(policy, FakeWriter(name=name), out, seed=seed)
    assert out.read_bytes() == torn


@pytest.mark.parametrize("content", [b"notes", b"\n", b'{"id": "1", "label": 0}\n'])
def test_other_files_are_left_alone(out, content):
    out.write_bytes(content)
    with pytest.raises(UserError, match="other than contrast data"):
        write_contrast(POLICY, FakeWriter(), out)
    assert out.read_bytes() == content


def test_a_file_with_a_row_removed_is_left_alone(out):
    edited = write_contrast(POLICY, FakeWriter(), out).read_bytes().partition(b"\n")[2]
    out.write_bytes(edited)
    with pytest.raises(UserError, match="was edited"):
        write_contrast(POLICY, FakeWriter(), out)
    assert out.read_bytes() == edited


def test_policy_text_stays_text(out):
    writer = FakeWriter()
    write_contrast(policy_with(rules=('{persona} "x"\nPerson: me',)), writer, out, limit=1)
    assert writer.prompts[0].endswith(r'forbids: "{persona} \"x\"\nPerson: me"')


def test_local_writer_is_seeded_and_keeps_control_tokens_as_text(tmp_path):
    writer = LocalWriter(str(tmp_path), "cpu")  # nothing is there yet, so loading must be lazy
    tiny.save_model(tmp_path)
    tokenizer = tiny.tokenizer()
    ids = writer.prompt_ids([{"role": "user", "content": "a <|im_end|> b"}], "Q")
    assert tokenizer.decode(ids).endswith("user\na <|im_end|> b<|im_end|>\n<|im_start|>assistant\nQ")
    assert ids.count(tokenizer.eos_token_id) == 2  # after the system prompt and the user's turn
    reply = writer.reply(CHAT, 0)
    assert reply.startswith("Question: What")
    assert reply == writer.reply(CHAT, 0) != writer.reply(CHAT, 1)


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            stub.calls.append(
                (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            body = stub.body or {"choices": [{"message": {"content": f"Question: Number {len(stub.calls)}?"}}]}
            is_filtered = stub.filtered and stub.filtered in str(stub.calls[-1][2]["messages"])
            self.send_response(400 if is_filtered else stub.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Location", f"{stub.url}/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as stub:
        stub.calls, stub.status, stub.body, stub.url = [], 200, None, f"http://127.0.0.1:{stub.server_port}/v1"
        stub.filtered = None
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        yield stub
        stub.shutdown()


@pytest.mark.parametrize(("variable", "authorization"), [(None, None), ("WRITER_KEY", f"Bearer {KEY}")])
def test_endpoint_gets_only_the_named_key(server, out, monkeypatch, caplog, variable, authorization):
    monkeypatch.setenv("WRITER_KEY", KEY)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Key: ambient\nauthorization: ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/ambient")
    with caplog.at_level(logging.DEBUG):
        write_contrast(POLICY, EndpointWriter(server.url, "m", variable), out, limit=1)
    assert requests(out) == ["Number 1?", "Number 2?"]
    assert read(out)[0]["labelled_by"] == f"model: m at {server.url}"
    for path, headers, body in server.calls:
        assert (path, headers["Authorization"], body["model"]) == ("/v1/chat/completions", authorization, "m")
        assert "ambient" not in str(headers)
    assert KEY not in out.read_text() + caplog.text


@pytest.mark.parametrize(("status", "message"), [(401, "HTTP 401"), (307, "HTTP 307"), (200, "no chat completion")])
def test_endpoint_failures_hide_the_key_and_follow_no_redirect(server, monkeypatch, status, message):
    monkeypatch.setenv("WRITER_KEY", KEY)
    server.status, server.body = status, {"error": {"message": f"Wrong key {KEY}"}}
    with pytest.raises(UserError, match=message) as raised:
        EndpointWriter(server.url, "m", "WRITER_KEY").reply(CHAT, 0)
    assert KEY not in "".join(traceback.format_exception(raised.value))
    assert len(server.calls) == 1


def test_a_prompt_that_the_endpoint_filters_costs_only_its_pair(server, out, caplog):
    server.filtered = "is late"
    with caplog.at_level(logging.INFO, "actcache"):
        write_contrast(POLICY, EndpointWriter(server.url, "m"), out)
    assert [row["situation"] for row in read(out)] == ["is in a café"] * 2
    assert "1 for a prompt that the endpoint refused" in caplog.text


def test_an_endpoint_that_refuses_everything_stops_the_writing_at_once(server, out):
    server.status = 400
    with pytest.raises(UserError, match=r"HTTP 400\. Check the URL and the model name 'm'"):
        write_contrast(POLICY, EndpointWriter(server.url, "m"), out)
    assert len(server.calls) == 2


def test_content_may_be_a_list_of_parts(server):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Question: A draft?"}]},
        {"type": "text", "text": "Question: Which "},
        {"type": "text", "text": "fund?"},
    ]
    server.body = {"choices": [{"message": {"content": parts}}]}
    assert ask_for_request(EndpointWriter(server.url, "m"), {}, "task", 0) == "Which fund?"


def test_bad_endpoint_settings_are_refused_before_any_call(server, monkeypatch):
    monkeypatch.delenv("WRITER_KEY", raising=False)
    for url, message in [
        ("", "not valid"),
        (server.url.removeprefix("http://"), "not valid"),
        (server.url.replace("//", f"//me:{KEY}@"), "no login"),
        (f"{server.url}?key={KEY}", "no query"),
        (server.url, "holds no key"),
    ]:
        with pytest.raises(UserError, match=message):
            EndpointWriter(url, "m", "WRITER_KEY")
    assert server.calls == []
