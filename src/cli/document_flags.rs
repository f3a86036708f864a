//! How the commands read a user's documents.

use super::text_flags::TextFlags;
use crate::documents::Reader;
use crate::documents::unpack::Options;

#[derive(clap::Args)]
pub struct DocumentFlags {
    /// The sheet to read of a workbook that has data in several
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// Show the model every page of a PDF as a picture, and not only those without text
    #[arg(long)]
    pages_as_pictures: bool,
}

impl DocumentFlags {
    pub fn reader(&self, text: &TextFlags) -> Reader {
        let options = Options {
            sheet: self.sheet.clone(),
            pages_as_pictures: self.pages_as_pictures,
            lists_sheets: false,
        };
        Reader { text: text.reader(), options }
    }
}
