//! The ZIP file around an Office document or a workbook.

use std::fs::File;
use std::io::{self, BufReader, Read};

use anyhow::{Result, ensure};
use zip::ZipArchive;
use zip::result::ZipError;

use super::{Allowance, damaged, locked};
use crate::os::system::show_bytes;

/// A sheet of a million rows and twenty columns takes about half of it.
const MOST_UNPACKED_BYTES: u64 = 2_000_000_000;
/// Real files unpack to at most some fifty times their size. A small one is free to go beyond this.
const MOST_GROWTH: u64 = 200;
const FREE_BYTES: u64 = 100_000_000;
const MOST_PARTS: usize = 100_000;

pub struct Archive(ZipArchive<BufReader<File>>);

fn refusal(error: ZipError) -> anyhow::Error {
    match error {
        ZipError::UnsupportedArchive(ZipError::PASSWORD_REQUIRED) => locked(),
        error => damaged(error),
    }
}

impl Archive {
    /// Unpacks every part once, since the stated sizes may lie, and a parser may stop short of a part's checksum.
    pub fn open(file: BufReader<File>, allowance: &Allowance) -> Result<Self> {
        let packed_bytes = file.get_ref().metadata()?.len();
        let limit = (MOST_GROWTH * packed_bytes).clamp(FREE_BYTES, MOST_UNPACKED_BYTES);
        let too_large = || {
            format!(
                "unpacks to more than {}.\nSplit it, or open it and save it anew.",
                show_bytes(limit)
            )
        };
        let mut zip = ZipArchive::new(file).map_err(refusal)?;
        ensure!(zip.len() <= MOST_PARTS, "has more than {MOST_PARTS} parts.\nSplit it.");
        ensure!(zip.decompressed_size().unwrap_or(0) <= limit.into(), too_large());
        let mut bytes = 0;
        for index in 0..zip.len() {
            let mut part = zip.by_index(index).map_err(refusal)?.take(limit + 1 - bytes);
            bytes += io::copy(&mut part, &mut io::sink()).map_err(damaged)?;
            ensure!(bytes <= limit, too_large());
        }
        allowance.add_for_bytes(bytes);
        Ok(Self(zip))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.index_for_name(name).is_some()
    }

    pub fn bytes(&mut self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let mut part = self.0.by_name(name).map_err(|_| damaged(format!("it lacks {name}")))?;
        part.read_to_end(&mut bytes).map_err(damaged)?;
        Ok(bytes)
    }

    pub fn text(&mut self, name: &str) -> Result<String> {
        Ok(encoding_rs::UTF_8.decode(&self.bytes(name)?).0.into_owned())
    }
}
