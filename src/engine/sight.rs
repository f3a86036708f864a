//! The vision tower at work, and the embeddings that it has made. They belong to a picture's content and to no
//! pass, so a pass that is planned again, or a client that asks again, loses none of the work.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::checkpoint::vision::{Vision, VisionPlaces};
use crate::compute::Processor;
use crate::model::vision::{Encoding, Tower, embedding_bytes, tower_bytes};
use crate::os::{Watched, silent_drive};
use crate::pictures::{Digest, Picture};
use crate::plan::load::PictureLoad;
use crate::plan::scheduler::Lane;
use crate::text::{PlacedPicture, Prompt};

/// About a turn of the scheduler's.
const STEP_TIME: Duration = Duration::from_millis(200);
/// The most that is kept of embeddings that no stream needs: those of a phone's photo.
const MOST_IDLE_BYTES: usize = 512 << 20;

struct AtWork {
    lane: Lane,
    digest: Digest,
    /// Its scratch memory goes with it.
    processor: Processor,
    encoding: Encoding<Processor>,
}

pub struct Sight {
    places: Arc<VisionPlaces>,
    /// Whether anything is kept for a later request.
    keeps: bool,
    tower: Option<Tower<Processor>>,
    /// At most one for each lane, as the plan counts them.
    at_work: Vec<AtWork>,
    /// The longest unused first.
    finished: Vec<(Digest, Vec<f32>)>,
    /// The pictures that the plan counts.
    pub needed: HashSet<Digest>,
}

/// What the prompt's pictures take of memory.
pub fn picture_loads(
    places: &VisionPlaces,
    prompt: &Prompt,
    tile_rows: usize,
) -> Result<Vec<PictureLoad>> {
    let load = |PlacedPicture { picture, rows, .. }: &PlacedPicture| {
        let config = &places.open()?.config;
        let [host_bytes, tower_bytes] = tower_bytes(config, picture.tokens(), tile_rows);
        Ok(PictureLoad {
            digest: picture.digest,
            rows: rows.clone(),
            embedding_bytes: embedding_bytes(config, picture.tokens()),
            host_bytes: host_bytes + picture.decoding_bytes,
            tower_bytes,
        })
    };
    prompt.pictures.iter().map(load).collect()
}

impl Sight {
    pub fn new(places: Arc<VisionPlaces>, keeps: bool) -> Self {
        Self {
            places,
            keeps,
            tower: None,
            at_work: Vec::new(),
            finished: Vec::new(),
            needed: HashSet::new(),
        }
    }

    pub fn embeddings(&self, digest: &Digest) -> Option<&[f32]> {
        self.finished.iter().find(|(own, _)| own == digest).map(|(_, embeddings)| &embeddings[..])
    }

    /// Does a step's work on the picture. Returns the share of it that is done.
    pub fn advance(&mut self, processor: &Processor, lane: Lane, picture: &Picture) -> Result<f64> {
        processor.cpu().install(|| {
            let Some(tower) = &self.tower else {
                self.tower = Some(load_tower(processor, &self.places.open()?)?);
                return Ok(0.0);
            };
            let digest = picture.digest;
            let begun = self.at_work.extract_if(.., |work| work.digest == digest).last();
            self.at_work.retain(|work| work.lane != lane);
            let mut work = match begun {
                Some(work) => AtWork { lane, ..work },
                None => {
                    let encoding = Encoding::new(tower, processor, picture.pixels()?);
                    AtWork { lane, digest, processor: processor.sibling(), encoding }
                }
            };
            let started = Instant::now();
            while !work.encoding.is_done() && started.elapsed() < STEP_TIME {
                work.encoding.advance(tower, &work.processor)?;
                // A card only queues its work, which would then be in every other pass's way.
                processor.card().map_or(Ok(()), |card| card.finish())?;
            }
            if work.encoding.is_done() {
                self.finished.push((digest, work.encoding.into_embeddings()));
                return Ok(1.0);
            }
            let share_done = work.encoding.share_done();
            self.at_work.push(work);
            Ok(share_done)
        })
    }

    /// Frees what the plan does not count, but for embeddings within a small part of `spare_bytes`. Returns
    /// what those take.
    pub fn shrink(&mut self, tower_is_counted: bool, spare_bytes: usize) -> usize {
        self.at_work.retain(|work| tower_is_counted && self.needed.contains(&work.digest));
        self.tower.take_if(|_| !tower_is_counted);
        self.finished.sort_by_key(|(digest, _)| self.needed.contains(digest));
        let allowed = if self.keeps { MOST_IDLE_BYTES.min(spare_bytes / 8) } else { 0 };
        loop {
            let idle = self.finished.iter().filter(|(digest, _)| !self.needed.contains(digest));
            let idle_bytes = idle.map(|(_, embeddings)| size_of_val(&embeddings[..])).sum();
            if idle_bytes <= allowed {
                return idle_bytes;
            }
            self.finished.remove(0);
        }
    }

    /// Nothing is being computed. An unfinished picture stays until its memory is wanted, since its client may
    /// ask again.
    pub fn rest(&mut self) {
        if !self.keeps {
            self.release();
        }
        self.tower.take_if(|_| self.at_work.is_empty());
    }

    pub fn release(&mut self) {
        *self = Self::new(Arc::clone(&self.places), self.keeps);
    }
}

fn load_tower(processor: &Processor, vision: &Arc<Vision>) -> Result<Tower<Processor>> {
    let read = |name: &str| {
        let reading = {
            let vision = Arc::clone(vision);
            let name = name.to_owned();
            Watched::start(move |_| vision.read(&name))?
        };
        reading.wait().ok_or_else(|| silent_drive(vision.path_of(name)))?
    };
    Tower::load(processor, &vision.config, &read)
}
