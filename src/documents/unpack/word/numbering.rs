//! The numbers of clauses and lists. Word stores only their rules, while a contract's text refers to the numbers.

use std::collections::HashMap;

use roxmltree::{Document, Node};

use super::{attribute, value};

const LEVELS: usize = 9;

#[derive(Clone, Default)]
struct Level {
    start: usize,
    format: String,
    /// Such as `%1.%2`, with the counts of this level and those above.
    pattern: String,
}

struct List {
    /// Lists with one definition count on together.
    definition: String,
    levels: [Level; LEVELS],
    /// The levels that start again at their next paragraph.
    restarts: [bool; LEVELS],
}

/// What a paragraph or its style says of its list. What it leaves open comes from `parent`.
#[derive(Clone, Default)]
struct Membership {
    list: Option<String>,
    level: Option<usize>,
    parent: Option<String>,
}

impl Membership {
    fn of(node: Node, parent: &[&str]) -> Self {
        Self {
            list: value(node, &["pPr", "numPr", "numId"]).map(String::from),
            level: number(value(node, &["pPr", "numPr", "ilvl"])),
            parent: value(node, parent).map(String::from),
        }
    }
}

pub struct Numbering {
    lists: HashMap<String, List>,
    styles: HashMap<String, Membership>,
    /// By definition.
    counts: HashMap<String, [Option<usize>; LEVELS]>,
}

fn number(text: Option<&str>) -> Option<usize> {
    text?.parse::<u16>().ok().map(usize::from)
}

fn named<'a>(node: Node<'a, 'a>, name: &'static str) -> impl Iterator<Item = Node<'a, 'a>> {
    node.descendants().filter(move |node| node.tag_name().name() == name)
}

fn level_of(node: Node) -> Option<usize> {
    number(attribute(node, "ilvl")).filter(|&level| level < LEVELS)
}

impl List {
    fn new(node: Node, definitions: &HashMap<&str, Node>) -> Option<Self> {
        let definition = value(node, &["abstractNumId"])?;
        let mut list = Self {
            definition: definition.into(),
            levels: Default::default(),
            restarts: [false; LEVELS],
        };
        for level in named(*definitions.get(definition)?, "lvl").chain(named(node, "lvl")) {
            list.levels[level_of(level)?] = Level {
                start: number(value(level, &["start"])).unwrap_or(1),
                format: value(level, &["numFmt"]).unwrap_or_default().into(),
                pattern: format!("{:.100}", value(level, &["lvlText"]).unwrap_or_default()),
            };
        }
        for change in named(node, "lvlOverride") {
            if let Some((level, start)) =
                level_of(change).zip(number(value(change, &["startOverride"])))
            {
                list.levels[level].start = start;
                list.restarts[level] = true;
            }
        }
        Some(list)
    }
}

impl Numbering {
    pub fn new(lists: &Document, styles: &Document) -> Self {
        let definitions = named(lists.root(), "abstractNum");
        let definitions = definitions
            .filter_map(|node| Some((attribute(node, "abstractNumId")?, node)))
            .collect();
        let list = |node| Some((attribute(node, "numId")?.into(), List::new(node, &definitions)?));
        let style =
            |node| Some((attribute(node, "styleId")?.into(), Membership::of(node, &["basedOn"])));
        Self {
            lists: named(lists.root(), "num").filter_map(list).collect(),
            styles: named(styles.root(), "style").filter_map(style).collect(),
            counts: HashMap::new(),
        }
    }

    /// Counts the paragraph, if it is in a list.
    pub fn next_label(&mut self, paragraph: Node) -> Option<String> {
        let own = Membership::of(paragraph, &["pPr", "pStyle"]);
        // Styles may be based on each other in a circle.
        let lineage = || {
            std::iter::successors(Some(&own), |it| self.styles.get(it.parent.as_ref()?)).take(20)
        };
        let list = self.lists.get_mut(lineage().find_map(|it| it.list.as_ref())?)?;
        let level = lineage().find_map(|it| it.level).unwrap_or(0).min(LEVELS - 1);
        let counts = self.counts.entry(list.definition.clone()).or_default();
        let restarts = std::mem::take(&mut list.restarts[level]);
        let Level { start, format, pattern } = &list.levels[level];
        counts[level] = Some(counts[level].filter(|_| !restarts).map_or(*start, |count| count + 1));
        counts[level + 1..].fill(None);
        if format == "bullet" {
            return Some("•".into());
        }
        let mut label = pattern.clone();
        for (index, (level, count)) in list.levels.iter().zip(*counts).enumerate() {
            label = label.replace(
                &format!("%{}", index + 1),
                &spell(count.unwrap_or(level.start), &level.format),
            );
        }
        Some(label).filter(|label| !label.is_empty())
    }
}

fn spell(count: usize, format: &str) -> String {
    let letters =
        || char::from(b'a' + ((count - 1) % 26) as u8).to_string().repeat(count.div_ceil(26));
    match (format, count) {
        ("none", _) => String::new(),
        ("decimalZero", _) => format!("{count:02}"),
        ("lowerLetter", 1..1000) => letters(),
        ("upperLetter", 1..1000) => letters().to_uppercase(),
        ("lowerRoman", 1..400) => roman(count),
        ("upperRoman", 1..400) => roman(count).to_uppercase(),
        _ => count.to_string(),
    }
}

fn roman(count: usize) -> String {
    const UNITS: [&str; 10] = ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"];
    const TENS: [&str; 10] = ["", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc"];
    "c".repeat(count / 100) + TENS[count / 10 % 10] + UNITS[count % 10]
}
