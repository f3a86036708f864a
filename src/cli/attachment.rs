//! A file that goes with a message, from `run --file` or `/file`.

use std::path::Path;

use anyhow::Result;

use crate::documents::Reader;
use crate::text::Part;

/// Tags tell the model where a document ends and the question begins. A lone picture needs none.
pub fn read(path: &Path, reader: &Reader) -> Result<Vec<Part>> {
    let mut parts = reader.document(path)?.parts;
    if matches!(parts[..], [Part::Picture(_)]) {
        return Ok(parts);
    }
    let opening =
        format!("<file name=\"{}\">\n", path.file_name().unwrap_or_default().to_string_lossy());
    match &mut parts[0] {
        Part::Text(text) => text.insert_str(0, &opening),
        Part::Picture(_) => parts.insert(0, Part::Text(opening)),
    }
    let last = parts.pop_if(|part| part.text().is_some());
    let text = last.as_ref().and_then(Part::text).unwrap_or_default();
    parts.push(Part::Text(format!("{}\n</file>\n\n", text.trim_end_matches('\n'))));
    Ok(parts)
}
