//! No text is processed twice, and no saved state changes a logit.

use std::fs;
use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};

use super::*;
use crate::store::states::StateStore;
use crate::text::{Codec, Conversation, Effort, Message, ResponseFormat, Role, Turn};

fn keeping(keeping: Keeping) -> Options {
    Options { keeping, ..options(Precision::Int8) }
}

fn state_files(root: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(
        fs::read_dir(root.join("millrace/states/int8")).unwrap().map(|entry| entry.unwrap().path()),
    );
    files.sort();
    files
}

struct Bench {
    model: tempfile::TempDir,
    /// Keeps no state.
    fresh: Engine,
    codec: Codec,
}

impl Bench {
    fn new() -> Self {
        let model = write(miniature(), 1);
        let fresh = load(model.path(), keeping(Keeping::Off));
        Self { codec: fresh.codec(), fresh, model }
    }

    fn start(&self, options: Options) -> Engine {
        load(self.model.path(), options)
    }

    fn render(&self, chat: Conversation) -> Prompt {
        self.codec.render(&chat, 1 << 20).unwrap()
    }

    /// Returns the cached tokens and the new ids, having checked them against a fresh run and the rows
    /// against what was left to do.
    fn ask(&mut self, engine: &mut Engine, prompt: &Prompt) -> (usize, Vec<u32>) {
        let request = || Generation { prompt: prompt.clone(), ..request(&[], 12) };
        let run = engine.generate(request(), &AtomicBool::new(false), |_, _| Ok(())).unwrap();
        assert_eq!(run.reply.answers, generate(&mut self.fresh, request()).unwrap().answers);
        let cached = run.reply.cached_tokens;
        let ids = run.reply.answers[0].ids();
        assert_eq!(run.totals.rows, prompt.ids.len() - cached + ids.len() - 1);
        assert!(
            engine.scheduler.settings.most_rows < usize::MAX || run.totals.passes == ids.len(),
            "saving takes no pass"
        );
        (cached, ids)
    }
}

fn chat(messages: &[&Message]) -> Conversation {
    let messages = messages.iter().copied().cloned().collect();
    Conversation { messages, effort: Effort::Low, ..Conversation::default() }
}

fn raw(ids: Vec<u32>) -> Prompt {
    Prompt::raw(ids)
}

#[test]
fn a_second_turn_processes_only_its_new_tokens_also_after_a_restart() {
    for (kept, restarts) in
        [(Keeping::Memory, false), (Keeping::Disk, false), (Keeping::Disk, true)]
    {
        let mut bench = Bench::new();
        // Across the edge of a span on disk, and past the indexer's limit.
        let mut engine = bench.start(keeping(kept));
        let mut ids = random_ids(1, 1000);
        let mut processed = 0;
        for turn in 0..3 {
            let (cached, reply) = bench.ask(&mut engine, &raw(ids.clone()));
            assert_eq!(cached, processed, "{kept:?}, turn {turn}");
            processed = ids.len() + reply.len() - 1;
            ids.extend(reply.into_iter().chain(random_ids(turn, 20)));
            if restarts {
                drop(engine);
                engine = bench.start(keeping(kept));
            }
        }
        assert_eq!(bench.model.path().join("millrace/states").exists(), kept == Keeping::Disk);
    }
}

#[test]
fn after_dropped_reasoning_or_an_edit_only_what_follows_the_last_common_boundary_is_processed() {
    let mut bench = Bench::new();
    let mut engine = bench.start(keeping(Keeping::Disk));
    let [system, first, answer, second, edited] = &[
        (Role::System, "Rules. "),
        (Role::User, "First? "),
        (Role::Assistant(Turn::default()), "Answer. "),
        (Role::User, "Second? "),
        (Role::User, "Edited? "),
    ]
    .map(|(role, text)| Message::new(role, text.repeat(4)));
    let header = bench.render(chat(&[])).ids.len() - bench.render(chat(&[system])).boundaries[0];
    let after =
        |bench: &Bench, messages: &[&Message]| bench.render(chat(messages)).ids.len() - header;
    let mut cached = |bench: &mut Bench, chat| bench.ask(&mut engine, &bench.render(chat)).0;

    assert_eq!(cached(&mut bench, chat(&[system, first])), 0);
    let first_prompt = after(&bench, &[system, first]) + header;
    assert_eq!(cached(&mut bench, chat(&[system, first])), first_prompt - 1, "the same again");
    assert_eq!(cached(&mut bench, chat(&[system, first, answer, second])), first_prompt - 1);
    let before_edit = after(&bench, &[system, first, answer]);
    assert_eq!(cached(&mut bench, chat(&[system, first, answer, edited])), before_edit);
    let with_note = Conversation { format: ResponseFormat::JsonObject, ..chat(&[system, second]) };
    assert_eq!(cached(&mut bench, with_note), after(&bench, &[system]));
    let before_note = after(&bench, &[system, second]);
    let without_note = chat(&[system, second, answer, first]);
    assert_eq!(cached(&mut bench, without_note), before_note, "the note is gone");
}

#[test]
fn where_raw_prompts_have_parted_once_a_state_is_kept() {
    let mut bench = Bench::new();
    let mut engine = bench.start(keeping(Keeping::Memory));
    let cached = [1, 2, 3].map(|seed| {
        bench.ask(&mut engine, &raw([random_ids(9, 50), random_ids(seed, 30)].concat())).0
    });
    assert_eq!(cached, [0, 0, 50]);
}

#[test]
fn any_damaged_or_foreign_file_costs_a_recompute_and_nothing_else() {
    let mut bench = Bench::new();
    let prompt = raw(random_ids(2, 1030));
    let mut random = Random::new(1);
    bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt);
    let files = state_files(bench.model.path());
    let other = write(miniature(), 2);
    assert!(
        files.len() == 3
            && files.iter().all(|path| fs::metadata(path).unwrap().mode() & 0o777 == 0o600)
    );
    generate(&mut load(other.path(), keeping(Keeping::Disk)), request(&prompt.ids, 1)).unwrap();
    let clean = Vec::from_iter(files.iter().map(|path| fs::read(path).unwrap()));
    let foreign = fs::read(&state_files(other.path())[0]).unwrap();
    for round in 0..24 {
        // The state after the reply is not needed, so it is damaged together with the other.
        let is_span = round % 2 == 0;
        for (index, path) in files
            .iter()
            .enumerate()
            .filter(|(_, path)| (path.extension().unwrap() == "span") == is_span)
        {
            let mut bytes = clean[index].clone();
            match round / 2 {
                0 => bytes.truncate(random.below(bytes.len())),
                1 => bytes = foreign.clone(),
                2 => bytes = clean[(index + 1) % 3].clone(),
                3 => bytes[random.below(80)] ^= 1,
                _ => bytes[random.below(clean[index].len())] ^= 1 << random.below(8),
            }
            fs::write(path, bytes).unwrap();
        }
        assert_eq!(
            bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt).0,
            0,
            "round {round}"
        );
        assert_eq!(
            bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt).0,
            1029,
            "round {round}"
        );
        for (path, bytes) in files.iter().zip(&clean) {
            fs::write(path, bytes).unwrap();
        }
    }
    let exact = Options { spine: Precision::Bf16, ..keeping(Keeping::Disk) };
    assert_eq!(
        generate(&mut bench.start(exact), request(&prompt.ids, 1)).unwrap().cached_tokens,
        0
    );
}

#[test]
fn a_state_whose_read_fails_stays_and_serves_once_the_drive_is_back() {
    let mut bench = Bench::new();
    let prompt = raw(random_ids(2, 1030));
    bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt);
    let files = state_files(bench.model.path());
    let span = files.iter().find(|path| path.extension().unwrap() == "span").unwrap();
    let aside = bench.model.path().join("aside");
    // A link to a directory opens, and then fails each read.
    fs::rename(span, &aside).unwrap();
    std::os::unix::fs::symlink(bench.model.path(), span).unwrap();
    assert_eq!(bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt).0, 0);
    assert_eq!(state_files(bench.model.path()), files);
    assert!(span.is_symlink());

    fs::rename(&aside, span).unwrap();
    assert_eq!(bench.ask(&mut bench.start(keeping(Keeping::Disk)), &prompt).0, 1029);
}

#[test]
fn a_jobs_states_leave_room_for_conversations() {
    let mut bench = Bench::new();
    let conversation = raw(random_ids(1, 200));
    let options = Options { states_bytes: 640_000, ..keeping(Keeping::Disk) };
    bench.ask(&mut bench.start(options.clone()), &conversation);

    let engine = bench.start(keeping(Keeping::Off));
    let runner = &engine.runner;
    let store = StateStore::open(
        &runner.derived,
        runner.config(),
        &runner.processor,
        options.spine,
        options.states_bytes,
    );
    let store = store.unwrap();
    for seed in 2..20 {
        let ids = random_ids(seed, 200);
        let start = fresh(&bench.fresh);
        let sequence = pass(&mut bench.fresh, vec![extension(start, &ids)]).1.remove(0);
        store.write(seed, ids.into(), Arc::new(sequence), true);
    }
    drop(store);
    assert_eq!(bench.ask(&mut bench.start(options), &conversation).0, 199);
}

#[test]
fn the_cap_holds_and_the_longest_unused_go_first() {
    const CAP: u64 = 320_000;
    let mut bench = Bench::new();
    let options = Options { states_bytes: CAP, ..keeping(Keeping::Disk) };
    let mut cached = |seed| {
        let cached = bench.ask(&mut bench.start(options.clone()), &raw(random_ids(seed, 200))).0;
        assert!(
            state_files(bench.model.path())
                .iter()
                .map(|path| fs::metadata(path).unwrap().len())
                .sum::<u64>()
                <= CAP
        );
        cached
    };
    assert_eq!([1, 2, 1, 3, 1, 2].map(&mut cached), [0, 0, 199, 0, 199, 0]);
}

#[test]
fn a_long_prompt_that_is_interrupted_goes_on_from_its_last_whole_pass() {
    let mut bench = Bench::new();
    let prompt = raw(random_ids(3, 200));
    let options = Options { pass_rows: Some(50), ..keeping(Keeping::Disk) };
    let mut engine = bench.start(options.clone());
    let interrupt = AtomicBool::new(false);
    let stop_late = |event: &Event, _: &Run| {
        interrupt.store(
            matches!(event, Event::Prompt { done: 0.8.., .. }),
            std::sync::atomic::Ordering::Relaxed,
        );
        Ok(())
    };
    let run = engine.generate(request(&prompt.ids, 1), &interrupt, stop_late).unwrap();
    assert_eq!(run.reply.answers[0].end.as_ref().unwrap().finish, Finish::Interrupted);
    drop(engine);
    assert_eq!(state_files(bench.model.path()).len(), 1, "earlier checkpoints are gone");
    assert_eq!(bench.ask(&mut bench.start(options), &prompt).0, 150);
}

#[test]
fn version_1_of_the_state_format_never_changes() {
    let mut bench = Bench::new();
    bench.ask(&mut bench.start(keeping(Keeping::Disk)), &raw(random_ids(4, 1030)));
    let file = |path: &PathBuf| {
        [path.file_name().unwrap().as_encoded_bytes(), &fs::read(path).unwrap()].concat()
    };
    let all = Vec::from_iter(state_files(bench.model.path()).iter().flat_map(file));
    assert_eq!(
        hex(&Sha256::digest(all)),
        "a23871c34fe07a61725b40bd9fe0de1f71e23086a2b52078b66b44ec7addc067"
    );
}
