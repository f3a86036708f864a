//! What `classify` and `extract` share: instructions, a table of results, and a job over documents.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::document_flags::DocumentFlags;
use super::job::{JobFlags, JobSpec};
use super::sharing::Source;
use crate::documents::{Reader, folder};
use crate::jobs::papers::{Papers, Settings, Study};
use crate::jobs::{Basis, Destination};

#[derive(clap::Args)]
pub struct TableFlags {
    /// What the labels or fields mean, and how to choose
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instructions: Option<String>,
    /// A file with those instructions
    #[arg(long, value_name = "FILE", conflicts_with = "instructions")]
    instructions_file: Option<PathBuf>,
    /// Write 0,5 for 0.5, as some spreadsheets expect
    #[arg(long)]
    pub decimal_comma: bool,
    #[command(flatten)]
    documents: DocumentFlags,
    #[command(flatten)]
    pub job: JobFlags,
}

pub fn parse_share(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1, such as 0.2")
}

impl TableFlags {
    pub fn reader(&self) -> Reader {
        self.documents.reader(&self.job.text)
    }

    pub fn instructions(&self) -> Result<Option<String>> {
        let reader = Reader { options: Default::default(), ..self.reader() };
        let from_file =
            self.instructions_file.as_deref().map(|path| reader.text(path)).transpose()?;
        Ok(from_file.or_else(|| self.instructions.clone()))
    }

    pub fn destination<'a>(
        &'a self,
        inputs: impl Iterator<Item = &'a PathBuf>,
    ) -> Result<Destination> {
        let inputs = Vec::from_iter(inputs.chain(&self.instructions_file).map(PathBuf::as_path));
        Destination::new(&self.job.output, &inputs)
    }

    /// The documents among `paths`. The job's own files are left out, if they lie in a folder with them.
    pub fn documents(
        &self,
        paths: &[PathBuf],
        also_read: Option<&PathBuf>,
    ) -> Result<(Vec<PathBuf>, Destination)> {
        let destination = self.destination(paths.iter().chain(also_read))?;
        let mut files = folder::list(paths)?;
        files.retain(|file| !destination.has_written(file));
        anyhow::ensure!(
            !files.is_empty(),
            "there are no files but the job's own.\nCheck that it is the right folder."
        );
        // This refuses an output that is one of the documents.
        self.destination(files.iter())?;
        Ok((files, destination))
    }

    pub fn study(
        &self,
        study: impl Study,
        files: Vec<PathBuf>,
        destination: Destination,
        source: Source,
    ) -> Result<ExitCode> {
        let settings = Settings {
            reader: self.reader(),
            output: &self.job.output,
            has_decimal_comma: self.decimal_comma,
            shard: self.job.shard,
        };
        let papers = Papers::new(study, files, &Basis::of(&source.opened), settings)?;
        let spec = JobSpec { job: &papers, destination, may_be_raw: false, only_scores: false };
        self.job.execute(source, &spec)
    }
}
