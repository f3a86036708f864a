mod reuse;

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use super::*;

/// Chats with one system prompt, and completions; greedy, seeded and unseeded.
fn requests(count: usize, max_tokens: usize) -> Vec<Value> {
    let request = |number: usize| {
        let mut body = json!({ "max_tokens": max_tokens + number % 5, "temperature": number % 2 });
        let text = format!("Item {number}");
        match number % 4 {
            0 => {
                (body["prompt"], body["logprobs"], body["echo"]) =
                    (text.into(), 2.into(), number.is_multiple_of(8).into())
            }
            _ => {
                body["messages"] = json!([{ "role": "system", "content": "Check." }, { "role": "user", "content": text }])
            }
        }
        match number % 8 {
            1 => (body["n"], body["seed"]) = (2.into(), 7.into()),
            2 => body["response_format"] = json!({ "type": "json_object" }),
            5 => body["logprobs"] = true.into(),
            _ => {}
        }
        let url = if number.is_multiple_of(4) { "/v1/completions" } else { "/v1/chat/completions" };
        json!({ "custom_id": format!("r{number}"), "method": "POST", "url": url, "body": body })
    };
    (0..count).map(request).collect()
}

impl Fixture {
    fn write_lines(&self, name: &str, lines: &[impl ToString]) {
        fs::write(
            self.path(name),
            String::from_iter(lines.iter().map(|line| line.to_string() + "\n")),
        )
        .unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn batch(&self, input: &str, output: &str) -> Command {
        let mut command = self.millrace();
        command.args([
            "batch",
            input,
            "--output",
            output,
            "--model-root",
            "model",
            "--reasoning-effort",
            "none",
        ]);
        command
    }

    fn classify(&self, input: &str, output: &str) -> Command {
        let mut command = self.millrace();
        command.args([
            "classify",
            input,
            "--output",
            output,
            "--model-root",
            "model",
            "--labels",
            "tax,tax refund,rent",
        ]);
        command
    }

    fn with_ledger(rows: usize) -> Self {
        let fixture = Self::shallow();
        let lines = (0..rows).map(|row| format!("{row:03},\"Paid {}, net\"", row * 37));
        fixture.write_lines(
            "in.csv",
            &Vec::from_iter(["id,Memo".to_owned()].into_iter().chain(lines)),
        );
        fixture
    }
}

#[track_caller]
fn assert_status(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{}", stderr(&output));
    stderr(&output) + &String::from_utf8_lossy(&output.stdout)
}

/// Kills the job 30 times at random moments, some just after its journal has grown, and then lets it finish.
/// A job that finishes sooner starts again. Each output must be `expected`.
fn finish_despite_kills(mut command: Command, output: &Path, expected: &str, most_ms: u64) {
    let journal = output.with_added_extension("journal");
    let mut kills = 0;
    let size = || fs::metadata(&journal).map_or(0, |file| file.len());
    for round in 0_u64.. {
        let before = size();
        let mut child = command.stderr(Stdio::null()).spawn().unwrap();
        while (kills >= 30 || (round % 4 == 0 && size() <= before))
            && child.try_wait().unwrap().is_none()
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::sleep(Duration::from_millis(round.wrapping_mul(0x9e37_79b9) % most_ms));
        let status = child.kill().and_then(|()| child.wait()).unwrap().code();
        kills += usize::from(status.is_none());
        if status.is_some() {
            assert!(
                status == Some(0)
                    && fs::read_to_string(output).unwrap() == expected
                    && !journal.exists()
            );
            if kills >= 30 {
                return;
            }
            fs::remove_file(output).unwrap();
            fs::remove_file(output.with_added_extension("cache")).unwrap();
        }
    }
}

#[test]
fn each_line_gets_the_answer_that_it_gets_alone_and_shards_join_to_the_whole() {
    let fixture = Fixture::shallow();
    let lines = requests(9, 6);
    fixture.write_lines("in", &lines);
    succeed(&mut fixture.batch("in", "out"));
    let alone = |line: &Value| {
        fixture.write_lines("one", &[line]);
        succeed(fixture.batch("one", "one.out").args(["--draft", "off", "--states", "off"]));
        fixture.read("one.out")
    };
    assert_eq!(String::from_iter(lines.iter().map(alone)), fixture.read("out"));
    let shard = |shard| {
        succeed(fixture.batch("in", "part").args(["--shard", shard]));
        fixture.read("part")
    };
    assert_eq!(["1/2", "2/2"].map(shard).concat(), fixture.read("out"));

    let first: Value = serde_json::from_str(fixture.read("out").lines().nth(4).unwrap()).unwrap();
    assert_eq!(
        first["response"]["body"]["choices"][0]["text"],
        fixture.json(&["--prompt", "Item 4", "--max-new", "10"])["text"]
    );
}

#[test]
fn thirty_kills_change_no_byte_of_a_batch_or_its_receipt() {
    let fixture = Fixture::shallow();
    fixture.write_lines("in", &requests(16, 150));
    succeed(&mut fixture.batch("in", "calm"));
    finish_despite_kills(
        fixture.batch("in", "killed"),
        &fixture.path("killed"),
        &fixture.read("calm"),
        250,
    );
    assert_eq!(fixture.read("killed.receipt.json"), fixture.read("calm.receipt.json"));
    assert!(assert_status(&mut fixture.batch("in", "killed"), 0).contains("already complete"));
}

#[test]
fn thirty_kills_change_no_byte_of_what_is_extracted() {
    let fixture = Fixture::empty();
    fs::create_dir(fixture.path("in")).unwrap();
    for number in 1..=4 {
        let text = format!(
            "Invoice INV-{number} from Acme Ltd, dated 2026-03-0{number}, total {number}20.50"
        );
        fixture.write_lines(&format!("in/{number}.txt"), &[text]);
    }
    let extract = |output: &str| {
        let mut command = fixture.millrace();
        command.env("TMPDIR", fixture.path(""));
        command.args([
            "extract",
            "in",
            "--demo",
            "--fields",
            "vendor,date:date,total:number",
            "--output",
            output,
        ]);
        command
    };
    let started = std::time::Instant::now();
    succeed(&mut extract("calm.csv"));
    let most_ms = started.elapsed().as_millis() as u64 / 2;
    finish_despite_kills(
        extract("killed.csv"),
        &fixture.path("killed.csv"),
        &fixture.read("calm.csv"),
        most_ms,
    );
}

#[test]
fn thirty_kills_change_no_byte_of_the_labels() {
    let fixture = Fixture::with_ledger(30);
    succeed(&mut fixture.classify("in.csv", "calm.csv"));
    let mut command = fixture.classify("in.csv", "killed.csv");
    command.args(["--pass-rows", "300", "--threads", "1"]);
    finish_despite_kills(command, &fixture.path("killed.csv"), &fixture.read("calm.csv"), 150);
}

#[test]
fn a_full_disk_or_a_deadline_stops_it_resumably_and_a_changed_input_or_model_is_noticed() {
    let fixture = Fixture::shallow();
    let lines = requests(12, 4);
    fixture.write_lines("in", &lines);
    succeed(&mut fixture.batch("in", "calm"));
    assert!(
        assert_status(fixture.batch("in", "out").args(["--until", "2020-01-01 07:00"]), 4)
            .contains("deadline")
    );
    let mut cramped = fixture.batch("in", "out");
    let limit = libc::rlimit { rlim_cur: 5000, rlim_max: 5000 };
    // SAFETY: `setrlimit` is safe to call between fork and exec, and is given a valid limit.
    unsafe {
        cramped.pre_exec(move || {
            if libc::setrlimit(libc::RLIMIT_FSIZE, &limit) == 0 {
                Ok(())
            } else {
                Err(std::io::Error::last_os_error())
            }
        })
    };
    assert_refused(&mut cramped, "cannot write", "the work so far is kept");
    assert!(!fixture.path("out").exists());

    fixture.write_lines("changed", &lines[1..]);
    assert_refused(&mut fixture.batch("changed", "out"), "input file has changed", "--restart");
    assert_refused(
        fixture.batch("in", "out").args(["--spine", "bf16"]),
        "another --spine",
        "--restart",
    );
    fs::rename(fixture.path("model"), fixture.path("first")).unwrap();
    succeed(fixture.millrace().args(["synth", "--preset", "tiny", "--seed", "2", "model"]));
    assert_refused(&mut fixture.batch("in", "out"), "another model", "--restart");
    fs::remove_dir_all(fixture.path("model"))
        .and_then(|()| fs::rename(fixture.path("first"), fixture.path("model")))
        .unwrap();
    assert!(assert_status(&mut fixture.batch("in", "out"), 0).contains("resuming with"));
    assert_eq!(fixture.read("out"), fixture.read("calm"));
    assert_refused(&mut fixture.batch("in", "in"), "is the input", "another file");
}

#[test]
fn a_bad_line_fails_alone_with_its_number_and_a_dry_run_finds_it() {
    let fixture = Fixture::shallow();
    let good = requests(2, 2);
    let with = |key: &str, value: Value| {
        let mut line =
            json!({ "custom_id": key, "url": "/v1/completions", "body": { "prompt": "a" } });
        line[key] = value;
        line.to_string()
    };
    let bad = [
        "{\"cut".into(),
        good[0].to_string(),
        with("url", "/v1/embeddings".into()),
        with("body", json!({ "prompt": "a", "n": 0 })),
        with("custom_id", Value::Null),
    ];
    let text = format!("\u{feff}{}\r\n\r\n{}\r\n{}", good[0], bad.join("\r\n"), good[1]);
    fs::write(fixture.path("in"), text).unwrap();
    let forecast = assert_status(fixture.batch("in", "out").arg("--dry-run"), 3);
    assert!(
        ["line 6: `n`", "of which 5 will fail", "Time ", "Reading ", "Memory "]
            .iter()
            .all(|part| forecast.contains(part)),
        "{forecast}"
    );
    assert!(!fixture.path("out.journal").exists());

    assert!(
        assert_status(&mut fixture.batch("in", "out"), 3).contains("line 3: it is not valid JSON")
    );
    let lines = Vec::from_iter(
        fixture.read("out").lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    assert_eq!(
        Value::from_iter(lines.iter().map(|line| line["error"]["line"].clone())),
        json!([null, 3, 4, 5, 6, 7, null])
    );
    assert_eq!(lines[6]["response"]["status_code"], 200);
    assert_status(&mut fixture.batch("in", "out"), 3);
}

#[test]
fn each_row_gets_the_probabilities_that_it_gets_alone_and_doubtful_ones_are_marked() {
    let fixture = Fixture::with_ledger(6);
    let labelled = |input: &str, flags: &[&str]| {
        succeed(fixture.classify(input, "out.jsonl").args(["--column", "memo"]).args(flags));
        Vec::from_iter(
            fixture
                .read("out.jsonl")
                .lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()),
        )
    };
    let rows = labelled("in.csv", &[]);
    for (number, row) in rows.iter().enumerate() {
        assert_eq!(
            labelled("in.csv", &["--shard", &format!("{}/6", number + 1)]),
            std::slice::from_ref(row)
        );
        let mut shares = ["p_tax", "p_tax refund", "p_rent"].map(|key| row[key].as_f64().unwrap());
        shares.sort_by(f64::total_cmp);
        assert!(
            row["id"] == format!("{number:03}")
                && row[format!("p_{}", row["label"].as_str().unwrap())] == shares[2]
        );
        assert!(
            (shares.iter().sum::<f64>() - 1.0).abs() < 1e-5
                && (row["margin"].as_f64().unwrap() - shares[2] + shares[1]).abs() < 1e-5
        );
    }
    let mut margins = Vec::from_iter(rows.iter().map(|row| row["margin"].as_f64().unwrap()));
    margins.sort_by(f64::total_cmp);
    let marked = labelled("in.csv", &["--review-below", &margins[3].to_string()]);
    assert!(
        marked.iter().all(|row| row["review"] == (row["margin"].as_f64().unwrap() < margins[3]))
            && margins[0] < margins[3]
    );

    fixture.write_lines("in.jsonl", &["{\"Memo\": \"Paid 0, net\"}", "{oops", "{\"Memo\": \" \"}"]);
    assert!(
        assert_status(&mut fixture.classify("in.jsonl", "out.csv"), 3)
            .contains("line 2: it is not a JSON object")
    );
    let lines = Vec::from_iter(fixture.read("out.csv").lines().map(str::to_owned));
    assert!(
        lines[1].ends_with(&format!("{:.6}", rows[0]["margin"].as_f64().unwrap()))
            && lines[2..] == [",,,,,", " ,,,,,"]
    );
}

#[test]
fn a_file_that_is_not_millraces_own_unchanged_output_is_kept() {
    let fixture = Fixture::with_ledger(2);
    for name in ["out.csv", "out.csv.journal", "out.csv.receipt.json"] {
        fixture.write_lines(name, &[name]);
    }
    let said = assert_status(&mut fixture.classify("in.csv", "out.csv"), 0);
    assert!(said.contains("out.kept-1.csv"), "{said}");
    assert_eq!(
        ["out.kept-1.csv", "out.csv.kept-1.journal", "out.csv.receipt.kept-1.json"]
            .map(|name| fixture.read(name)),
        ["out.csv\n", "out.csv.journal\n", "out.csv.receipt.json\n"]
    );

    let labelled = fixture.read("out.csv");
    succeed(fixture.classify("in.csv", "out.csv").arg("--decimal-comma"));
    assert!(!fixture.path("out.kept-2.csv").exists());
    let corrected = fixture.read("out.csv").replace("Paid 37", "Paid 73");
    fs::write(fixture.path("out.csv"), &corrected).unwrap();
    assert!(assert_status(&mut fixture.classify("in.csv", "out.csv"), 0).contains("has changed"));
    assert_eq!([fixture.read("out.kept-2.csv"), fixture.read("out.csv")], [corrected, labelled]);
}

#[test]
fn nothing_is_written_over_an_input() {
    let fixture = Fixture::with_ledger(2);
    fs::copy(fixture.path("in.csv"), fixture.path("a.journal")).unwrap();
    fs::hard_link(fixture.path("in.csv"), fixture.path("b.receipt.json")).unwrap();
    for (input, output) in [("a.journal", "a"), ("in.csv", "b")] {
        assert_refused(fixture.classify(input, output).arg("--restart"), "is the input", "another");
    }
    let mut command = fixture.classify("in.csv", "a.journal");
    assert_refused(command.arg("--instructions-file=a.journal"), "is the input", "another");
    let mut command = fixture.run(&["--prompt-file=a.journal", "--events-jsonl=a.journal"]);
    assert_refused(&mut command, "is an input", "another");
    assert_eq!(fixture.read("a.journal"), fixture.read("in.csv"));
    succeed(&mut fixture.run(&["--max-new=1", "--events-jsonl=a.journal"]));
    assert_eq!(fixture.read("a.kept-1.journal"), fixture.read("in.csv"));
}

#[test]
fn another_encoding_or_header_is_another_job() {
    let fixture = Fixture::shallow();
    fs::write(fixture.path("in.csv"), b"memo\ncaf\xe9\n").unwrap();
    let cases = [
        (&["--encoding=cp1251"][..], "\u{feff}memo,cafй"),
        (&[], "\u{feff}memo,café"),
        (&["--no-header"], "\u{feff}column 1,memo,café"),
    ];
    for (flags, expected) in cases {
        succeed(fixture.classify("in.csv", "out.csv").args(flags));
        let output = fixture.read("out.csv");
        let cells = output.lines().map(|line| line.split(',').next().unwrap());
        assert_eq!(Vec::from_iter(cells).join(","), expected);
    }
}

#[test]
fn a_quoted_file_sends_no_escapes_to_the_terminal() {
    let fixture = Fixture::shallow();
    fixture.write_lines("in.csv", &["a\x1b]0;title\x07\u{9b}b,c", "1,2"]);
    let said = assert_status(fixture.classify("in.csv", "out").arg("--column=memo"), 1);
    assert!(said.contains("a\u{fffd}]0;title\u{fffd}\u{fffd}b, c"), "{said:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_huge_row_is_refused_within_the_memory_ceiling() {
    let fixture = Fixture::tiny();
    for repeats in [1_400_000, 150_000] {
        fixture.write_lines("in.csv", &["memo", "Taxi", &"café bar ".repeat(repeats), "Rent"]);
        let (status, peak_kilobytes) = peak_memory(fixture.classify("in.csv", "out.csv"));
        assert!(status == 3 && (20_000..195_000).contains(&peak_kilobytes), "{peak_kilobytes} kB");
    }
}

/// The exit status under `--memory 200MB`, and the most kilobytes that were ever resident.
#[cfg(target_os = "linux")]
fn peak_memory(mut command: Command) -> (i32, i64) {
    // The kernel's figure starts at what the child holds before its exec. A hook makes that a fork's
    // copy of our present memory, where it would otherwise be our peak.
    // SAFETY: the hook does nothing.
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, || Ok(())) };
    #[expect(clippy::zombie_processes, reason = "`wait4` reaps it")]
    let child = command.args(["--memory", "200MB"]).stderr(Stdio::null()).spawn().unwrap();
    let mut status = 0;
    // SAFETY: `rusage` holds only integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to `status` and `usage`.
    let reaped = unsafe { libc::wait4(child.id() as i32, &mut status, 0, &mut usage) };
    assert!(reaped > 0 && libc::WIFEXITED(status), "{status}");
    (libc::WEXITSTATUS(status), usage.ru_maxrss)
}

#[test]
#[cfg(target_os = "linux")]
fn many_sequences_with_grammars_keep_to_the_memory_ceiling() {
    let fixture = Fixture::tiny();
    let body = |seed| json!({ "messages": [{ "role": "user", "content": "Go" }], "max_tokens": 1, "seed": seed, "response_format": { "type": "json_object" } });
    let line = |number: usize| json!({ "custom_id": number.to_string(), "url": "/v1/chat/completions", "body": body(number) });
    fixture.write_lines("in", &Vec::from_iter((0..1200).map(line)));
    let (status, peak_kilobytes) = peak_memory(fixture.batch("in", "out"));
    assert!(status == 0 && (20_000..195_000).contains(&peak_kilobytes), "{peak_kilobytes} kB");
}
