//! Tasks and events as JSON. A float crosses as its bits, since JSON has no NaN or infinity.
//!
//! Each `...Form` mirrors one of the engine's types, and stops compiling if that gains a field.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::engine::{
    Census, Class, Drafts, End, Event, Generation, Mode, Output, Sampling, Score, Scoring, Status,
    Task, Token, Totals, Work,
};
use crate::store::experts::{Counts, DriveReport, Waits};
use crate::text::{Delta, Guide, GuideSource, Prompt};

#[derive(Serialize, Deserialize)]
pub struct SentTask {
    #[serde(with = "ClassForm")]
    class: Class,
    work: SentWork,
}

#[derive(Serialize, Deserialize)]
enum SentWork {
    Generate(Box<SentGeneration>),
    Score(Scoring),
}

#[derive(Serialize, Deserialize)]
struct SentGeneration {
    #[serde(with = "GenerationForm")]
    generation: Generation,
    guide: Option<GuideSource>,
}

impl From<Task> for SentTask {
    fn from(Task { class, work }: Task) -> Self {
        let work = match work {
            Work::Score(scoring) => SentWork::Score(scoring),
            Work::Generate(mut generation) => {
                let guide = generation.guide.take().map(|guide| guide.source().clone());
                SentWork::Generate(Box::new(SentGeneration { generation: *generation, guide }))
            }
        };
        Self { class, work }
    }
}

impl SentTask {
    pub fn into_task(
        self,
        build_guide: impl FnOnce(&GuideSource) -> Result<Option<Guide>>,
    ) -> Result<Task> {
        let work = match self.work {
            SentWork::Score(scoring) => Work::Score(scoring),
            SentWork::Generate(sent) => {
                let guide = sent.guide.as_ref().map(build_guide).transpose()?.flatten();
                Work::Generate(Box::new(Generation { guide, ..sent.generation }))
            }
        };
        Ok(Task { class: self.class, work })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Class")]
enum ClassForm {
    Interactive,
    Bulk,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Generation")]
struct GenerationForm {
    prompt: Prompt,
    mode: Mode,
    max_new: Option<usize>,
    more_choices: usize,
    #[serde(with = "SamplingForm")]
    sampling: Sampling,
    stops: Vec<String>,
    #[serde(skip)]
    guide: Option<Guide>,
    prompt_scores: Option<usize>,
    scores: Option<usize>,
    watched: Vec<u32>,
    supersedes: bool,
    #[serde(with = "as_bits")]
    known: Vec<Vec<(u32, Option<Score>)>>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Sampling")]
struct SamplingForm {
    #[serde(with = "as_bits")]
    temperature: f32,
    top_k: usize,
    #[serde(with = "as_bits")]
    top_p: f32,
    #[serde(with = "as_bits")]
    min_p: f32,
    #[serde(with = "as_bits")]
    presence_penalty: f32,
    #[serde(with = "as_bits")]
    frequency_penalty: f32,
    #[serde(with = "as_bits")]
    repetition_penalty: f32,
    #[serde(with = "as_bits")]
    logit_bias: BTreeMap<u32, f32>,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Event")]
pub enum EventForm {
    Prompt {
        cached: usize,
        #[serde(with = "as_bits")]
        done: f64,
    },
    Picture {
        number: usize,
        #[serde(with = "as_bits")]
        done: f64,
    },
    PromptScore(#[serde(with = "as_bits")] Score),
    Checked(Drafts),
    Output(#[serde(with = "OutputForm")] Output),
    Scored {
        text: usize,
        #[serde(with = "as_bits")]
        logprobs: Option<Vec<f32>>,
    },
    Pass {
        number: u64,
        #[serde(with = "boxed_totals")]
        cost: Box<Totals>,
    },
    Failed(String),
    Refused(String),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Output")]
struct OutputForm {
    choice: usize,
    #[serde(with = "as_bits")]
    token: Option<Token>,
    deltas: Vec<Delta>,
    end: Option<End>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Status")]
pub struct StatusForm {
    #[serde(with = "TotalsForm")]
    totals: Totals,
    generated_tokens: u64,
    #[serde(with = "CensusForm")]
    interactive: Census,
    #[serde(with = "CensusForm")]
    bulk: Census,
    /// A client gets `DriveFigures` instead.
    #[serde(skip)]
    drives: Vec<(String, DriveReport)>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Census")]
struct CensusForm {
    active: usize,
    waiting: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Totals")]
struct TotalsForm {
    passes: usize,
    rows: usize,
    checks: usize,
    drafts: Drafts,
    #[serde(with = "CountsForm")]
    experts: Counts,
    trunk_bytes: u64,
    #[serde(with = "WaitsForm")]
    waits: Waits,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Counts")]
struct CountsForm {
    reads: u64,
    bytes: u64,
    hits: u64,
    sent: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Waits")]
struct WaitsForm {
    drives: Duration,
    bus: Duration,
}

mod boxed_totals {
    use super::{Deserializer, Serializer, Totals, TotalsForm};

    pub fn serialize<S: Serializer>(totals: &Totals, serializer: S) -> Result<S::Ok, S::Error> {
        TotalsForm::serialize(totals, serializer)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Box<Totals>, D::Error> {
        TotalsForm::deserialize(input).map(Box::new)
    }
}

mod as_bits {
    use super::{Deserialize, Deserializer, HasFloats, Serialize, Serializer};

    pub fn serialize<T: HasFloats, S: Serializer>(value: &T, out: S) -> Result<S::Ok, S::Error> {
        value.encode().serialize(out)
    }

    pub fn deserialize<'a, T: HasFloats, D: Deserializer<'a>>(input: D) -> Result<T, D::Error> {
        T::Bits::deserialize(input).map(T::decode)
    }
}

trait HasFloats {
    /// The same value, with an integer in the place of each float.
    type Bits: Serialize + DeserializeOwned;

    fn encode(&self) -> Self::Bits;
    fn decode(bits: Self::Bits) -> Self;
}

impl HasFloats for f32 {
    type Bits = u32;

    fn encode(&self) -> u32 {
        self.to_bits()
    }

    fn decode(bits: u32) -> Self {
        Self::from_bits(bits)
    }
}

impl HasFloats for f64 {
    type Bits = u64;

    fn encode(&self) -> u64 {
        self.to_bits()
    }

    fn decode(bits: u64) -> Self {
        Self::from_bits(bits)
    }
}

impl<T: HasFloats> HasFloats for Option<T> {
    type Bits = Option<T::Bits>;

    fn encode(&self) -> Self::Bits {
        self.as_ref().map(T::encode)
    }

    fn decode(bits: Self::Bits) -> Self {
        bits.map(T::decode)
    }
}

impl<T: HasFloats> HasFloats for Vec<T> {
    type Bits = Vec<T::Bits>;

    fn encode(&self) -> Self::Bits {
        self.iter().map(T::encode).collect()
    }

    fn decode(bits: Self::Bits) -> Self {
        bits.into_iter().map(T::decode).collect()
    }
}

impl<T: HasFloats> HasFloats for (u32, T) {
    type Bits = (u32, T::Bits);

    fn encode(&self) -> Self::Bits {
        (self.0, self.1.encode())
    }

    fn decode((id, bits): Self::Bits) -> Self {
        (id, T::decode(bits))
    }
}

impl HasFloats for BTreeMap<u32, f32> {
    type Bits = Vec<(u32, u32)>;

    fn encode(&self) -> Self::Bits {
        self.iter().map(|(&id, &value)| (id, value).encode()).collect()
    }

    fn decode(bits: Self::Bits) -> Self {
        bits.into_iter().map(<(u32, f32)>::decode).collect()
    }
}

impl HasFloats for Score {
    type Bits = (Option<u32>, Vec<u32>, Vec<u32>);

    fn encode(&self) -> Self::Bits {
        (self.logprob.encode(), self.ids.clone(), self.logprobs.encode())
    }

    fn decode((logprob, ids, logprobs): Self::Bits) -> Self {
        Self { logprob: Option::decode(logprob), ids, logprobs: Vec::decode(logprobs) }
    }
}

impl HasFloats for Token {
    type Bits = (u32, Option<<Score as HasFloats>::Bits>, bool, bool);

    fn encode(&self) -> Self::Bits {
        (self.id, self.score.encode(), self.is_reasoning, self.is_content)
    }

    fn decode((id, score, is_reasoning, is_content): Self::Bits) -> Self {
        Self { id, score: Option::decode(score), is_reasoning, is_content }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::remote::protocol::{Response, read_line, write_line};

    /// Zeros, a subnormal, a third, the infinities, and NaNs of either sign with a payload.
    const BITS: [u32; 8] =
        [0, 1 << 31, 1, 0x3eaa_aaab, 0x7f80_0000, 0xff80_0000, 0x7fc0_1234, 0xffc0_0001];

    fn cross<T: Serialize + DeserializeOwned>(message: &T) -> T {
        let mut line = Vec::new();
        write_line(&mut line, message).unwrap();
        read_line(&mut &line[..]).unwrap()
    }

    fn bits(floats: &[f32]) -> Vec<u32> {
        floats.iter().map(|float| float.to_bits()).collect()
    }

    fn score() -> Score {
        let logprobs = BITS.map(f32::from_bits).to_vec();
        Score { logprob: Some(f32::NEG_INFINITY), ids: vec![7; BITS.len()], logprobs }
    }

    #[test]
    fn every_float_of_an_event_crosses_bit_for_bit() {
        let token = Token { id: 3, score: Some(score()), is_reasoning: false, is_content: true };
        let events = [
            Event::PromptScore(score()),
            Event::Output(Output { choice: 1, token: Some(token), deltas: Vec::new(), end: None }),
            Event::Scored { text: 2, logprobs: Some(score().logprobs) },
        ];
        for event in events {
            let sent = format!("{event:?}");
            let Response::Event(9, event) = cross(&Response::Event(9, event)) else { panic!() };
            assert_eq!(format!("{event:?}"), sent);
            let logprobs = match event {
                Event::PromptScore(score) => score.logprobs,
                Event::Output(output) => output.token.unwrap().score.unwrap().logprobs,
                Event::Scored { logprobs, .. } => logprobs.unwrap(),
                other => panic!("{other:?}"),
            };
            assert_eq!(bits(&logprobs), BITS);
        }
    }

    #[test]
    fn every_float_of_a_task_crosses_bit_for_bit() {
        let logit_bias = (0..).zip(BITS.map(f32::from_bits)).collect();
        let sampling =
            Sampling { logit_bias, top_p: f32::NAN, seed: u64::MAX, ..Sampling::default() };
        let sent = format!("{sampling:?}");
        let known = vec![vec![(5, Some(score()))]];
        let task = Task::bulk(Generation { sampling, known, ..Generation::default() });
        let task = cross(&SentTask::from(task)).into_task(|_| unreachable!()).unwrap();
        let Task { class: Class::Bulk, work: Work::Generate(generation) } = task else { panic!() };
        assert_eq!(format!("{:?}", generation.sampling), sent);
        assert_eq!(bits(&Vec::from_iter(generation.sampling.logit_bias.into_values())), BITS);
        assert_eq!(bits(&generation.known[0][0].1.as_ref().unwrap().logprobs), BITS);
    }
}
