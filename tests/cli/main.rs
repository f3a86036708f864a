//! The real binary, used as people use it.

mod benchmark;
mod cards;
mod chat;
mod deltafin;
mod demo;
mod drafts;
mod drives;
mod gpus;
mod jobs;
mod pictures;
mod place;
mod refusals;
mod run;
mod setup;
mod sharing;
mod sleep;
mod synth;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A made-up model and a home of its own.
struct Fixture(TempDir);

impl Fixture {
    fn empty() -> Self {
        Self(TempDir::with_prefix("millrace tést ").unwrap())
    }

    fn tiny() -> Self {
        let fixture = Self::empty();
        succeed(fixture.millrace().args(["synth", "--preset", "tiny", "model"]));
        fixture
    }

    /// Three layers of `tiny`, for tests of what surrounds the model.
    fn shallow() -> Self {
        let fixture = Self::empty();
        let mut config = millrace::checkpoint::synth::Preset::Tiny.document();
        let text = &mut config["text_config"];
        text["num_hidden_layers"] = 3.into();
        text["linear_attn_config"]["kda_layers"] = vec![1, 2].into();
        text["linear_attn_config"]["full_attn_layers"] = vec![3].into();
        std::fs::write(fixture.path("shallow.json"), config.to_string()).unwrap();
        succeed(fixture.millrace().args(["synth", "--config", "shallow.json", "model"]));
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn shard(&self, number: usize) -> PathBuf {
        self.path(&format!("model/model-{number:05}-of-000010.safetensors"))
    }

    fn millrace(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_millrace"));
        // Even on a machine with a card, only the tests of cards use it.
        command
            .env_clear()
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("VK_DRIVER_FILES", "/dev/null")
            .env("MILLRACE_HOME", self.path("home"))
            .current_dir(self.0.path());
        command
    }

    fn run(&self, flags: &[&str]) -> Command {
        let mut command = self.millrace();
        command.args(["run", "--model-root", "model"]).args(flags);
        command
    }

    fn json(&self, flags: &[&str]) -> Value {
        serde_json::from_slice(&succeed(self.run(flags).arg("--json")).stdout).unwrap()
    }

    /// Writes the model's config.json again with one value changed.
    fn configure(&self, pointer: &str, value: impl Into<Value>) {
        let mut config = read_json(&self.path("model/config.json"));
        *config.pointer_mut(pointer).unwrap() = value.into();
        std::fs::write(self.path("model/config.json"), config.to_string()).unwrap();
    }
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
    output
}

/// Exit status 1, no answer, and a message with both the cause and the remedy.
#[track_caller]
fn assert_refused(command: &mut Command, cause: &str, remedy: &str) {
    let output = command.output().unwrap();
    let message = stderr(&output);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(output.stdout.is_empty(), "{message}");
    let error = message.split_once("millrace: ").expect(&message).1;
    assert!(error.contains(cause) && error.contains(remedy), "{message}");
}
