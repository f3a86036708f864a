//! A line of a journal or a cache. It starts with its checksum, so damage costs only that line.

use crate::os::checksum;

pub fn seal(text: &str) -> String {
    format!("{:016x} {text}\n", checksum(text.as_bytes()))
}

/// `None` if the line is torn or damaged.
pub fn unseal(line: &[u8]) -> Option<&str> {
    let (sum, text) = str::from_utf8(line).ok()?.strip_suffix('\n')?.split_once(' ')?;
    (u64::from_str_radix(sum, 16).ok()? == checksum(text.as_bytes())).then_some(text)
}
