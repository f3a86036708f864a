//! Any file of a user's, as what the model is shown of it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::Input;
use super::input::unreadable;
use super::kind::{Kind, START_BYTES};
use super::unpack::{
    self, Content, LARGEST_FILE_BYTES, Options, Piece, SAVE_AS_KNOWN, too_much_text,
};
use crate::os::TextReader;
use crate::os::system::show_bytes;
use crate::pictures::PictureFile;
use crate::text::Part;

const LARGEST_PICTURE_BYTES: u64 = 100_000_000;

#[derive(Clone)]
pub struct Reader {
    pub text: TextReader,
    pub options: Options,
}

impl Default for Reader {
    fn default() -> Self {
        let text = TextReader { largest_bytes: unpack::MOST_TEXT_BYTES as u64, encoding: None };
        Self { text, options: Options::default() }
    }
}

/// What the model is shown of a file. No two texts are neighbours.
pub struct Document {
    pub parts: Vec<Part>,
}

impl Document {
    /// Its texts, without its pictures.
    pub fn text(&self) -> String {
        Vec::from_iter(self.parts.iter().filter_map(Part::text)).join("\n")
    }

    /// Its parts as a message of their own. White space at a text's ends tells nothing.
    pub fn trimmed(&self) -> Vec<Part> {
        let trim = |part: &Part| {
            part.text().map_or_else(
                || part.clone(),
                |text| Part::Text(text.trim_start_matches('\n').trim_end().into()),
            )
        };
        self.parts.iter().map(trim).collect()
    }

    /// Its parts before a question. Tags tell the model where it ends, though a lone picture needs none.
    pub fn attached_as(self, name: &str) -> Vec<Part> {
        let mut parts = self.parts;
        if matches!(parts[..], [Part::Picture(_)]) {
            return parts;
        }
        let opening = format!("<file name=\"{name}\">\n");
        match &mut parts[0] {
            Part::Text(text) => text.insert_str(0, &opening),
            Part::Picture(_) => parts.insert(0, Part::Text(opening)),
        }
        let last = parts.pop_if(|part| part.text().is_some());
        let text = last.as_ref().and_then(Part::text).unwrap_or_default();
        parts.push(Part::Text(format!("{}\n</file>\n\n", text.trim_end_matches('\n'))));
        parts
    }

    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Part::bytes).sum()
    }

    pub fn has_pictures(&self) -> bool {
        self.parts.iter().any(|part| part.picture().is_some())
    }
}

/// A file whose start has been read. It may be a pipe.
struct Begun<'a> {
    path: &'a Path,
    kind: Kind,
    start: Vec<u8>,
    /// Absent if `start` is all of it.
    rest: Option<File>,
}

impl<'a> Begun<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let failed = |error| unreadable(path, error);
        let mut rest = File::open(path).map_err(failed)?;
        let mut start = Vec::new();
        (&mut rest).take(START_BYTES).read_to_end(&mut start).map_err(failed)?;
        Ok(Self { path, kind: Kind::of(&start), start, rest: Some(rest) })
    }

    fn stream(self) -> impl Read {
        let rest =
            self.rest.map_or_else(|| Box::new(io::empty()) as Box<dyn Read>, |file| Box::new(file));
        io::Cursor::new(self.start).chain(rest)
    }

    fn into_picture(self) -> Result<Part> {
        let path = self.path;
        let mut bytes = Vec::new();
        let read = self.stream().take(LARGEST_PICTURE_BYTES + 1).read_to_end(&mut bytes);
        ensure!(
            read.map_err(|error| unreadable(path, error))? as u64 <= LARGEST_PICTURE_BYTES,
            "{} is larger than the limit of {}.\nSave it at a smaller size, or as JPEG.",
            path.display(),
            show_bytes(LARGEST_PICTURE_BYTES)
        );
        Ok(Part::Picture(PictureFile { name: path.display().to_string(), bytes: bytes.into() }))
    }

    /// The parsers jump about in a file, so a pipe's bytes are put into one.
    fn into_file(mut self) -> io::Result<File> {
        if let Some(file) = self.rest.take_if(|file| file.metadata().is_ok_and(|it| it.is_file())) {
            return Ok(file);
        }
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut self.stream().take(LARGEST_FILE_BYTES + 1), &mut copy)?;
        Ok(copy)
    }

    /// Returns what the file has turned out to be, and its lines.
    fn unpack(self, options: &Options) -> Result<(Content, File)> {
        let path = self.path;
        let mut file = self.into_file().map_err(|error| unreadable(path, error))?;
        file.rewind().map_err(|error| unreadable(path, error))?;
        let (report, lines) = unpack::in_child(file, options)
            .map_err(|error| anyhow!("{} {error}", path.display()))?;
        for note in report.notes {
            tracing::warn!("{} {note}", path.display());
        }
        Ok((report.content, lines))
    }
}

impl Reader {
    pub fn document(&self, path: &Path) -> Result<Document> {
        self.read(Begun::open(path)?)
    }

    /// A file that goes with a message.
    pub fn attachment(&self, path: &Path) -> Result<Vec<Part>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(self.document(path)?.attached_as(&name))
    }

    /// A file that has come with a request. Messages call it `name`.
    pub fn received(&self, name: &str, bytes: Vec<u8>) -> Result<Document> {
        let kind = Kind::of(&bytes[..bytes.len().min(START_BYTES as usize)]);
        self.read(Begun { path: Path::new(name), kind, start: bytes, rest: None })
    }

    fn read(&self, begun: Begun) -> Result<Document> {
        let name = begun.path.display();
        let is_text = begun.kind == Kind::Text;
        let document = Document { parts: self.parts(begun)? };
        let text = document.text();
        // A log may be full of the escapes that colour it.
        let is_control = |it: &char| it.is_control() && !it.is_whitespace() && *it != '\x1b';
        ensure!(
            !is_text || text.chars().filter(is_control).count() <= 8 + text.len() / 20,
            "{name} is not text, nor any other kind of file that millrace reads.\n{SAVE_AS_KNOWN}"
        );
        ensure!(
            document.has_pictures() || !text.trim().is_empty(),
            "{name} is empty.\nCheck that it is the right file."
        );
        Ok(document)
    }

    /// For a flag that takes only text. A text file comes back as it is, even if it is empty.
    pub fn text(&self, path: &Path) -> Result<String> {
        let document = Document { parts: self.parts(Begun::open(path)?)? };
        ensure!(
            !document.has_pictures(),
            "{} is a picture or has scanned pages, and only text will do here.\nSave it as text, or give it to `run --file`.",
            path.display()
        );
        Ok(document.text())
    }

    /// The file as a job's table. `None` if it is a document of another kind.
    pub fn table(&self, path: &Path) -> Result<Option<Input>> {
        let as_text = || Input::open_as(path, self.text.encoding).map(Some);
        if !path.is_file() {
            return if path.is_dir() { Ok(None) } else { as_text() };
        }
        let begun = Begun::open(path)?;
        match begun.kind {
            Kind::Text => as_text(),
            Kind::Picture | Kind::Pdf | Kind::RichText => Ok(None),
            Kind::Zip | Kind::Compound => match begun.unpack(&self.options)? {
                (Content::Sheet(sheet), lines) => Input::of_sheet(path, sheet, lines).map(Some),
                _ => Ok(None),
            },
        }
    }

    /// The names of the sheets that hold data, if the file is a workbook.
    pub fn sheets(&self, path: &Path) -> Result<Vec<String>> {
        let begun = Begun::open(path)?;
        if !matches!(begun.kind, Kind::Zip | Kind::Compound) {
            return Ok(Vec::new());
        }
        match begun.unpack(&Options { lists_sheets: true, ..Options::default() })? {
            (Content::SheetNames(names), _) => Ok(names),
            _ => Ok(Vec::new()),
        }
    }

    fn parts(&self, begun: Begun) -> Result<Vec<Part>> {
        let name = begun.path.display();
        let (content, lines) = match begun.kind {
            Kind::Text => return Ok(vec![Part::Text(self.text.stream(begun.stream(), &name)?)]),
            Kind::Picture => return Ok(vec![begun.into_picture()?]),
            Kind::RichText => bail!("{name} is in Rich Text Format.\n{SAVE_AS_KNOWN}"),
            Kind::Pdf | Kind::Zip | Kind::Compound => begun.unpack(&self.options)?,
        };
        let lines = BufReader::new(lines);
        if let Content::Sheet(sheet) = content {
            let text = sheet.text(lines, unpack::MOST_TEXT_BYTES)?;
            ensure!(text.len() <= unpack::MOST_TEXT_BYTES, "{name} {}", too_much_text());
            return Ok(vec![Part::Text(text)]);
        }
        let mut parts = Vec::new();
        for piece in serde_json::Deserializer::from_reader(lines).into_iter() {
            match (piece?, parts.last_mut()) {
                (Piece::Text(more), Some(Part::Text(text))) => text.extend(["\n", &more]),
                (Piece::Text(text), _) => parts.push(Part::Text(text)),
                (Piece::Picture(PictureFile { name: place, bytes }), _) => {
                    parts.push(Part::Picture(PictureFile {
                        name: format!("{name}, {place}"),
                        bytes,
                    }));
                }
            }
        }
        Ok(parts)
    }
}
