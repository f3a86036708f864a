//! The rate of a drive that holds no experts yet. A file is written, timed as it is read back, and left to vanish.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use crate::os::{DirectFile, Extent, Pace, Pages, checksum, write_checked};
use crate::store::drives::sustained_rate;

pub const PIECE_BYTES: usize = 1 << 20;
/// A file of more pieces than this is read for some seconds. A smaller one is read once.
const MOST_QUICK_PIECES: usize = 128;
pub const MOST_PIECES: usize = 1024;

/// The probe is noise, which no drive can compress.
fn write_noise(out: &mut dyn Write, pieces: usize) -> io::Result<()> {
    const WORDS: usize = PIECE_BYTES / 8;
    (0..pieces).try_for_each(|piece| {
        let words = (piece * WORDS..(piece + 1) * WORDS).map(|word| checksum(&word.to_le_bytes()));
        out.write_all(bytemuck::cast_slice(&Vec::from_iter(words)))
    })
}

fn time_reading(path: &Path, pace: Option<&Pace>, pieces: usize) -> Result<f64> {
    let file = DirectFile::open(path)?;
    let read = |number: usize, buffer: &mut [u8]| {
        if let Some(pace) = pace {
            pace.wait_for(PIECE_BYTES);
        }
        file.read(Extent::covering((number % pieces * PIECE_BYTES) as u64, PIECE_BYTES), buffer)
    };
    if pieces > MOST_QUICK_PIECES {
        let read = |number, buffer: &mut Pages| read(number, buffer).map(|()| PIECE_BYTES);
        return sustained_rate(|| Pages::for_reads(PIECE_BYTES), read);
    }
    let mut buffer = Pages::for_weights(pieces * PIECE_BYTES)?;
    buffer.touch();
    let started = Instant::now();
    buffer
        .par_chunks_mut(PIECE_BYTES)
        .enumerate()
        .try_for_each(|(number, piece)| read(number, piece))?;
    Ok(buffer.len() as f64 / started.elapsed().as_secs_f64())
}

pub fn rate(directory: &Path, pace: Option<&Pace>, pieces: usize) -> Result<f64> {
    let mut rate = None;
    let time_and_abandon = |path: &Path| {
        rate = Some(time_reading(path, pace, pieces));
        Err(io::ErrorKind::Interrupted.into())
    };
    let abandoned =
        write_checked(&directory.join("probe"), |out| write_noise(out, pieces), time_and_abandon);
    rate.unwrap_or_else(|| {
        let error = abandoned.expect_err("the probe is never renamed");
        Err(anyhow!(
            "cannot write to {}: {error}.\nChoose a writable directory with room.",
            directory.display()
        ))
    })
}
