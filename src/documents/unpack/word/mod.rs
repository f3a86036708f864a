//! A `.docx` as it reads once its tracked changes are accepted.

mod body;
mod numbering;

use std::collections::HashMap;

use anyhow::Result;
use roxmltree::{Document, Node};

use super::{Archive, Output, Piece, damaged};
use crate::pictures::{PictureFile, is_picture};
use body::Body;
use numbering::Numbering;

/// A document with fewer letters than this is taken for a wrapper around its pictures.
const LEAST_LETTERS: usize = 100;

/// One part's reference to another.
struct Link {
    role: String,
    part: String,
}

fn parse(xml: &str) -> Result<Document<'_>> {
    Document::parse(xml).map_err(damaged)
}

/// Names are compared without their namespace, which differs between the standard's two forms.
fn child<'a>(node: Node<'a, 'a>, name: &str) -> Option<Node<'a, 'a>> {
    node.children().find(|child| child.tag_name().name() == name)
}

fn attribute<'a>(node: Node<'a, 'a>, name: &str) -> Option<&'a str> {
    node.attributes().find(|attribute| attribute.name() == name).map(|attribute| attribute.value())
}

fn below<'a>(node: Node<'a, 'a>, path: &[&str]) -> Option<Node<'a, 'a>> {
    path.iter().try_fold(node, |node, name| child(node, name))
}

/// The `val` of the element at the end of `path`.
fn value<'a>(node: Node<'a, 'a>, path: &[&str]) -> Option<&'a str> {
    attribute(below(node, path)?, "val")
}

/// The links of `part`, by their ids. The package's own are those of the empty name.
fn links(archive: &mut Archive, part: &str) -> Result<HashMap<String, Link>> {
    let (folder, file) = part.split_at(part.rfind('/').map_or(0, |slash| slash + 1));
    let name = format!("{folder}_rels/{file}.rels");
    if !archive.has(&name) {
        return Ok(HashMap::new());
    }
    let xml = archive.text(&name)?;
    let link = |node: Node| {
        let target = node.attribute("Target")?;
        let part =
            target.strip_prefix('/').map_or_else(|| format!("{folder}{target}"), String::from);
        let role = node.attribute("Type")?.rsplit('/').next()?.into();
        Some((node.attribute("Id")?.into(), Link { role, part }))
    };
    Ok(parse(&xml)?.root_element().children().filter_map(link).collect())
}

/// `None` if the archive is no Word document.
pub fn main_part(archive: &mut Archive) -> Result<Option<String>> {
    let main = links(archive, "")?.into_values().find(|link| link.role == "officeDocument");
    let usual = archive.has("word/document.xml").then(|| "word/document.xml".into());
    Ok(main.map(|link| link.part).filter(|part| part.starts_with("word/")).or(usual))
}

pub fn read(archive: &mut Archive, main: &str, out: &mut Output) -> Result<()> {
    let links = links(archive, main)?;
    let mut part_for = |role: &str| match links.values().find(|link| link.role == role) {
        Some(link) if archive.has(&link.part) => archive.text(&link.part),
        _ => Ok("<none/>".into()),
    };
    let styles = part_for("styles")?;
    let lists = part_for("numbering")?;
    let note_parts = [part_for("footnotes")?, part_for("endnotes")?];
    let mut body = Body::new(Numbering::new(&parse(&lists)?, &parse(&styles)?));
    let xml = archive.text(main)?;
    let document = parse(&xml)?;
    let text = body.text_of(document.root_element())?;
    let pictures = std::mem::take(&mut body.pictures);

    let mut margins = |reference: &str| {
        let mut texts = Vec::new();
        let references = document.descendants().filter(|node| node.tag_name().name() == reference);
        for link in references.filter_map(|node| links.get(attribute(node, "id")?)) {
            let own = body.text_of(parse(&archive.text(&link.part)?)?.root_element())?;
            if !texts.contains(&own) {
                texts.push(own);
            }
        }
        anyhow::Ok(texts.concat())
    };
    let headers = margins("headerReference")?;
    let footers = margins("footerReference")?;
    let notes = body.notes_from([&parse(&note_parts[0])?, &parse(&note_parts[1])?])?;
    let is_wrapper = text.chars().filter(|it| it.is_alphanumeric()).count() < LEAST_LETTERS;
    for text in [headers, text, notes, footers].into_iter().filter(|text| !text.trim().is_empty()) {
        out.piece(Piece::Text(text))?;
    }

    let mut left_out = body.embedded;
    for (link, number) in pictures.iter().filter_map(|id| links.get(id)).zip(1..) {
        match (is_wrapper && archive.has(&link.part))
            .then(|| archive.bytes(&link.part))
            .transpose()?
        {
            Some(bytes) if is_picture(&bytes) => {
                out.piece(Piece::Picture(PictureFile {
                    name: format!("picture {number}"),
                    bytes: bytes.into(),
                }))?;
            }
            _ => left_out += 1,
        }
    }
    if left_out > 0 {
        out.notes.push(format!(
            "has {left_out} pictures or embedded files, which are left out; to show them, save it as PDF and add --pages-as-pictures"
        ));
    }
    Ok(())
}
