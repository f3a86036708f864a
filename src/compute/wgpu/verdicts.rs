//! Trials in a child process, since an unknown driver may crash or hang, and the file that remembers them.

use std::collections::BTreeMap;
use std::io::Seek;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::shaders::Shader;
use super::{Identity, Verdict, adapters, trial};
use crate::compute::Cpu;
use crate::os::{checksum, create_private_dir, system, write_atomically};

/// The hidden command that calls [`answer_parent`].
pub const TRIAL_COMMAND: &str = "gpu-trial";
const FILE: &str = "gpu-trials.json";
const FILE_VERSION: u32 = 1;
const LISTING_LIMIT: Duration = Duration::from_secs(15);
const TRIAL_LIMIT: Duration = Duration::from_secs(90);

#[derive(Default, Serialize, Deserialize)]
struct Remembered {
    version: u32,
    verdicts: BTreeMap<String, Verdict>,
}

/// What a child prints: the verdict on one GPU, or without an `ordinal` the list of all.
pub fn answer_parent(ordinal: Option<usize>, cpu: &Cpu) -> Result<String> {
    Ok(match ordinal {
        Some(ordinal) => serde_json::to_string(&trial::run(ordinal, cpu))?,
        None => serde_json::to_string(&identities())?,
    })
}

pub fn identities() -> Vec<Identity> {
    adapters::adapters().iter().map(Identity::of).collect()
}

fn own_command() -> Result<Command> {
    let mut command = Command::new(env::current_exe().context("cannot find this program")?);
    command.arg(TRIAL_COMMAND);
    Ok(command)
}

pub fn list_in_child() -> Result<Vec<Identity>> {
    ask(&mut own_command()?, LISTING_LIMIT)?.context("listing the GPUs has failed")
}

/// A child that crashes or hangs is a verdict too. One that cannot be started is an error.
pub fn try_in_child(ordinal: usize, identity: &Identity) -> Result<Verdict> {
    let answer = ask(own_command()?.arg(ordinal.to_string()), TRIAL_LIMIT)?;
    let verdict = answer.unwrap_or_else(|error| Verdict::Refused(format!("{error:#}")));
    remember(identity, &verdict);
    Ok(verdict)
}

/// The inner error is the child's own fault.
fn ask<T: DeserializeOwned>(command: &mut Command, limit: Duration) -> Result<Result<T>> {
    let mut answer = tempfile::tempfile().context("cannot make a temporary file")?;
    command.stdin(Stdio::null()).stdout(answer.try_clone()?).stderr(Stdio::null());
    // Ctrl-C must not reach the child, or its end would count against the GPU.
    std::os::unix::process::CommandExt::process_group(command, 0);
    let mut child = command.spawn().context("cannot start a process for the GPU's trial")?;
    let started = Instant::now();
    let mut outcome = || loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "its driver has ended the process ({status})");
            answer.rewind()?;
            // A driver may print lines of its own.
            let text = std::io::read_to_string(&answer)?;
            let found = text.lines().rev().find_map(|line| serde_json::from_str(line).ok());
            return found.context("its trial has given no answer");
        }
        if started.elapsed() > limit {
            // A process that is stuck in a driver may never end, so it is not waited for.
            let _ = child.kill();
            bail!("its driver has not answered within {} s", limit.as_secs_f64());
        }
        thread::sleep(Duration::from_millis(5));
    };
    Ok(outcome())
}

/// A verdict holds for one device, driver and set of shaders.
fn key(Identity { name, driver, .. }: &Identity) -> String {
    let shaders = checksum(String::from_iter(Shader::all().map(Shader::wgsl)).as_bytes());
    format!("{name}, {driver}, millrace {} {shaders:016x}", env!("CARGO_PKG_VERSION"))
}

/// The file only saves time, so one that cannot be read counts as empty.
fn read() -> BTreeMap<String, Verdict> {
    let bytes = system::home().and_then(|home| fs::read(home.join(FILE)).ok());
    let stored = bytes.and_then(|bytes| serde_json::from_slice::<Remembered>(&bytes).ok());
    stored.filter(|stored| stored.version == FILE_VERSION).unwrap_or_default().verdicts
}

pub fn recall(identity: &Identity) -> Option<Verdict> {
    read().remove(&key(identity))
}

fn remember(identity: &Identity, verdict: &Verdict) {
    let mut verdicts = read();
    verdicts.insert(key(identity), verdict.clone());
    let stored = Remembered { version: FILE_VERSION, verdicts };
    let write = |home: std::path::PathBuf| {
        create_private_dir(&home).ok()?;
        write_atomically(&home.join(FILE), |out| Ok(serde_json::to_writer_pretty(out, &stored)?))
            .ok()
    };
    if system::home().and_then(write).is_none() {
        tracing::warn!("cannot record the GPU's trial, so each start will repeat it");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_crashes_hangs_or_babbles_gives_a_cause_and_not_an_answer() {
        let outcome = |script: &str, seconds| {
            let limit = Duration::from_secs_f64(seconds);
            let answer = ask::<Vec<u32>>(Command::new("sh").args(["-c", script]), limit).unwrap();
            answer.map_err(|error| error.to_string())
        };
        assert_eq!(outcome("echo a driver speaks; echo [1]; echo again", 60.0), Ok(vec![1]));
        assert!(outcome("echo [1]; kill -SEGV $$", 60.0).unwrap_err().contains("SIGSEGV"));
        assert!(outcome("exec sleep 60", 0.1).unwrap_err().contains("within 0.1 s"));
        assert!(outcome("echo '[1'", 60.0).unwrap_err().contains("no answer"));
    }
}
