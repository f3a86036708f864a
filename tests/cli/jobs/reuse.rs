//! Nothing is computed twice, and the output does not show it.

use super::*;

/// The rows that a job has computed, by its last line; 0 if it has not loaded the model.
fn rows_of(command: &mut Command) -> usize {
    let said = stderr(&succeed(command));
    let Some((before, _)) = said.rsplit_once(" rows, ") else {
        assert!(!said.contains("[plan]"), "{said}");
        return 0;
    };
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

impl Fixture {
    fn write_memos(&self, name: &str, numbers: impl Iterator<Item = usize>) {
        let memos = numbers.map(|number| format!("Paid {number:03}"));
        self.write_lines(name, &Vec::from_iter(["Memo".to_owned()].into_iter().chain(memos)));
    }

    /// What the same command writes where nothing has run before.
    fn fresh_labels(&self, input: &str, flags: &[&str]) -> String {
        succeed(self.classify(input, "fresh.csv").arg("--restart").args(flags));
        self.read("fresh.csv")
    }
}

#[test]
fn equal_rows_cost_what_one_does() {
    let fixture = Fixture::shallow();
    fixture.write_memos("few.csv", 0..10);
    fixture.write_memos("many.csv", (0..200).map(|row| row % 10));
    let rows = rows_of(&mut fixture.classify("few.csv", "few.out.csv"));
    assert_eq!(rows_of(&mut fixture.classify("many.csv", "many.out.csv")), rows);
    let few = fixture.read("few.out.csv");
    let (header, labelled) = few.split_once('\n').unwrap();
    assert_eq!(fixture.read("many.out.csv"), format!("{header}\n{}", labelled.repeat(20)));
}

#[test]
fn a_repeated_command_computes_only_what_has_changed() {
    let fixture = Fixture::shallow();
    fixture.write_memos("new.csv", 10..15);
    let rows_of_new = rows_of(&mut fixture.classify("new.csv", "new.out.csv"));
    fixture.write_memos("in.csv", 0..10);
    succeed(&mut fixture.classify("in.csv", "out.csv"));

    fixture.write_memos("in.csv", (0..15).rev());
    let forecast = assert_status(fixture.classify("in.csv", "out.csv").arg("--dry-run"), 0);
    assert!(forecast.contains("Known    10 ") && forecast.contains("items an hour"), "{forecast}");
    assert_eq!(rows_of(&mut fixture.classify("in.csv", "out.csv")), rows_of_new);
    assert_eq!(fixture.read("out.csv"), fixture.fresh_labels("in.csv", &[]));

    let review = ["--review-below", "0.5"];
    assert_eq!(rows_of(fixture.classify("in.csv", "out.csv").args(review)), 0);
    assert_eq!(fixture.read("out.csv"), fixture.fresh_labels("in.csv", &review));
    assert_eq!(fixture.read("out.csv.receipt.json"), fixture.read("fresh.csv.receipt.json"));
    assert!(rows_of(fixture.classify("in.csv", "out.csv").arg("--restart")) > 2 * rows_of_new);
}

#[test]
fn other_settings_or_another_model_reuse_nothing() {
    let fixture = Fixture::with_ledger(3);
    let mut outputs = Vec::new();
    let mut check = |flags: &[&str]| {
        succeed(fixture.classify("in.csv", "out.csv").args(flags));
        let output = fixture.read("out.csv");
        assert!(output == fixture.fresh_labels("in.csv", flags) && !outputs.contains(&output));
        outputs.push(output);
    };
    for flags in [&[][..], &["--instructions=Be strict."], &["--column=memo"], &["--spine=bf16"]] {
        check(flags);
    }
    fs::rename(fixture.path("model"), fixture.path("first")).unwrap();
    succeed(fixture.millrace().args(["synth", "--config", "shallow.json", "--seed", "2", "model"]));
    check(&[]);
}

#[test]
fn equal_requests_keep_their_own_ids_and_unseeded_samples_stay_apart() {
    let fixture = Fixture::shallow();
    let line = |name: &str, temperature: u8| {
        let body = json!({ "prompt": "Item", "max_tokens": 12, "temperature": temperature });
        json!({ "custom_id": name, "url": "/v1/completions", "body": body })
    };
    let lines = [line("a", 0), line("b", 2), line("c", 0), line("d", 2), line("e", 0)];
    let alone = lines.each_ref().map(|line| {
        fixture.write_lines("one", &[line]);
        succeed(fixture.batch("one", "one.out").arg("--restart"));
        fixture.read("one.out")
    });
    fixture.write_lines("in", &lines[..2]);
    let rows_of_two = rows_of(&mut fixture.batch("in", "two"));
    fixture.write_lines("in", &lines[..3]);
    assert_eq!(rows_of(&mut fixture.batch("in", "out")), rows_of_two);
    fixture.write_lines("in", &lines);
    assert!((1..rows_of_two).contains(&rows_of(&mut fixture.batch("in", "out"))));
    assert_eq!(fixture.read("out"), alone.concat());
}

#[test]
fn a_damaged_cache_costs_only_time_and_another_file_in_its_place_is_kept() {
    let fixture = Fixture::with_ledger(4);
    fixture.write_lines("out.csv.cache", &["my notes"]);
    let all_rows = rows_of(&mut fixture.classify("in.csv", "out.csv"));
    assert_eq!(fixture.read("out.csv.kept-1.cache"), "my notes\n");
    let labelled = fixture.read("out.csv");

    let damaged = fixture.read("out.csv.cache").replacen(" [", " [7", 1);
    fs::write(fixture.path("out.csv.cache"), damaged).unwrap();
    fs::remove_file(fixture.path("out.csv")).unwrap();
    assert!((1..all_rows).contains(&rows_of(&mut fixture.classify("in.csv", "out.csv"))));
    assert_eq!(fixture.read("out.csv"), labelled);
}
