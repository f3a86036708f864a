use super::*;
use crate::checkpoint::synth::Layout;
use crate::pictures::fixtures::*;
use crate::text::{Conversation, Effort, Message, Part, Role as Speaker};

/// A part that names a golden file is that picture.
fn ask(engine: &Engine, parts: &[&str]) -> Generation {
    let part = |text: &&str| match text.ends_with(".png") {
        true => Part::Picture(golden_file(text)),
        false => Part::Text(text.to_string()),
    };
    let message =
        Message { content: parts.iter().map(part).collect(), ..Message::new(Speaker::User, "") };
    let chat =
        Conversation { messages: vec![message], effort: Effort::None, ..Conversation::default() };
    Generation { prompt: engine.codec().render(&chat, 4096).unwrap(), ..request(&[], 2) }
}

#[derive(Debug, PartialEq)]
struct Seen {
    hash: String,
    ran_tower: bool,
    cached: usize,
}

fn see(engine: &mut Engine, parts: &[&str]) -> Seen {
    let mut ran_tower = false;
    let run = engine.generate(ask(engine, parts), &AtomicBool::new(false), |event, _| {
        ran_tower |= matches!(event, Event::Picture { .. });
        Ok(())
    });
    let reply = run.unwrap().reply;
    let hash = hex(&reply.answers[0].end.as_ref().unwrap().logits_sha256);
    Seen { hash, ran_tower, cached: reply.cached_tokens }
}

fn keeping(keeping: Keeping) -> Options {
    Options { keeping, ..options(Precision::Int8) }
}

const TWO: [&str; 4] = ["shapes.png", "and", "large.png", "differ?"];

#[test]
fn no_pass_size_layout_or_company_changes_the_hash_of_pictures() {
    let model = seeing();
    let mut engine = load(model.path(), keeping(Keeping::Off));
    let questions: [&[&str]; 3] =
        [&TWO, &["mirrored.png", "and", "large.png"], &["shapes.png", "what?"]];
    let alone = questions.map(|parts| see(&mut engine, parts).hash);

    let files = write_seeing(Layout::Deltafin, vision_json("seeing.config"));
    let narrow = Options { pass_rows: Some(7), threads: 1, ..keeping(Keeping::Off) };
    assert_eq!(see(&mut load(files.path(), narrow), &TWO).hash, alone[0]);

    let tasks = questions.map(|parts| engine.submit(Task::bulk(ask(&engine, parts))).unwrap());
    let mut together = [const { String::new() }; 3];
    while engine.is_busy() {
        for (task, event) in engine.step() {
            if let Event::Output(Output { end: Some(end), .. }) = event {
                together[(task - tasks[0]) as usize] = hex(&end.logits_sha256);
            }
        }
    }
    assert_eq!(together, alone);
}

#[test]
fn states_key_on_a_pictures_content_and_a_second_question_runs_no_tower() {
    let model = seeing();
    let mut fresh = load(model.path(), keeping(Keeping::Off));
    let mut engine = load(model.path(), keeping(Keeping::Disk));
    let first = ["shapes.png", "what?"];
    let same_ids = ["mirrored.png", "what?"];
    let prompt = ask(&engine, &first).prompt;
    assert_eq!(prompt.ids, ask(&engine, &same_ids).prompt.ids);
    let picture = &prompt.pictures[0];

    let mut check = |engine: &mut Engine, parts: &[&str], ran_tower: bool| {
        let seen = see(engine, parts);
        assert_eq!(
            (seen.hash, seen.ran_tower),
            (see(&mut fresh, parts).hash, ran_tower),
            "{parts:?}"
        );
        seen.cached
    };
    check(&mut engine, &first, true);
    assert!(check(&mut engine, &same_ids, true) <= picture.start);
    assert!(check(&mut engine, &["shapes.png", "who?"], false) > picture.rows.end);
    assert!(check(&mut engine, &["Once more:", "shapes.png"], false) <= picture.start);

    drop(engine);
    let mut restarted = load(model.path(), keeping(Keeping::Disk));
    let cached = check(&mut restarted, &first, false);
    assert!(cached > picture.rows.end);
}

#[test]
fn a_task_that_leaves_during_the_tower_holds_up_nobody() {
    let model = seeing();
    let mut engine = load(model.path(), keeping(Keeping::Off));
    let expected = see(&mut engine, &["badge.png"]).hash;
    let leaving = engine.submit(Task::bulk(ask(&engine, &TWO))).unwrap();
    engine.submit(Task::bulk(ask(&engine, &["badge.png"]))).unwrap();
    while !engine.step().iter().any(|(_, event)| matches!(event, Event::Picture { .. })) {}
    engine.cancel(leaving);
    let mut reply = Reply::new(1);
    while engine.is_busy() {
        for (task, event) in engine.step() {
            assert_ne!(task, leaving);
            reply.record(&event).unwrap();
        }
    }
    assert_eq!(hex(&reply.answers[0].end.as_ref().unwrap().logits_sha256), expected);
}

#[test]
fn damaged_vision_weights_fail_a_picture_by_name_and_leave_text_alone() {
    let model = seeing();
    let shard = model.path().join("model-00012-of-000012.safetensors");
    let start = std::fs::metadata(&shard).unwrap().len() - 2;
    overwrite(&crate::checkpoint::Place { path: shard.into(), start }, 0, &[0xc0, 0x7f]);
    let mut engine = load(model.path(), keeping(Keeping::Off));
    let request = ask(&engine, &["badge.png"]);
    let message = generate(&mut engine, request).unwrap_err().to_string();
    assert!(message.contains("00012-of-000012.safetensors is damaged"), "{message}");
    assert!(!see(&mut engine, &["Hello"]).ran_tower);
}

#[test]
#[ignore = "needs a card"]
fn cuda_pictures_give_the_cpus_hash() {
    let model = seeing();
    let hash = |device| {
        let options = Options { device, ..keeping(Keeping::Off) };
        see(&mut load(model.path(), options), &["large.png"]).hash
    };
    assert_eq!(hash(DeviceChoice::Card(None)), hash(DeviceChoice::Cpu));
}
