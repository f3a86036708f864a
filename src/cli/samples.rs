//! `millrace samples`

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};

use super::terminal::show;

macro_rules! samples {
    ($($name:literal),*) => {
        &[$(($name, include_bytes!(concat!("../../demo/samples/", $name)))),*]
    };
}

const SAMPLES: &[(&str, &[u8])] = samples!(
    "bank.xlsx",
    "call.json",
    "contracts/cleaning.docx",
    "contracts/lease.pdf",
    "invoices/arden.txt",
    "invoices/marlow.docx",
    "invoices/norvel.pdf",
    "ledger.csv",
    "month-end.jsonl"
);

#[derive(clap::Args)]
pub struct Flags {
    /// Where to write them; a file that is there already stays as it is
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        created => created?.write_all(bytes),
    }
}

pub fn run(Flags { directory }: &Flags) -> Result<ExitCode> {
    for (name, bytes) in SAMPLES {
        let path = directory.join(name);
        write(&path, bytes).map_err(|error| {
            anyhow!("cannot write {}: {error}.\nChoose a writable directory.", path.display())
        })?;
    }
    show(&format!(
        "{} has a made-up firm's papers. In that directory, try:\n  millrace extract invoices --demo --fields vendor,date:date,total:number --output invoices.xlsx",
        directory.display()
    ));
    Ok(ExitCode::SUCCESS)
}
