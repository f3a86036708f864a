//! K3's chat format. Every piece of text is encoded on its own, and never into a control token.

use std::fmt;

use anyhow::Result;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::json::mend_surrogates;
use super::python_json::compact;
use super::reply::Channel;
use super::{
    Call, Codec, Conversation, Delta, Markers, Message, Part, PlacedPicture, Prompt, ReplyParser,
    ResponseFormat, Role, ToolChoice, Turn, cut, invalid,
};
use crate::pictures::{Picture, PictureFile};

// The fixed texts are part of the format: the model was trained on exactly these.
const TOOLS: &str = "# Tools\nHere are the available tools, described in JSONSchema.\n\n";
const MORE_TOOLS: &str = "## New Tools Available\nThe system dynamically extends the toolset via \
    lazy-loading.\nYou have access to all existing and extended tools.\nHere are the specs for the \
    extended tools.\n\n";
const EFFORT: &str = "`thinking_effort` guides on how much to think in your thinking channel (not \
    including the response channel), supported values include `low`, `medium`, `high`, and `max`.\n\
    Now the system is invoked with `thinking_effort=";
const CALLS_REQUIRED: &str =
    "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.";
const NO_CALLS: &str = "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.";
const RAW_JSON: &str = "Your response must be raw JSON data without markdown code blocks (```json) \
    or any additional formatting.";
const SCHEMA: &str = "The JSON data must match the following schema:\n";

/// Four times what ordinary text takes. More than this is refused without being encoded.
const MOST_BYTES_PER_TOKEN: usize = 16;

#[derive(Debug)]
pub struct TooLong {
    pub tokens: usize,
    /// Whether counting stopped early.
    pub at_least: bool,
    pub context: usize,
}

impl fmt::Display for TooLong {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, context, .. } = self;
        let about = if self.at_least { "about or over " } else { "" };
        write!(
            formatter,
            "the prompt has {about}{tokens} tokens, and the model's context is {context}.\nShorten the prompt."
        )
    }
}

impl std::error::Error for TooLong {}

/// Stops encoding once it is well past the context, so that a huge request is refused quickly.
struct Budget {
    context: usize,
    bytes: usize,
}

impl Budget {
    fn spend(&mut self, text: &str, tokens: usize) -> Result<()> {
        // Up to here the count in the refusal is exact.
        let most = self.context + (1 << 16);
        self.bytes += text.len();
        let tokens = tokens.max(self.bytes / MOST_BYTES_PER_TOKEN);
        anyhow::ensure!(tokens <= most, TooLong { tokens, at_least: true, context: self.context });
        Ok(())
    }
}

impl Codec {
    /// A raw prompt, in which the spellings of control tokens become their ids.
    pub fn encode_raw(&self, text: &str, context: usize) -> Result<Vec<u32>> {
        let mut budget = Budget { context, bytes: 0 };
        let mut ids = Vec::new();
        budget.spend(text, 0)?;
        for part in cut::parts(text) {
            budget.spend("", ids.len())?;
            ids.extend(self.tokenizer.encode_with_controls(part)?);
        }
        Ok(ids)
    }

    /// The prompt may be somewhat longer than `context`; the engine has the last word on that.
    pub fn render(&self, conversation: &Conversation, context: usize) -> Result<Prompt> {
        let mut out = self.writer(context)?;
        let effort = conversation.effort;
        if !conversation.tools.is_empty() {
            out.note(
                "tool-declare",
                &format!("{TOOLS}{}", fenced(&conversation.tools.clone().into())),
            )?;
        }
        if effort.thinks() {
            out.note("thinking-effort", &format!("{EFFORT}{}`.", effort.name()))?;
        }
        let mut starts = Vec::new();
        let mut preamble = None;
        let (mut calls, mut results): (&[Call], usize) = (&[], 0);
        let both_results =
            |a: &Message, b: &Message| matches!((&a.role, &b.role), (Role::Tool(_), Role::Tool(_)));
        let unfinished = conversation.unfinished();
        let finished = conversation.messages.len() - usize::from(unfinished.is_some());
        for run in conversation.messages[..finished].chunk_by(both_results) {
            let message = &run[0];
            if !matches!(message.role, Role::System | Role::Tools(_)) {
                preamble.get_or_insert(out.ids.len());
            }
            starts.push(out.ids.len());
            match &message.role {
                Role::System => out.plain("system", message)?,
                Role::User => out.plain("user", message)?,
                Role::Tools(tools) => out.note(
                    "tool-declare",
                    &format!("{MORE_TOOLS}{}", fenced(&tools.clone().into())),
                )?,
                Role::Assistant(turn) => {
                    calls = &turn.calls;
                    results = 0;
                    out.turn(message, turn, effort.thinks())?;
                }
                Role::Tool(_) => out.results(run, calls, &mut results)?,
            }
        }

        let after_messages = out.ids.len();
        match conversation.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => out.note("tool-choice", NO_CALLS)?,
            ToolChoice::Required | ToolChoice::Named(_) => {
                out.note("tool-choice", CALLS_REQUIRED)?
            }
        }
        let invoked = |format: &str| {
            format!("The system is invoked with `response_format={format}`.\n{RAW_JSON}")
        };
        match &conversation.format {
            ResponseFormat::Text => {}
            ResponseFormat::JsonObject => out.note("response-format", &invoked("json_object"))?,
            ResponseFormat::JsonSchema(schema) => {
                out.note(
                    "response-format",
                    &format!("{}\n{SCHEMA}{}", invoked("json_schema"), fenced(schema)),
                )?;
            }
        }
        // Those notes will be gone from the next turn's prompt; without them it extends this one.
        let before_notes = (out.ids.len() > after_messages).then_some(after_messages);
        out.begin_reply(conversation)?;
        // An agent's tools stay the same when its system prompt names another project.
        let after_tools = starts.first().copied().filter(|_| !conversation.tools.is_empty());
        // Another question may follow the same picture.
        let after_pictures = out.pictures.iter().rev().map(|placed| placed.rows.end + 1);
        let boundaries =
            before_notes.into_iter().chain(after_pictures).chain(preamble).chain(after_tools);
        let boundaries = boundaries.chain(starts.into_iter().rev()).collect();
        Ok(Prompt {
            ids: out.ids,
            boundaries,
            opening: preamble.unwrap_or(0),
            pictures: out.pictures,
        })
    }

    pub fn read_picture(&self, file: &PictureFile) -> Result<Picture> {
        self.pictures.read(file).map_err(|error| invalid(&file.name, error.to_string()))
    }

    fn writer(&self, context: usize) -> Result<Writer<'_>> {
        Ok(Writer {
            codec: self,
            markers: self.vocabulary.markers()?,
            ids: Vec::new(),
            pictures: Vec::new(),
            budget: Budget { context, bytes: 0 },
        })
    }

    /// What ends the thinking and starts the response.
    pub(super) fn end_of_thinking(&self) -> Result<Vec<u32>> {
        let mut out = self.writer(0)?;
        out.close("think").and_then(|()| out.open("response", &[]))?;
        Ok(out.ids)
    }

    /// Generated `ids` as a whole turn, closed if they were cut off. `None` unless they say exactly
    /// `reasoning` and `content`.
    pub fn own_turn(
        &self,
        ids: &[u32],
        thinking: bool,
        reasoning: &str,
        content: &str,
    ) -> Option<Vec<u32>> {
        let mut out = self.writer(0).ok()?;
        let mut parser = ReplyParser::new(&self.vocabulary, thinking).ok()?;
        let body = ids
            .split_last()
            .filter(|(last, _)| self.vocabulary.is_stop(**last))
            .map_or(ids, |(_, body)| body);
        let is_sound =
            |&id: &u32| (id as usize) < self.vocabulary.size() && !self.vocabulary.is_stop(id);
        body.iter().all(is_sound).then_some(())?;
        let mut deltas = Vec::from_iter(body.iter().flat_map(|&id| parser.push(id)));
        if body.len() == ids.len() {
            if parser.channel() == Channel::Think {
                out.ids = self.end_of_thinking().ok()?;
            }
            if matches!(parser.channel(), Channel::Think | Channel::Response) {
                out.close("response").ok()?;
            }
            out.close("message").ok()?;
        }
        deltas.extend(parser.finish());
        let mut found_reasoning = String::new();
        let mut found_content = String::new();
        for delta in deltas {
            match delta {
                Delta::Reasoning(text) => found_reasoning += &text,
                Delta::Content(text) => found_content += &text,
                Delta::Call(_) => return None,
            }
        }
        (found_reasoning == reasoning && found_content == content)
            .then(|| [body, &out.ids, &[out.markers.end]].concat())
    }
}

fn fenced(json: &Value) -> String {
    format!("```json\n{}\n```", compact(json))
}

pub(super) fn escape(value: &str) -> String {
    value.replace('&', "&amp;").replace('"', "&quot;")
}

struct Writer<'a> {
    codec: &'a Codec,
    markers: Markers,
    ids: Vec<u32>,
    pictures: Vec<PlacedPicture>,
    budget: Budget,
}

impl Writer<'_> {
    fn text(&mut self, text: &str) -> Result<()> {
        self.budget.spend(text, self.ids.len())?;
        for part in cut::parts(text) {
            self.budget.spend("", self.ids.len())?;
            self.codec.tokenizer.encode_part(part, &mut self.ids)?;
        }
        Ok(())
    }

    /// A picture that could not fit is refused before it is decoded.
    fn picture(&mut self, file: &PictureFile) -> Result<()> {
        let tokens = self.codec.pictures.tokens(file);
        let tokens =
            self.ids.len() + tokens.map_err(|error| invalid(&file.name, error.to_string()))?;
        let context = self.budget.context;
        anyhow::ensure!(tokens <= context, TooLong { tokens, at_least: true, context });
        let [begin, content, pad, end] = self.codec.vocabulary.media_markers()?;
        let picture = self.codec.read_picture(file)?;
        let start = self.ids.len();
        self.ids.push(begin);
        self.text(&format!("image {}", picture.size))?;
        self.ids.push(content);
        let rows = self.ids.len()..self.ids.len() + picture.tokens();
        self.ids.resize(rows.end, pad);
        self.ids.push(end);
        self.pictures.push(PlacedPicture { picture, start, rows });
        Ok(())
    }

    /// An empty `name` is left out.
    fn open(&mut self, tag: &str, attributes: &[(&str, &str)]) -> Result<()> {
        self.ids.push(self.markers.open);
        self.text(tag)?;
        for (key, value) in attributes.iter().filter(|&&attribute| attribute != ("name", "")) {
            for text in [&format!(" {key}"), "=\"", &escape(value), "\""] {
                self.text(text)?;
            }
        }
        self.ids.push(self.markers.sep);
        Ok(())
    }

    fn close(&mut self, tag: &str) -> Result<()> {
        self.ids.push(self.markers.close);
        self.text(tag)?;
        self.ids.push(self.markers.sep);
        Ok(())
    }

    fn element(&mut self, tag: &str, attributes: &[(&str, &str)], text: &str) -> Result<()> {
        self.open(tag, attributes)?;
        self.text(text)?;
        self.close(tag)
    }

    fn content(&mut self, tag: &str, attributes: &[(&str, &str)], parts: &[Part]) -> Result<()> {
        self.open(tag, attributes)?;
        for part in parts {
            match part {
                Part::Text(text) => self.text(text)?,
                Part::Picture(file) => self.picture(file)?,
            }
        }
        self.close(tag)
    }

    fn message(&mut self, attributes: &[(&str, &str)], parts: &[Part]) -> Result<()> {
        self.content("message", attributes, parts)?;
        self.ids.push(self.markers.end);
        Ok(())
    }

    fn note(&mut self, kind: &str, text: &str) -> Result<()> {
        self.message(&[("role", "system"), ("type", kind)], &[Part::Text(text.into())])
    }

    fn plain(&mut self, role: &str, message: &Message) -> Result<()> {
        self.message(&[("role", role), ("name", &message.name)], &message.content)
    }

    fn turn(&mut self, message: &Message, turn: &Turn, thinking: bool) -> Result<()> {
        self.open("message", &[("role", "assistant"), ("name", &message.name)])?;
        if let Some((_, ids)) = turn.own_ids.as_ref().filter(|(thought, _)| *thought == thinking) {
            self.open(if thinking { "think" } else { "response" }, &[])?;
            self.ids.extend(ids);
            return Ok(());
        }
        if thinking {
            self.element("think", &[], &turn.reasoning)?;
        }
        self.content("response", &[], &message.content)?;
        if !turn.calls.is_empty() {
            self.open("tools", &[])?;
            for (call, index) in turn.calls.iter().zip(1..) {
                self.open("call", &[("tool", &call.name), ("index", &format!("{index}"))])?;
                self.arguments(&call.arguments)?;
                self.close("call")?;
            }
            self.close("tools")?;
        }
        self.close("message")?;
        self.ids.push(self.markers.end);
        Ok(())
    }

    /// An unfinished reply is left open, as it was when it was cut off.
    fn begin_reply(&mut self, conversation: &Conversation) -> Result<()> {
        let unfinished = conversation.unfinished();
        let name = unfinished.map_or("", |(message, _)| &message.name);
        self.open("message", &[("role", "assistant"), ("name", name)])?;
        if conversation.effort.thinks() {
            self.open("think", &[])?;
            self.text(unfinished.map_or("", |(_, turn)| &turn.reasoning))?;
            if conversation.starts_by_thinking() {
                return Ok(());
            }
            self.close("think")?;
        }
        self.open("response", &[])?;
        self.text(&conversation.begun_answer())
    }

    fn arguments(&mut self, arguments: &str) -> Result<()> {
        let arguments = &*mend_surrogates(arguments);
        let mut parser = serde_json::Deserializer::from_str(arguments);
        match parser.deserialize_map(Members).and_then(|members| parser.end().map(|()| members)) {
            Ok(members) => {
                for (key, kind, value) in &members {
                    self.element("argument", &[("key", key), ("type", kind)], value)?;
                }
                Ok(())
            }
            Err(_) if arguments.is_empty() => Ok(()),
            Err(_) => self.element("json", &[("type", "object")], arguments),
        }
    }

    /// Consecutive results. `count` is that of the results since `calls` were made.
    fn results(&mut self, run: &[Message], calls: &[Call], count: &mut usize) -> Result<()> {
        // Sorted, so that thousands of calls and results do not take their square.
        let mut by_id =
            Vec::from_iter(calls.iter().enumerate().map(|(index, call)| (&call.id, index)));
        by_id.sort_unstable();
        let call_of = |message: &Message| match &message.role {
            Role::Tool(id) if !id.is_empty() => by_id
                .get(by_id.partition_point(|known| known.0 < id))
                .filter(|known| known.0 == id)
                .map(|known| known.1),
            _ => None,
        };
        let mut results = Vec::from_iter(run.iter().map(|message| (call_of(message), message)));
        let all_match = results.iter().all(|(call, _)| call.is_some());
        if all_match {
            results.sort_by_key(|(call, _)| *call);
        }
        for (call, message) in results {
            let own_name = Some(&message.name).filter(|name| !name.is_empty());
            let name = call.filter(|_| all_match).map(|call| &calls[call].name).or(own_name);
            let name = name.or(calls.get(*count).map(|call| &call.name)).ok_or_else(|| {
                invalid("messages", "has a tool result that answers no call.\nSend the assistant's message with its `tool_calls` before it.")
            })?;
            *count += 1;
            self.message(
                &[("role", "tool"), ("tool", name), ("index", &count.to_string())],
                &message.content,
            )?;
        }
        Ok(())
    }
}

/// An object's members in the order written: key, type, and a string's text or any other's source.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'static str, String)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            let source = value.get();
            let kind = match source.as_bytes()[0] {
                b'"' => "string",
                b'{' => "object",
                b'[' => "array",
                b't' | b'f' => "boolean",
                b'n' => "null",
                _ => "number",
            };
            let text =
                if kind == "string" { serde_json::from_str(source) } else { Ok(source.into()) };
            members.push((key, kind, text.map_err(serde::de::Error::custom)?));
        }
        Ok(members)
    }
}
