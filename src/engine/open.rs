//! From a directory to a loaded engine. Opening takes a moment and loading takes minutes, so whatever
//! can be refused is refused in between.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::device::{self, DeviceChoice};
use super::pressure::Pressure;
use super::runner::Runner;
use super::sight::{Sight, picture_loads};
use super::states::StateTable;
use super::tasks::Tasks;
use super::{Engine, Generation, Mode, Options, Totals};
use crate::checkpoint::vision::VisionPlaces;
use crate::checkpoint::{Config, demo, synth};
use crate::compute::{Accelerator, Cpu, Device, Processor};
use crate::engine::draft::{DraftSettings, Found, Speculator};
use crate::os::reader::Reader;
use crate::pictures::PictureReader;
use crate::plan::card_plan::CardPlan;
use crate::plan::forecast::Planner;
use crate::plan::load::Load;
use crate::plan::memory::{MemoryPlan, PlanSummary};
use crate::plan::scheduler::{ByLane, Scheduler, Settings};
use crate::store::drives::{Derived, Drive, Drives, Install, Locations};
use crate::store::experts::Experts;
use crate::store::states::{Keeping, StateStore};
use crate::store::trunk::Trunk;
use crate::text::{Codec, Vocabulary};

/// How a benchmark models a drive.
pub type MakeReader = fn(&Drive) -> Box<dyn Reader>;

/// What memory is planned for.
#[derive(Clone, Copy)]
struct Purpose {
    load: Load,
    /// Set aside for the caller.
    other_bytes: usize,
    may_be_raw: bool,
    /// The most that will ever pass through.
    rows: usize,
}

/// All that it takes to load an engine again. It holds nothing of the back end.
pub struct Recipe {
    opened: Opened,
    purpose: Purpose,
}

#[cfg(test)]
impl Engine {
    pub fn codec(&self) -> Codec {
        self.recipe.opened.codec().unwrap()
    }
}

impl Recipe {
    pub fn device(&self) -> DeviceChoice {
        self.opened.options.device
    }

    pub fn load(&self, device: DeviceChoice) -> Result<Engine> {
        let mut opened = self.opened.clone();
        opened.options.device = device;
        let cpu = Arc::clone(opened.processor.cpu());
        (opened.processor, opened.card) = device::choose(&opened.options, opened.config(), cpu)?;
        if opened.only_scores {
            opened = opened.for_scoring()?;
        }
        opened.plan_to(self.purpose)?.load(|_| {}, |_| {})
    }
}

/// A checked model whose weights are not loaded yet.
#[derive(Clone)]
pub struct Opened {
    pub(super) install: Install,
    pub vocabulary: Arc<Vocabulary>,
    pub vision: Arc<VisionPlaces>,
    pub is_made_up: bool,
    pub is_demo: bool,
    pub processor: Processor,
    card: Option<CardPlan>,
    only_scores: bool,
    pub options: Options,
}

fn is_streaming(install: &Install) -> bool {
    install.streams_from.is_some() && install.drives.missing().next().is_some()
}

impl Opened {
    pub fn new(locations: &Locations, mut options: Options) -> Result<Self> {
        let cpu = Arc::new(Cpu::new(options.kernels, options.threads)?);
        let install = cpu.install(|| Install::open(locations))?;
        // A wrong draft would cost a download.
        if is_streaming(&install) && !options.drafts.is_explicit {
            options.drafts = DraftSettings::NONE;
        }
        let checkpoint = &install.checkpoint;
        let vocabulary =
            Vocabulary::load(&checkpoint.meta_directory(), checkpoint.config.vocab_size)?;
        let is_made_up = synth::is_made_up(checkpoint.directory());
        if is_made_up {
            tracing::warn!(
                "this is not Kimi K3: the weights are made up, so the text means nothing"
            );
        }
        let is_demo = demo::is_demo(checkpoint.directory());
        if is_demo {
            tracing::warn!(
                "this is not Kimi K3, but a tiny demo model that knows a few bookkeeping tasks"
            );
        }
        if checkpoint.config.dsa_config.is_some() {
            tracing::warn!(
                "K3.1's indexer follows other engines; it is unchecked against Moonshot's own code"
            );
        }
        let (processor, card) = device::choose(&options, &checkpoint.config, cpu)?;
        Ok(Self {
            vision: Arc::new(install.vision_places(&locations.drives)),
            install,
            vocabulary: Arc::new(vocabulary),
            is_made_up,
            is_demo,
            processor,
            card,
            only_scores: false,
            options,
        })
    }

    pub fn config(&self) -> &Config {
        &self.install.checkpoint.config
    }

    pub fn codec(&self) -> Result<Codec> {
        let options = &self.options;
        let vision = Arc::clone(&self.vision);
        let pictures =
            PictureReader::new(vision, options.picture_tokens, options.share_for_requests());
        Codec::new(Arc::clone(&self.vocabulary), pictures)
    }

    /// What replies call the model.
    pub fn model_name(&self) -> &'static str {
        match (self.is_made_up, &self.config().dsa_config) {
            _ if self.is_demo => "millrace-demo",
            (true, _) => "made-up",
            (false, Some(_)) => "kimi-k3.1",
            (false, None) => "kimi-k3",
        }
    }

    pub fn drives(&self) -> &Drives {
        &self.install.drives
    }

    pub fn derived(&self) -> &Derived {
        &self.install.derived
    }

    /// Divides a card for an engine that will only score texts.
    pub fn for_scoring(self) -> Result<Self> {
        let card = self.card.map(|card| card.for_scoring(self.options.spine)).transpose()?;
        Ok(Self { card, only_scores: true, ..self })
    }

    /// Plans memory for one request, which is refused if it could not run.
    pub fn plan_for(self, request: &Generation) -> Result<Planned> {
        request.check(self.config(), self.config().max_position_embeddings)?;
        let pictures = picture_loads(&self.vision, &request.prompt, self.processor.tile_rows())?;
        let load = request.load().with_pictures(&pictures);
        let rows = load.positions.saturating_add(request.max_new.unwrap_or(usize::MAX));
        let may_be_raw = request.mode == Mode::Raw;
        let planned = self.plan_to(Purpose { load, other_bytes: 0, may_be_raw, rows })?;
        let room = planned.plan.context(load) + 1 - load.positions;
        if request.max_new.is_some_and(|max_new| max_new > room) {
            tracing::warn!(
                "the context has room for only {room} new tokens; the reply ends there at the latest"
            );
        }
        Ok(planned)
    }

    /// Finds the drafters that the plan has room for, and counts them in it.
    fn drafters(&self, plan: &mut MemoryPlan, load: Load, may_be_raw: bool) -> Result<Vec<Found>> {
        let Options { drafts, spine, .. } = &self.options;
        let places = crate::store::drives::drafters::places(&self.install);
        let found = drafts.find(&places, self.config(), *spine, may_be_raw)?;
        let is_afforded = |found: &Found| {
            let outcome = plan.add_drafter(*spine, load, found.footprint, found.is_asked_for);
            outcome.inspect_err(|error| found.decline(&error.to_string())).is_ok()
        };
        let found = found.into_iter().filter(is_afforded).collect();
        if let Some((card, plan)) = self.processor.card().zip(plan.card.as_ref()) {
            card.set_limits(plan.limit_bytes, plan.state_bytes);
        }
        Ok(found)
    }

    /// Plans memory for requests to come. `other_bytes` are set aside for the caller.
    pub fn plan(self, other_bytes: usize, may_be_raw: bool) -> Result<Planned> {
        self.plan_to(Purpose { load: Load::LEAST, other_bytes, may_be_raw, rows: usize::MAX })
    }

    fn plan_to(self, purpose: Purpose) -> Result<Planned> {
        let Purpose { load, other_bytes, may_be_raw, .. } = purpose;
        let drives = self.install.drives.list.len();
        let card = self.card.clone();
        let mut plan = self.options.plan(
            self.config(),
            drives,
            &self.processor,
            card,
            load.with(other_bytes),
        )?;
        plan.set_aside(other_bytes);
        let drafters = self.drafters(&mut plan, load, may_be_raw)?;
        Ok(Planned { opened: self, plan, drafters, purpose, make_reader: None })
    }
}

pub struct Planned {
    pub(super) opened: Opened,
    plan: MemoryPlan,
    drafters: Vec<Found>,
    purpose: Purpose,
    pub(super) make_reader: Option<(MakeReader, Arc<dyn Accelerator>)>,
}

impl Planned {
    pub fn summary(&self) -> PlanSummary {
        self.plan.summary(self.purpose.load)
    }

    pub fn planner(&self) -> Planner {
        let Options { keeping, sharing, pass_rows, drafts, .. } = &self.opened.options;
        // Nothing waits for a write here.
        let keeping = if *keeping == Keeping::Off { Keeping::Off } else { Keeping::Memory };
        let most_rows = pass_rows.unwrap_or(usize::MAX);
        let settings =
            Settings { keeping, sharing: *sharing, most_rows, has_drafts: drafts.deepest > 0 };
        let dspark_depth = if self.has_dspark() { drafts.deepest } else { 0 };
        Planner { memory: self.plan.clone(), settings, dspark_depth }
    }

    /// How memory is divided for the widest pass, and that pass's rows.
    pub fn widest_pass(&self) -> (PlanSummary, usize) {
        let load = self.purpose.load;
        let most_rows = self.opened.options.pass_rows.unwrap_or(usize::MAX);
        let rows = self.plan.widest_pass(load).clamp(1, most_rows);
        (self.plan.summary_of_pass(load, rows), rows)
    }

    pub fn vision(&self) -> &VisionPlaces {
        &self.opened.vision
    }

    /// Whether missing experts are fetched as they are needed.
    pub fn is_streaming(&self) -> bool {
        is_streaming(&self.opened.install)
    }

    pub fn has_dspark(&self) -> bool {
        self.drafters.iter().any(Found::is_dspark)
    }

    pub fn processor(&self) -> &Processor {
        &self.opened.processor
    }

    pub fn drafters(&self) -> &[Found] {
        &self.drafters
    }

    pub fn drives(&self) -> &Drives {
        self.opened.drives()
    }

    /// Tells `loading` the share of the trunk that is loaded, and then `reserving` that of the cache's
    /// memory, which would otherwise be taken from the system bit by bit while reading.
    pub fn load(
        self,
        loading: impl Fn(f64) + Sync,
        reserving: impl Fn(f64) + Sync,
    ) -> Result<Engine> {
        let Self { opened, mut plan, drafters, purpose, make_reader } = self;
        let Purpose { load, rows: all_rows, .. } = purpose;
        let on_cpu = Processor::Cpu(Arc::clone(opened.processor.cpu()));
        let recipe = Recipe { opened: Opened { processor: on_cpu, ..opened.clone() }, purpose };
        let Opened { install, vocabulary, vision, processor, options, .. } = opened;
        let config = &install.checkpoint.config;
        let most_rows = options.pass_rows.unwrap_or(usize::MAX);
        let drafts = &options.drafts;
        let speculator = Speculator::load(drafts, drafters, &processor, &vocabulary);
        plan.drafters = speculator.footprint();
        let rows = plan.widest_pass(load).min(most_rows).min(load.positions);
        let residency = plan.residency.clone();
        let kept = plan.split(load, rows).kept;
        let drives = Arc::clone(&install.drives);
        let (make_reader, copier) = make_reader.unzip();
        let mut experts = match make_reader {
            Some(make) => {
                Experts::with_readers(drives, install.drives.list.iter().map(make).collect())
            }
            None => Experts::new(drives, options.reader)?,
        };
        if let Some(card) = processor.shared_card() {
            experts.send_to(card);
        }
        if processor.cpu().gpu().is_some() {
            experts.share_with_gpu(Arc::clone(processor.cpu()));
        }
        if let Some((source, connect)) = install.streams_from.clone().zip(options.connect) {
            experts.origin = Some(connect(install.checkpoint.directory(), source)?);
        }
        let (trunk, model) =
            Trunk::load(&install, &processor, options.spine, residency, kept, loading)?;
        let open_store = || {
            StateStore::open(
                &install.derived,
                config,
                &processor,
                options.spine,
                options.states_bytes,
            )
        };
        let store = (options.keeping == Keeping::Disk).then(open_store).flatten();
        let has_no_disk = options.keeping == Keeping::Disk && store.is_none();
        let keeping = if has_no_disk { Keeping::Memory } else { options.keeping };
        let reads = config.expert_layers().len()
            * all_rows.saturating_mul(config.num_experts_per_token).min(config.num_experts);

        let Install { checkpoint, derived, .. } = install;
        let mut runner = Runner {
            checkpoint,
            derived,
            processor,
            model,
            trunk,
            experts,
            sight: Sight::new(Arc::clone(&vision), keeping != Keeping::Off),
            plan,
            room_for: (load, rows),
            usage_saved: Instant::now(),
            trunk_wait: Duration::ZERO,
            loaded_bytes: 0,
            pressure: Pressure::new(),
        };
        runner.make_room(load, rows)?;
        runner.loaded_bytes = runner.trunk.bytes_read();
        let Runner { processor, experts, .. } = &mut runner;
        let card = processor.card().or(copier.as_deref());
        processor.cpu().install(|| experts.reserve(reads, card, &reserving))?;
        Ok(Engine {
            scheduler: Scheduler::new(Settings {
                keeping,
                sharing: options.sharing,
                most_rows,
                has_drafts: speculator.deepest > 0,
            }),
            runner,
            speculator,
            states: StateTable::new(store),
            tasks: Tasks::new(vocabulary, vision),
            flights: ByLane::from_fn(|_| None),
            work_done: Totals::default(),
            reads_charged: Totals::default(),
            recipe,
            card_failures: 0,
        })
    }
}
