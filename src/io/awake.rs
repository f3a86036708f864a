//! Holds off the machine's sleep, where the system has a way to.

use std::process::{Child, Command, Stdio};

/// The system's own tool runs `cat` on a pipe from us, so the hold ends even if we are killed.
pub struct Awake(Option<Child>);

impl Awake {
    pub fn hold() -> Self {
        let words: &[&str] = if cfg!(target_os = "macos") {
            &["caffeinate", "-i", "-s"]
        } else {
            &["systemd-inhibit", "--what=sleep:idle", "--who=millrace", "--why=A job is running"]
        };
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .arg("cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self(command.spawn().ok())
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        let _ = self.0.take().map(|mut child| child.kill().and_then(|()| child.wait()));
    }
}
