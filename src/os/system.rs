//! What the machine has to offer: memory, disk space and a place for our own files.

use std::env;
use std::io::{self, IsTerminal, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use etcetera::base_strategy::{BaseStrategy, choose_native_strategy};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::platform;
pub use super::platform::{trim_heap, tune_heap};

pub fn host_name() -> String {
    System::host_name().unwrap_or_default()
}

#[cfg(target_os = "macos")]
pub fn version() -> String {
    System::os_version().unwrap_or_default()
}

pub struct Memory {
    /// What this process holds now.
    pub resident_bytes: u64,
    /// The most that it could hold without swapping or meeting a limit.
    pub usable_bytes: u64,
}

/// `None` if a figure cannot be read just now, as when the process is out of descriptors. That says
/// nothing about memory.
pub fn memory() -> Option<Memory> {
    let (resident_bytes, virtual_bytes) = own_memory()?;
    let untouched_bytes = virtual_bytes.saturating_sub(resident_bytes);
    let usable_bytes = platform::usable_memory(resident_bytes)?
        .min(soft_limit(Resource::Data))
        .min(soft_limit(Resource::As).saturating_sub(untouched_bytes));
    Some(Memory { resident_bytes, usable_bytes })
}

/// The swap in use by all processes, or `None` if the figure cannot be read just now.
pub fn swapped_bytes() -> Option<u64> {
    Some(machine_memory()?.used_swap())
}

pub(super) fn machine_memory() -> Option<System> {
    let mut system = System::new();
    system.refresh_memory();
    // `sysinfo` reports what it cannot read as zero.
    (system.total_memory() > 0).then_some(system)
}

/// This process's resident and virtual bytes.
fn own_memory() -> Option<(u64, u64)> {
    let mut system = System::new();
    let pid = sysinfo::get_current_pid().ok()?;
    let wanted = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
    let process = system.process(pid).filter(|process| process.memory() > 0)?;
    Some((process.memory(), process.virtual_memory()))
}

pub fn resident_bytes() -> Option<u64> {
    own_memory().map(|(resident_bytes, _)| resident_bytes)
}

/// What all threads of this process have used so far.
pub fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Bytes that an ordinary user may still write on the filesystem of `path`, if it tells.
pub fn free_disk_bytes(path: &Path) -> Option<u64> {
    let stats = rustix::fs::statvfs(path).ok()?;
    let bytes = u128::from(stats.f_bavail) * u128::from(stats.f_frsize);
    (stats.f_blocks > 0).then_some(bytes as u64)
}

/// False if the filesystem caps files below `bytes`, as FAT does at 4 GiB. Linux refuses to seek past
/// the cap.
pub fn takes_file_of(directory: &Path, bytes: u64) -> bool {
    tempfile::tempfile_in(directory)
        .map_or(true, |mut file| file.seek(SeekFrom::Start(bytes)).is_ok())
}

/// Raises the limit on open files as far as the system lets us. A Mac's shell starts with 256.
pub fn allow_open_files() {
    const WANTED: u64 = 4096;
    let limit = getrlimit(Resource::Nofile);
    let raised = WANTED.min(limit.maximum.unwrap_or(u64::MAX));
    if limit.current.is_some_and(|current| current < raised) {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), ..limit });
    }
}

/// Makes every later attempt of this process to open a file fail.
#[cfg(test)]
pub fn forbid_open_files() {
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
}

/// The most files that may be open at once.
pub fn open_file_limit() -> usize {
    soft_limit(Resource::Nofile).try_into().unwrap_or(usize::MAX)
}

fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// Whether a pipe or file on standard input holds bytes that nobody has read. Takes none of them.
pub fn has_unread_stdin() -> bool {
    let stdin = io::stdin();
    !stdin.is_terminal() && rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0)
}

/// `MILLRACE_HOME`, by default `millrace` in the platform's data directory.
pub fn home() -> Option<PathBuf> {
    path_variable("MILLRACE_HOME").or_else(|| Some(data_directory()?.join("millrace")))
}

fn data_directory() -> Option<PathBuf> {
    // `etcetera` ignores this variable if it is relative, or if the user has no home directory.
    let named = path_variable("XDG_DATA_HOME").filter(|_| cfg!(target_os = "linux"));
    named.or_else(|| Some(choose_native_strategy().ok()?.data_dir()))
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// How to make `os` trust a certificate. A Mac checks against its keychain, and ignores `SSL_CERT_FILE`.
pub fn certificate_remedy(os: &str) -> &'static str {
    match os {
        "macos" => {
            "If your network inspects TLS, add its root certificate in Keychain Access, and set it \
             to Always Trust."
        }
        _ => "If your network inspects TLS, set SSL_CERT_FILE to its root certificate.",
    }
}

/// A size as people read it, in powers of 1000.
pub fn show_bytes(bytes: u64) -> String {
    match bytes {
        ..1000 => format!("{bytes} bytes"),
        _ => ByteSize(bytes).display().si().to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_shown_in_powers_of_1000_with_one_decimal() {
        let shown = [999, 1000, 17_547_264, 1_000_000_000, 1_420_000_000_000].map(show_bytes);
        assert_eq!(shown, ["999 bytes", "1.0 kB", "17.5 MB", "1.0 GB", "1.4 TB"]);
    }

    #[test]
    fn a_mac_is_sent_to_its_keychain_and_linux_to_the_variable() {
        assert!(certificate_remedy("macos").contains("Keychain"));
        assert!(!certificate_remedy("macos").contains("SSL_CERT_FILE"));
        assert!(certificate_remedy("linux").contains("SSL_CERT_FILE"));
    }
}
