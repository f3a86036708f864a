//! Paragraphs, tables and notes as text.

use anyhow::{Result, ensure};
use roxmltree::{Document, Node};

use super::{Numbering, attribute, below, value};
use crate::documents::sheet::table_line;

const DEEPEST: usize = 200;
const NOTE_KINDS: [&str; 2] = ["footnote", "endnote"];
/// Word's own limit on a table's columns.
const WIDEST_CELL: usize = 63;

pub struct Body {
    numbering: Numbering,
    /// The kind and id of each note that has been referred to.
    notes: Vec<(usize, String)>,
    /// The ids of the links to pictures.
    pub pictures: Vec<String>,
    /// Charts, and files within the file.
    pub embedded: usize,
    depth: usize,
}

fn is_hidden(run: Node) -> bool {
    below(run, &["rPr", "vanish"])
        .is_some_and(|mark| !matches!(attribute(mark, "val"), Some("0" | "false")))
}

impl Body {
    pub fn new(numbering: Numbering) -> Self {
        Self { numbering, notes: Vec::new(), pictures: Vec::new(), embedded: 0, depth: 0 }
    }

    pub fn text_of(&mut self, node: Node) -> Result<String> {
        let mut text = String::new();
        self.write_children(node, &mut text)?;
        Ok(text)
    }

    /// The notes that the text has referred to, in its order. `parts` has the footnotes and the endnotes.
    pub fn notes_from(&mut self, parts: [&Document; 2]) -> Result<String> {
        let mut text = String::new();
        for ((kind, id), number) in self.notes.clone().into_iter().zip(1..) {
            let mut all = parts[kind].root_element().children();
            if let Some(note) = all.find(|note| attribute(*note, "id") == Some(&id)) {
                text += &format!("[^{number}]: {}\n", self.text_of(note)?.trim());
            }
        }
        Ok(text)
    }

    fn write_children(&mut self, node: Node, out: &mut String) -> Result<()> {
        self.depth += 1;
        ensure!(
            self.depth <= DEEPEST,
            "is nested more than {DEEPEST} deep.\nOpen it, and save it as PDF."
        );
        for child in node.children().filter(Node::is_element) {
            self.write(child, out)?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn write(&mut self, node: Node, out: &mut String) -> Result<()> {
        match node.tag_name().name() {
            "t" => *out += node.text().unwrap_or_default(),
            "tab" | "ptab" => out.push('\t'),
            "br" | "cr" => out.push('\n'),
            "noBreakHyphen" => out.push('-'),
            "p" => self.write_paragraph(node, out)?,
            "tr" if below(node, &["trPr", "del"]).is_some() => {}
            "tr" => {
                let mut cells = Vec::new();
                self.gather_cells(node, &mut cells)?;
                *out += &table_line(&cells);
            }
            "r" if is_hidden(node) => {}
            // A fallback repeats what stands beside it.
            "del" | "moveFrom" | "Fallback" => {}
            "txbxContent" => {
                out.push('\n');
                self.write_children(node, out)?;
            }
            "blip" => self.pictures.extend(attribute(node, "embed").map(String::from)),
            "imagedata" => self.pictures.extend(attribute(node, "id").map(String::from)),
            "altChunk" | "chart" => self.embedded += 1,
            // These hold formatting, and its tab stops are no tabs.
            name if name.ends_with("Pr") => {}
            name => match NOTE_KINDS
                .iter()
                .position(|kind| name.strip_suffix("Reference") == Some(kind))
            {
                Some(kind) => {
                    self.notes.push((kind, attribute(node, "id").unwrap_or_default().into()));
                    *out += &format!("[^{}]", self.notes.len());
                }
                None => self.write_children(node, out)?,
            },
        }
        Ok(())
    }

    /// A paragraph whose end is deleted runs on into the next.
    fn write_paragraph(&mut self, paragraph: Node, out: &mut String) -> Result<()> {
        let runs_on = ["del", "moveFrom"]
            .iter()
            .any(|mark| below(paragraph, &["pPr", "rPr", mark]).is_some());
        if !runs_on && let Some(label) = self.numbering.next_label(paragraph) {
            out.insert_str(out.rfind('\n').map_or(0, |end| end + 1), &format!("{label} "));
        }
        self.write_children(paragraph, out)?;
        if !runs_on {
            out.push('\n');
        }
        Ok(())
    }

    /// A merged cell is followed by empty ones, so that the rest stay in their columns.
    fn gather_cells(&mut self, row: Node, cells: &mut Vec<String>) -> Result<()> {
        let is_own = |cell: &Node| {
            cell.ancestors().find(|above| above.tag_name().name() == "tr") == Some(row)
        };
        for cell in row.descendants().filter(|node| node.tag_name().name() == "tc").filter(is_own) {
            let span =
                value(cell, &["tcPr", "gridSpan"]).and_then(|span| span.parse().ok()).unwrap_or(1);
            cells.push(self.text_of(cell)?);
            cells.extend((1..WIDEST_CELL.min(span)).map(|_| String::new()));
        }
        Ok(())
    }
}
