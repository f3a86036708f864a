//! The process that unpacks one file. It gets the file as its standard input, writes lines to its standard output,
//! and ends with a verdict on its standard error.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{env, thread};

use anyhow::{Result, anyhow};

use super::{Options, Output, Report, damaged, no_room, unpack};
use crate::os::system::{processor_time, resident_bytes, show_bytes};

/// The hidden command that calls [`answer_parent`].
pub const COMMAND: &str = "unpack-file";
const MOST_MEMORY_BYTES: u64 = 1_000_000_000;
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
const FIRST_MILLISECONDS: u64 = 8000;
/// Assumed: every parser is several times faster than this on a sound file.
const BYTES_A_MILLISECOND: u64 = 2000;

type Verdict = Result<Report, String>;

/// The processor time that a file may take, in milliseconds. It grows with honest work, and neither a busy machine
/// nor a sleeping one uses it up.
pub(super) struct Allowance(AtomicU64);

impl Allowance {
    pub fn add(&self, time: Duration) {
        self.0.fetch_add(time.as_millis() as u64, Relaxed);
    }

    pub fn add_for_bytes(&self, bytes: u64) {
        self.add(Duration::from_millis(bytes / BYTES_A_MILLISECOND));
    }

    /// macOS enforces no limit on a process's memory, so the process watches itself.
    fn watch(&self) {
        let remedy = "Split it, or open it and save it anew.";
        loop {
            thread::sleep(WATCH_INTERVAL);
            let allowed = Duration::from_millis(self.0.load(Relaxed));
            if resident_bytes().is_some_and(|bytes| bytes > MOST_MEMORY_BYTES) {
                let limit = show_bytes(MOST_MEMORY_BYTES);
                end(Err(format!("takes more than {limit} of memory to read.\n{remedy}")));
            } else if processor_time() > allowed {
                end(Err(format!("takes more than {} s to read.\n{remedy}", allowed.as_secs())));
            }
        }
    }
}

fn end(verdict: Verdict) -> ! {
    let mut stderr = io::stderr().lock();
    let _ = writeln!(stderr, "\n{}", serde_json::to_string(&verdict).expect("it has no maps"));
    process::exit(0)
}

/// `options` is JSON.
pub fn answer_parent(options: &str) -> ! {
    static ALLOWANCE: Allowance = Allowance(AtomicU64::new(FIRST_MILLISECONDS));
    thread::spawn(|| ALLOWANCE.watch());
    let work = || {
        let file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut lines = BufWriter::new(File::from(io::stdout().as_fd().try_clone_to_owned()?));
        let mut out = Output {
            lines: &mut lines,
            allowance: &ALLOWANCE,
            notes: Vec::new(),
            text_bytes: 0,
            picture_bytes: 0,
        };
        let content = unpack(file, &serde_json::from_str(options)?, &mut out)?;
        out.lines.flush().map_err(no_room)?;
        anyhow::Ok(Report { content, notes: out.notes })
    };
    end(work().map_err(|error| error.to_string()))
}

/// Returns the report, and the unpacked lines in a file that has no name.
pub fn in_child(file: File, options: &Options) -> Result<(Report, File)> {
    // A parser's memory is outside the plan, so a server runs one at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().expect("no holder panics");
    let mut lines = tempfile::tempfile().map_err(no_room)?;
    let run = || {
        let mut command = Command::new(env::current_exe()?);
        command.args([COMMAND, &serde_json::to_string(options)?]);
        // Ctrl-C must not reach the child, or its end would count against the file.
        command.stdin(file).stdout(lines.try_clone()?).process_group(0).output()
    };
    let ended = run().map_err(|error| {
        anyhow!("needs a process of its own, which cannot be started: {error}.\nRun the same command again.")
    })?;
    let last_line = ended.stderr.trim_ascii_end().rsplit(|&byte| byte == b'\n').next();
    let verdict: Verdict = serde_json::from_slice(last_line.unwrap_or_default())
        .map_err(|_| damaged(format!("its parser has ended with {}", ended.status)))?;
    lines.rewind().map_err(no_room)?;
    Ok((verdict.map_err(anyhow::Error::msg)?, lines))
}
