//! Commands that use a running `serve`.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::json;

use super::*;

const USING: &str = "[server] using the server at http://127.0.0.1:";
const ALONE: &str = "[note] running alone, since ";
/// A reply that never ends by itself.
const ENDLESS: &str = "--logit-bias=97=100";
/// Without one, `run` would wait for its piped input.
const PROMPT: &str = "--prompt=One";
const BATCH: [&str; 4] = ["batch", "in.jsonl", "--model-root=model", "--reasoning-effort=none"];
const CLASSIFY: [&str; 4] =
    ["classify", "in.csv", "--model-root=model", "--labels=tax,tax refund,rent"];

/// Killed when it is dropped.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    fn has_ended(&mut self) -> bool {
        self.0.try_wait().unwrap().is_some()
    }

    fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.0.id());
        succeed(Command::new("/bin/sh").args(["-c", &script]));
    }

    fn await_output(&mut self) {
        self.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    }

    /// Reads no further than `text`.
    #[track_caller]
    fn await_note(&mut self, text: &str) {
        let notes = BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap());
        assert!(notes.lines().any(|line| line.unwrap().contains(text)), "no note has {text}");
    }

    /// Closes its input, and returns the rest of its output.
    fn finish(mut self) -> Output {
        drop(self.0.stdin.take());
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        self.0.stdout.take().unwrap().read_to_end(&mut stdout).unwrap();
        self.0.stderr.take().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status: self.0.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn command(fixture: &Fixture, words: &[&str]) -> Command {
    let mut command = fixture.millrace();
    command.args(words);
    command
}

fn serve(fixture: &Fixture, flags: &[&str]) -> Process {
    let mut command = command(fixture, &["serve", "--port=0", "--model-root=model"]);
    let mut server = Process::start(command.arg("--threads=1").args(flags));
    server.await_note("[serve] listening");
    server
}

fn servers(fixture: &Fixture) -> Vec<Value> {
    let output = succeed(&mut command(fixture, &["status", "--json"]));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["servers"].as_array().unwrap().clone()
}

fn sockets(fixture: &Fixture) -> Vec<PathBuf> {
    fs::read_dir(fixture.path("home/run")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[track_caller]
fn assert_shared(output: &Output) {
    let notes = stderr(output);
    assert!(notes.contains(USING) && !notes.contains("[plan]"), "{notes}");
}

#[track_caller]
fn assert_alone(command: &mut Command, reason: &str) {
    let notes = stderr(&succeed(command));
    let note = notes.lines().find(|line| line.starts_with(ALONE));
    assert!(note.is_some_and(|note| note.contains(reason)), "{notes}");
    assert!(notes.contains("[plan]") && !notes.contains(USING), "{notes}");
}

#[track_caller]
fn assert_server_was_lost(output: &Output, remedy: &str) {
    let notes = stderr(output);
    assert_eq!(output.status.code(), Some(1), "{notes}");
    assert!(notes.contains("millrace: the server (pid ") && notes.contains(remedy), "{notes}");
}

fn tool() -> Value {
    let properties = json!({ "kind": { "enum": ["tax", "rent"] }, "paid": { "type": "boolean" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["kind"] });
    json!({ "type": "function", "function": { "name": "book", "parameters": parameters } })
}

/// Inputs for both jobs, with every kind of request that crosses the socket differently.
fn with_jobs() -> Fixture {
    let fixture = Fixture::shallow();
    let chat = |number: usize| json!([{ "role": "user", "content": format!("Item {number}") }]);
    let line = |number: usize| {
        let mut body = match number % 6 {
            0 => json!({ "prompt": format!("Item {number}"), "logprobs": 2, "echo": true }),
            1 => json!({ "messages": chat(number), "n": 2, "seed": 7, "temperature": 0.7 }),
            2 => json!({ "messages": chat(number), "response_format": { "type": "json_object" } }),
            3 => json!({ "messages": chat(number), "tools": [tool()], "tool_choice": "required" }),
            4 => json!({ "messages": chat(number), "logprobs": true, "top_logprobs": 3 }),
            _ => json!({ "messages": chat(number), "temperature": 1, "top_p": 0.9 }),
        };
        body["max_tokens"] = (4 + 12 * number).into();
        let url = if number.is_multiple_of(6) { "/v1/completions" } else { "/v1/chat/completions" };
        format!("{}\n", json!({ "custom_id": format!("r{number}"), "url": url, "body": body }))
    };
    fs::write(fixture.path("in.jsonl"), String::from_iter((0..12).map(line))).unwrap();
    let rows = (0..20).map(|row| format!("{row:03},\"Paid {}, net\"\n", row * 37));
    fs::write(fixture.path("in.csv"), format!("id,Memo\n{}", String::from_iter(rows))).unwrap();
    fixture
}

fn job(fixture: &Fixture, words: [&str; 4], output: &str) -> Command {
    let mut command = command(fixture, &words);
    command.args(["--output", output]);
    command
}

/// A job's output and its receipt.
fn results(fixture: &Fixture, output: &str) -> [String; 2] {
    [output.into(), format!("{output}.receipt.json")]
        .map(|name| fs::read_to_string(fixture.path(&name)).unwrap())
}

/// Starts a job afresh, and returns once it has journaled a result or has ended.
fn start_job(fixture: &Fixture, words: [&str; 4], output: &str) -> Process {
    let journal = fixture.path(&format!("{output}.journal"));
    let mut process = Process::start(job(fixture, words, output).arg("--restart"));
    process.await_note(USING);
    let has_result = || fs::read_to_string(&journal).is_ok_and(|text| text.contains(" done "));
    wait_until(|| has_result() || process.has_ended());
    process
}

#[test]
fn run_gives_the_same_answer_through_a_server() {
    let fixture = Fixture::tiny();
    let messages = json!([{ "role": "user", "content": "Book it." }]);
    let body = json!({ "messages": messages, "tools": [tool()], "tool_choice": "required" });
    fs::write(fixture.path("tools.json"), body.to_string()).unwrap();
    fs::write(fixture.path("schema.json"), tool()["function"]["parameters"].to_string()).unwrap();
    let cases: [&[&str]; 4] = [
        &["--prompt=One, two", "--top=3", "--logprobs=2"],
        &["--ids=1,2,3", "--temperature=0.9", "--seed=5", "--top-p=0.8", "--logit-bias=97=1.1"],
        &["--chat", "--prompt=Book it.", "--schema=schema.json", "--thinking-budget=3"],
        &["--messages=tools.json", "--reasoning-effort=none"],
    ];
    let _server = serve(&fixture, &[]);
    for flags in cases {
        let run = |more: &[&str]| succeed(fixture.run(flags).arg("--max-new=40").args(more));
        let shared = run(&["--json"]);
        assert_shared(&shared);
        let [shared, alone] = [shared, run(&["--json", "--alone"])].map(|output| {
            let mut answer: Value = serde_json::from_slice(&output.stdout).unwrap();
            let stats = answer["stats"].take();
            let keys = |value: &Value| Vec::from_iter(value.as_object().unwrap().keys().cloned());
            assert!(stats["passes"].as_u64() > Some(0), "{stats}");
            (answer.to_string(), keys(&stats), keys(&stats["drives"][0]))
        });
        assert_eq!(shared, alone, "{flags:?}");
    }
    let text = |flags: &[&str]| succeed(fixture.run(flags).args(["--max-new=9", "--stats"]));
    let shared = text(&[]);
    assert_eq!(shared.stdout, text(&["--alone"]).stdout);
    assert!(stderr(&shared).contains("and states saved on disk"));
    assert!(stderr(&shared).contains("through a running server\n[stats] generated=9"));
    assert_refused(&mut fixture.run(&["--ids=999999"]), "out of range", "Use ids from 0");
    assert_refused(&mut fixture.run(&["--temperature=NaN"]), "NaN", "from 0 to 2");
}

#[test]
fn a_chat_gives_the_same_answers_through_a_server() {
    let fixture = Fixture::tiny();
    let _server = serve(&fixture, &[]);
    let chat = |flags: &[&str]| {
        let words = ["chat", "--model-root=model", "--max-new=16", "--thinking-budget=4"];
        let mut chat = Process::start(command(&fixture, &words).args(flags));
        chat.0.stdin.as_mut().unwrap().write_all(b"One?\nTwo?\n/retry\n").unwrap();
        let output = chat.finish();
        assert!(output.status.success(), "{}", stderr(&output));
        (output, fs::read(fixture.path("home/chat/last.json")).unwrap())
    };
    let (shared, shared_transcript) = chat(&[]);
    let (alone, alone_transcript) = chat(&["--alone"]);
    assert_shared(&shared);
    assert_eq!(shared.stdout, alone.stdout);
    assert_eq!(shared_transcript, alone_transcript);
}

#[test]
fn a_job_gives_the_same_bytes_through_a_server_with_a_kill_of_either() {
    let fixture = with_jobs();
    // Narrow passes make results come a few at a time.
    let start_server = || serve(&fixture, &["--pass-rows=100"]);
    for (words, extension) in [(BATCH, "jsonl"), (CLASSIFY, "csv")] {
        let [alone, calm, killed] =
            ["alone", "calm", "killed"].map(|name| format!("{name}.{extension}"));
        succeed(&mut job(&fixture, words, &alone));
        let expected = results(&fixture, &alone);
        let journal = fixture.path(&format!("{killed}.journal"));

        let mut server = start_server();
        let output = succeed(&mut job(&fixture, words, &calm));
        assert_shared(&output);
        assert_eq!(results(&fixture, &calm), expected);
        let totals = &servers(&fixture)[0]["totals"];
        let costs = format!(" s, {} passes, {} rows, ", totals["passes"], totals["rows"]);
        assert!(stderr(&output).contains(&costs), "{costs} {}", stderr(&output));

        // A job that finishes before its kill is started again.
        while !journal.exists() {
            drop(start_job(&fixture, words, &killed));
        }
        let resumed = succeed(&mut job(&fixture, words, &killed));
        assert_shared(&resumed);
        assert_eq!(results(&fixture, &killed), expected);

        while !journal.exists() {
            let process = start_job(&fixture, words, &killed);
            drop(server);
            let output = process.finish();
            if !output.status.success() {
                assert_server_was_lost(&output, "Run the same command again, which resumes");
            }
            server = start_server();
        }
        let resumed = succeed(&mut job(&fixture, words, &killed));
        assert!(stderr(&resumed).contains("resuming with"), "{}", stderr(&resumed));
        assert_eq!(results(&fixture, &killed), expected);
    }
}

#[test]
fn run_and_chat_fail_and_lose_nothing_when_the_server_stops() {
    let fixture = Fixture::tiny();
    for signal in ["KILL", "TERM"] {
        let server = serve(&fixture, &[]);
        let mut run = Process::start(&mut fixture.run(&[PROMPT, ENDLESS]));
        let words = ["chat", "--model-root=model", "--reasoning-effort=none", ENDLESS];
        let mut chat = Process::start(&mut command(&fixture, &words));
        writeln!(chat.0.stdin.as_mut().unwrap(), "{signal}?").unwrap();
        run.await_output();
        chat.await_output();
        server.signal(signal);
        assert_server_was_lost(&run.finish(), "Run the same command again");
        let chat = chat.finish();
        assert_server_was_lost(&chat, "Start the chat again, and /load");
        let kept = read_json(&fixture.path("home/chat/last.json"));
        assert_eq!(kept["messages"][0]["content"], format!("{signal}?"));
        let shown = format!("a{}", String::from_utf8_lossy(&chat.stdout).trim_end());
        assert_eq!(kept["messages"][1]["content"], shown);
    }
}

#[test]
fn a_suspended_killed_or_interrupted_command_does_not_hold_up_the_server() {
    let fixture = Fixture::tiny();
    let _server = serve(&fixture, &[]);
    let active = || servers(&fixture)[0]["interactive"]["active"].clone();
    // Its events soon fill the socket's buffer.
    let mut suspended =
        Process::start(&mut fixture.run(&[PROMPT, ENDLESS, "--json", "--logprobs=200"]));
    suspended.await_note(USING);
    wait_until(|| active() == 1);
    suspended.signal("STOP");
    assert_shared(&succeed(&mut fixture.run(&[ENDLESS, "--max-new=150"])));
    drop(suspended);
    wait_until(|| active() == 0);

    let mut interrupted = Process::start(&mut fixture.run(&[PROMPT, ENDLESS]));
    interrupted.await_output();
    interrupted.signal("INT");
    let output = interrupted.finish();
    assert_eq!(output.status.code(), Some(130), "{}", stderr(&output));
    wait_until(|| active() == 0);
}

#[test]
fn a_flag_that_the_server_cannot_honour_is_named_and_the_command_runs_alone() {
    let fixture = with_jobs();
    fs::create_dir(fixture.path("empty")).unwrap();
    let _server = serve(&fixture, &["--threads=2", "--draft=lookup"]);
    let run = |flags: &[&str]| fixture.run(&[flags, &["--max-new=1"]].concat());
    for flag in [
        "--threads=1",
        "--memory=1GB",
        "--states=off",
        "--states=memory",
        "--states-size=1GB",
        "--pass-rows=7",
        "--draft=off",
        "--draft-depth=2",
        "--drive=empty",
        "--most-drives=1",
        "--max-read-rate=model=900MB/s",
        "--reader=threads",
    ] {
        let name = flag.split_once('=').unwrap().0;
        assert_alone(&mut run(&[flag]), &format!("cannot honour {name}"));
    }
    assert_alone(run(&[]).env("K3_DSPARK", "off"), "cannot honour K3_DSPARK");
    assert_alone(&mut run(&["--spine=bf16"]), "has --spine int8");
    assert_alone(&mut command(&fixture, &["run", "--demo", "--max-new=1"]), "another model");
    let forecast = succeed(job(&fixture, CLASSIFY, "out.csv").arg("--dry-run"));
    assert!(stderr(&forecast).contains("cannot honour --dry-run"));
    assert!(stderr(&succeed(&mut run(&["--alone"]))).contains("[plan]"));
    let words = ["benchmark", "--model-root=model", "--reps=1", "--tokens=2", "--arm=one="];
    let benchmark = succeed(command(&fixture, &words).arg("--arm=two=--states disk"));
    assert!(stderr(&benchmark).contains("always runs alone"));
    assert_eq!(servers(&fixture)[0]["totals"]["passes"], 0);

    let same = ["--threads=2", "--draft=lookup", "--device=cpu", "--states=disk", "--kernels=auto"];
    assert_shared(&succeed(&mut run(&same)));
}

#[test]
fn a_command_finds_the_server_of_its_own_model_and_spine() {
    let fixture = Fixture::tiny();
    let _int8 = serve(&fixture, &[]);
    let bf16 = serve(&fixture, &["--spine=bf16"]);
    symlink("model", fixture.path("link")).unwrap();
    let output = succeed(&mut fixture.run(&["--model-root=link", "--spine=bf16", "--max-new=2"]));
    assert_shared(&output);
    assert!(stderr(&output).contains(&format!("(pid {})", bf16.0.id())));

    fs::rename(fixture.path("model"), fixture.path("first")).unwrap();
    assert_alone(&mut fixture.run(&["--model-root=first", "--max-new=1"]), "another model");
    succeed(fixture.millrace().args(["synth", "--preset", "tiny", "--seed", "2", "model"]));
    assert_alone(&mut fixture.run(&["--max-new=1"]), "files have changed");
}

#[test]
fn the_demo_is_shared_even_from_a_home_too_long_for_a_socket() {
    let fixture = Fixture::empty();
    let in_long_home = |words: &[&str]| {
        let mut command = command(&fixture, words);
        command.env("MILLRACE_HOME", fixture.path(&"h".repeat(150)));
        command
    };
    let mut server = Process::start(&mut in_long_home(&["serve", "--demo", "--port=0"]));
    server.await_note("[serve] listening");
    assert_shared(&succeed(&mut in_long_home(&["run", "--demo", "--max-new=2"])));
}

#[test]
fn a_server_that_is_loading_is_waited_for() {
    let fixture = Fixture::tiny();
    let expected = succeed(&mut fixture.run(&[PROMPT, "--max-new=4"])).stdout;
    // Loading waits at this named pipe until the test opens it too.
    let mut trunk = fs::read_dir(fixture.path("model/millrace/trunk-int8")).unwrap();
    let gate = trunk.next().unwrap().unwrap().path();
    fs::remove_file(&gate).unwrap();
    succeed(Command::new("mkfifo").arg(&gate));
    let words = ["serve", "--port=0", "--model-root=model"];
    let mut server = Process::start(&mut command(&fixture, &words));
    server.await_note("[plan]");
    assert_eq!(servers(&fixture)[0]["state"], "loading");
    let mut run = Process::start(&mut fixture.run(&[PROMPT, "--max-new=4"]));
    run.await_note("[server] waiting until it has loaded");
    let _opened = fs::File::options().write(true).open(&gate).unwrap();
    assert_eq!(run.finish().stdout, expected);
}

#[test]
fn the_socket_is_private_and_outlives_no_server() {
    let fixture = Fixture::tiny();
    let directory = fixture.path("home/run");
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let set_mode =
        |mode| fs::set_permissions(&directory, fs::Permissions::from_mode(mode)).unwrap();
    fs::create_dir_all(&directory).unwrap();
    set_mode(0o755);
    let server = serve(&fixture, &[]);
    assert_eq!([mode(&directory), mode(&sockets(&fixture)[0])], [0o700, 0o600]);
    set_mode(0o777);
    let notes = stderr(&succeed(&mut fixture.run(&["--max-new=1"])));
    assert!(notes.contains("other users may write") && !notes.contains(USING), "{notes}");
    set_mode(0o700);

    drop(server);
    assert_eq!(sockets(&fixture).len(), 1);
    let notes = stderr(&succeed(&mut fixture.run(&["--max-new=1"])));
    assert!(notes.contains("[plan]") && !notes.contains("server"), "{notes}");
    assert!(sockets(&fixture).is_empty());

    let server = serve(&fixture, &[]);
    server.signal("TERM");
    assert!(server.finish().status.success());
    assert!(sockets(&fixture).is_empty());
}

#[test]
fn a_server_of_another_version_is_listed_and_not_used() {
    let fixture = Fixture::tiny();
    fs::create_dir_all(fixture.path("home/run")).unwrap();
    fs::set_permissions(fixture.path("home/run"), fs::Permissions::from_mode(0o700)).unwrap();
    let later = UnixListener::bind(fixture.path("home/run/9.sock")).unwrap();
    let hello = json!({ "millrace_protocol": 99, "arithmetic": 1, "version": "9.0.0", "pid": 9 });
    std::thread::spawn(move || {
        for stream in later.incoming().take(2) {
            writeln!(stream.unwrap(), "{hello}").unwrap();
        }
    });
    assert_alone(&mut fixture.run(&["--max-new=1"]), "another build of millrace (9.0.0");
    assert_eq!(
        servers(&fixture),
        [json!({ "state": "other_version", "pid": 9, "version": "9.0.0" })]
    );
}

#[test]
fn status_lists_a_server_and_its_work_or_says_that_there_is_none() {
    let fixture = Fixture::tiny();
    let text = || String::from_utf8(succeed(&mut command(&fixture, &["status"])).stdout).unwrap();
    assert!(text().starts_with("No server is running.") && servers(&fixture).is_empty());

    let server = serve(&fixture, &[]);
    succeed(&mut fixture.run(&[ENDLESS, "--max-new=5"]));
    let [listed] = &servers(&fixture)[..] else { panic!() };
    assert_eq!(listed["pid"], server.0.id());
    assert_eq!(
        [&listed["state"], &listed["model"], &listed["spine"]],
        ["ready", "made-up", "int8"]
    );
    assert_eq!(listed["path"].as_str(), fixture.path("model").canonicalize().unwrap().to_str());
    assert_eq!(listed["totals"]["generated_tokens"], 5);
    assert!(listed["memory"]["resident_bytes"].as_u64() > Some(0));

    let body = json!({ "prompt": "a", "logit_bias": { "97": 100 }, "max_tokens": 1_000_000 });
    let line = json!({ "custom_id": "a", "url": "/v1/completions", "body": body });
    fs::write(fixture.path("in.jsonl"), line.to_string()).unwrap();
    let _job = Process::start(&mut job(&fixture, BATCH, "out.jsonl"));
    wait_until(|| servers(&fixture)[0]["bulk"]["active"] == 1);
    let text = text();
    let heading = format!("{}, pid {}", listed["address"].as_str().unwrap(), listed["pid"]);
    for part in [&heading, "Interactive  0 active, 0 waiting", "Bulk         1 active, 0 waiting"] {
        assert!(text.contains(part), "{text}");
    }
}
