//! A drive's sustained rate. Its first fraction of a second can be several times faster or slower.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Drives;
use crate::os::{Pages, checksum};

const THREADS: usize = 16;
const WARM_UP: Duration = Duration::from_secs(1);
const TIMED: Duration = Duration::from_secs(4);

/// Bytes a second. `read` takes the number of a read and a `new_buffer`, and returns the bytes that it has read.
pub fn sustained_rate(
    new_buffer: impl Fn() -> Result<Pages> + Sync,
    read: impl Fn(usize, &mut Pages) -> Result<usize> + Sync,
) -> Result<f64> {
    let next = AtomicUsize::new(0);
    let started = Instant::now();
    let timed_bytes = || {
        let mut buffer = new_buffer()?;
        let mut bytes = 0;
        loop {
            let more = read(next.fetch_add(1, Ordering::Relaxed), &mut buffer)?;
            match started.elapsed().checked_sub(WARM_UP) {
                Some(timed) if timed > TIMED => return anyhow::Ok(bytes),
                Some(_) => bytes += more,
                None => {}
            }
        }
    };
    let bytes: Result<usize> = thread::scope(|scope| {
        let readers = Vec::from_iter((0..THREADS).map(|_| scope.spawn(timed_bytes)));
        readers.into_iter().map(|reader| reader.join().expect("no reader panics")).sum()
    });
    Ok(bytes? as f64 / TIMED.as_secs_f64())
}

impl Drives {
    /// The drive must hold an expert. Whole experts are read in no order, as in decoding.
    pub fn sustained_rate(&self, drive: usize) -> Result<f64> {
        let held = Vec::from_iter(self.experts_on(drive));
        let pieces = self.pieces.list.len();
        let salt = std::process::id() as usize;
        sustained_rate(
            || self.piece_buffer(),
            |number, buffer| {
                let choice = checksum(bytemuck::bytes_of(&[salt, number / pieces])) as usize;
                Ok(self.read(drive, held[choice % held.len()], number % pieces, buffer)?.1.len())
            },
        )
    }
}
