//! The dispatcher against fake drives, in made-up time.

use std::collections::BTreeMap;

use super::*;
use crate::checkpoint::Config;
use crate::checkpoint::fixtures::document;
use crate::compute::testing::Random;

/// What a drive does with a read.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Serves,
    Stalls(f64),
    /// After scribbling over the block.
    Fails,
    Hangs,
}

struct Rig {
    dispatcher: Dispatcher,
    pieces: Pieces,
    rates: Vec<f64>,
    busy_until: Vec<f64>,
    /// By the bits of their time of completion, and their id.
    pending: BTreeMap<(u64, u64), (Read, Fate)>,
    hung: Vec<Read>,
    now: f64,
}

const MOST_READS: usize = 48;

fn mark(expert: usize, piece: usize) -> u8 {
    (expert * 31 + piece) as u8 | 1
}

impl Rig {
    /// A piece takes about a millisecond at a rate of 1. The dispatcher's first estimates are wrong.
    fn new(rates: &[f64], buffers: usize) -> Self {
        let config = Config::from_document(&document("tiny"), "tiny".as_ref()).unwrap();
        let pieces = Pieces::of_about(&config, 2048);
        let mut dispatcher = Dispatcher::new(&pieces, &vec![1e6; rates.len()], MOST_READS);
        dispatcher.buffers.limit(buffers);
        let busy_until = vec![0.0; rates.len()];
        let rates = rates.iter().map(|rate| rate * 2e6).collect();
        Self {
            dispatcher,
            pieces,
            rates,
            busy_until,
            pending: BTreeMap::new(),
            hung: Vec::new(),
            now: 0.0,
        }
    }

    /// Starts what can be started, then moves on to the next completion, the end of a timeout, or
    /// `until`.
    fn step(&mut self, until: f64, fate: &mut impl FnMut(&Read, f64) -> Fate) {
        for read in self.dispatcher.start_reads(self.now) {
            let service = self.pieces.list[read.piece].bytes() as f64 / self.rates[read.drive];
            let done = self.busy_until[read.drive].max(self.now) + service;
            self.busy_until[read.drive] = done;
            match fate(&read, self.now) {
                Fate::Hangs => self.hung.push(read),
                fate @ Fate::Stalls(more) => {
                    drop(self.pending.insert(((done + more).to_bits(), read.id), (read, fate)))
                }
                fate => drop(self.pending.insert((done.to_bits(), read.id), (read, fate))),
            }
        }
        assert!(self.dispatcher.gauges.iter().all(|gauge| gauge.reads.len() <= MOST_READS));
        if self.dispatcher.has_completed() && until.is_infinite() {
            return;
        }
        let wake = until.min(self.now + self.dispatcher.timeout(self.now));
        let Some(next) =
            self.pending.first_entry().filter(|next| f64::from_bits(next.key().0) <= wake)
        else {
            self.now = wake;
            return;
        };
        self.now = f64::from_bits(next.key().0);
        let (Read { id, drive, expert, piece, mut pages }, fate) = next.remove();
        // Each drive has the piece at another offset, as shards and files do.
        pages.fill(0);
        pages[8 * drive..][..self.pieces.list[piece].bytes()].fill(if fate == Fate::Fails {
            2
        } else {
            mark(expert, piece)
        });
        let outcome = if fate == Fate::Fails { Err("bad".into()) } else { Ok(8 * drive) };
        self.dispatcher.finish(self.now, drive, id, pages, outcome);
    }

    /// Reads one layer. Returns the experts that no drive could give; the others are checked.
    fn layer(
        &mut self,
        needed: &[ExpertRequest],
        guessed: &[ExpertRequest],
        compute: f64,
        fate: &mut impl FnMut(&Read, f64) -> Fate,
    ) -> Vec<usize> {
        for (_, buffer) in self.dispatcher.need(needed) {
            self.dispatcher.buffers.release(buffer);
        }
        self.dispatcher.prefetch(guessed);
        let mut awaited = Vec::from_iter(needed.iter().map(|request| request.0));
        let mut failed = Vec::new();
        let started = self.now;
        while !awaited.is_empty() {
            assert!(self.now - started < 2000.0, "it never ends");
            let Some((expert, outcome)) = self.dispatcher.take_completed() else {
                self.step(f64::INFINITY, fate);
                continue;
            };
            awaited.remove(
                awaited.iter().position(|&known| known == expert).expect("each lands once"),
            );
            let Ok(buffer) = outcome else {
                failed.push(expert);
                continue;
            };
            for (index, piece) in self.pieces.list.iter().enumerate() {
                assert!(
                    buffer
                        .piece(index, piece.bytes())
                        .iter()
                        .all(|&byte| byte == mark(expert, index))
                );
            }
            self.dispatcher.buffers.release(buffer);
        }
        let until = self.now + compute;
        while self.now < until {
            self.step(until, fate);
        }
        failed
    }

    /// The share of the drives' summed rate that 40 layers of 10 mirrored experts get.
    fn efficiency(&mut self, mut fate: impl FnMut(&Read, f64) -> Fate) -> f64 {
        let everywhere = (0..self.rates.len()).collect();
        let started = self.now;
        for layer in 0..40 {
            let needed = Vec::from_iter((0..10).map(|number| (10 * layer + number, everywhere)));
            assert!(self.layer(&needed, &[], 0.0, &mut fate).is_empty());
        }
        (400 * self.pieces.expert_bytes()) as f64
            / (self.now - started)
            / self.rates.iter().sum::<f64>()
    }

    fn bytes(&self, drive: usize) -> u64 {
        self.dispatcher.gauges[drive].report.bytes
    }
}

#[test]
fn a_few_guesses_leave_the_queue_short_and_a_wide_passes_guesses_fill_it() {
    let queued = |count: usize| {
        let mut dispatcher = Rig::new(&[1.0], count).dispatcher;
        let guesses = (0..count).map(|expert| (expert, DriveSet::from_iter([0])));
        dispatcher.prefetch(&Vec::from_iter(guesses));
        dispatcher.start_reads(0.0).len()
    };
    assert_eq!([16, 200].map(queued), [4, 32]);
}

#[test]
fn through_any_delays_and_faults_an_expert_lands_right_if_a_sound_drive_has_it() {
    let mut failures = 0;
    let mut rescues = 0;
    for seed in 0..500 {
        let mut random = Random::new(seed);
        let rates = Vec::from_iter(
            (0..1 + random.below(5)).map(|_| [0.05, 0.4, 1.0, 1.0, 3.0][random.below(5)]),
        );
        let drives = rates.len();
        let buffers = 1 + random.below(12);
        let mut rig = Rig::new(&rates, buffers);
        // Sound drives only stall. The others fail now and then, and fail or hang for good at some time.
        let sound: DriveSet = (0..drives).filter(|_| random.below(3) > 0).collect();
        let ends = Vec::from_iter((0..drives).map(|_| {
            (random.below(400) as f64 / 1e3, [Fate::Fails, Fate::Hangs][random.below(2)])
        }));
        let holders = Vec::from_iter((0..24).map(|_| {
            DriveSet::from_iter((0..drives).filter(|_| random.below(3) > 0))
                .with(random.below(drives))
        }));
        let mut dice = Random::new(seed + 5000);
        let odds = 3 + random.below(100);
        let mut fate = |read: &Read, now: f64| {
            assert!(holders[read.expert].contains(read.drive));
            match dice.below(odds) {
                _ if !sound.contains(read.drive) && now > ends[read.drive].0 => ends[read.drive].1,
                0 => Fate::Stalls([0.003, 0.05, 1.5][dice.below(3)]),
                1 if !sound.contains(read.drive) => [Fate::Fails, Fate::Hangs][dice.below(2)],
                _ => Fate::Serves,
            }
        };
        for layer in 0..6 {
            let mut some = |first: usize| {
                Vec::from_iter(
                    (first..first + 12)
                        .filter(|_| random.below(3) == 0)
                        .map(|expert| (expert, holders[expert])),
                )
            };
            let needed = some(layer % 2 * 12);
            let guessed = some((layer + 1) % 2 * 12);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                rig.layer(&needed, &guessed, random.below(30) as f64 / 1e3, &mut fate)
            }));
            for expert in outcome.unwrap_or_else(|_| panic!("seed {seed}, layer {layer}")) {
                assert_eq!(
                    holders[expert] - sound,
                    holders[expert],
                    "seed {seed}: expert {expert} was to be had"
                );
                failures += 1;
            }
            assert!(rig.dispatcher.buffers.counts().0 <= buffers, "seed {seed}");
        }
        rig.layer(&[], &[], 10.0, &mut fate);
        let (all, free) = rig.dispatcher.buffers.counts();
        assert_eq!(all, free, "seed {seed}: a buffer was lost");
        rescues += rig.dispatcher.reports().map(|drive| drive.rescues).sum::<u64>();
    }
    assert!(failures > 170 && rescues > 1700, "the schedules must be hard: {failures}, {rescues}");
}

const FORK: [f64; 4] = [1.36, 0.71, 0.71, 0.57];

#[test]
fn each_drive_gets_the_share_of_its_rate_even_when_that_changes() {
    let mut rig = Rig::new(&FORK, 24);
    assert!(rig.efficiency(|_, _| Fate::Serves) > 0.97);
    rig.rates[0] /= 2.0;
    assert!(rig.efficiency(|_, _| Fate::Serves) > 0.96);
    // The drive becomes so slow that it gets nothing, and then fast again.
    rig.rates[1] /= 300.0;
    rig.efficiency(|_, _| Fate::Serves);
    rig.rates[1] *= 300.0;
    for _ in 0..12 {
        _ = rig.efficiency(|_, _| Fate::Serves);
    }
    assert!(rig.efficiency(|_, _| Fate::Serves) > 0.96);
}

#[test]
fn stalls_and_a_very_slow_drive_cost_little() {
    let mut dice = Random::new(1);
    let stalls = |read: &Read, _| {
        if read.drive == 0 && dice.below(100) == 0 { Fate::Stalls(0.5) } else { Fate::Serves }
    };
    assert!(Rig::new(&FORK, 24).efficiency(stalls) > 0.93);
    assert!(Rig::new(&[&FORK[..], &[0.02]].concat(), 24).efficiency(|_, _| Fate::Serves) > 0.96);
}

#[test]
fn a_drive_that_hangs_or_fails_is_routed_around_at_once_and_named() {
    for (end, notice) in
        [(Fate::Hangs, Notice::Silent), (Fate::Fails, Notice::Survived("bad".into()))]
    {
        let mut rig = Rig::new(&[1.0, 1.0], 24);
        let efficiency = rig.efficiency(|read, _| if read.drive == 1 { end } else { Fate::Serves });
        assert!(efficiency > 0.48, "{efficiency}");
        assert_eq!(rig.dispatcher.notices[0], (1, notice));
    }
}

#[test]
fn a_real_miss_overtakes_guesses_and_a_right_guess_is_not_read_again() {
    let mut rig = Rig::new(&[1.0], 24);
    let here = DriveSet::default().with(0);
    let serve = &mut |_: &Read, _| Fate::Serves;
    let expert_bytes = rig.pieces.expert_bytes() as u64;
    let expert_time = expert_bytes as f64 / rig.rates[0];
    rig.layer(
        &[],
        &Vec::from_iter((10..20).map(|expert| (expert, here))),
        1.5 * expert_time,
        serve,
    );
    let before = rig.bytes(0);
    rig.layer(&[(10, here), (30, here)], &[], 1.0, serve);
    let read = rig.bytes(0) - before;
    assert!((expert_bytes..=expert_bytes + 4 * 2048).contains(&read), "{read}");
}
