//! Four paced drives, modelled by a card's copy engine.
//!
//! A real drive writes into the host's memory and costs the CPU next to nothing. So does this: each piece
//! is copied from the card at the paced rate. All experts get the bytes of the first, and the engine checks
//! every piece against its checksum.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;

use anyhow::{Context, Result};
use cudarc::driver::sys as cu;
use millrace::internals::checkpoint::EXPERTS;
use millrace::internals::compute::{Accelerator, DeviceChoice, Processor};
use millrace::internals::engine::{Options, Planned};
use millrace::internals::os::reader::{self, Reader, Request};
use millrace::internals::os::{Extent, Paces, Pages};
use millrace::internals::store::{Checksums, Drive, Drives, Locations};
use rayon::ThreadPoolBuilder;

use crate::cuda::{check, new_stream};

static SOURCE: OnceLock<Source> = OnceLock::new();

/// The first expert on the card, laid out as it is in a buffer of the host's.
struct Source {
    /// The address of each piece, by where its read starts in the file.
    pieces: HashMap<u64, u64>,
}

impl Source {
    fn new(file: &[u8], drives: &Drives) -> Self {
        let mut image = Vec::new();
        let mut offsets = Vec::new();
        for (index, piece) in drives.pieces.list.iter().enumerate() {
            let extent = drives.locate(0, 0, index).1;
            let start = image.len();
            offsets.push((extent.offset, start as u64));
            image.extend(&file[extent.offset as usize..][..extent.end]);
            image.resize(start + Pages::rounded(Extent::room_for(piece.bytes())), 0);
        }
        let address = CopyEngine::new().upload(&image);
        Self { pieces: offsets.into_iter().map(|(in_file, at)| (in_file, address + at)).collect() }
    }

    fn of(&self, request: &Request) -> u64 {
        self.pieces[&request.extent.offset]
    }
}

pub const DRIVES: usize = 4;
const BYTES_PER_SECOND: u64 = 36_000_000_000;
/// While one sleeps through its copies, the other starts more.
const COPYING_THREADS: usize = 2;
const MOST_AT_ONCE: usize = 16;
/// As many as the real readers of four drives have on 16 cores.
const CHECKING_THREADS: usize = 12;

/// The model's own experts and mirrors of them, by hard links.
pub fn locations(root: &Path) -> Result<Locations> {
    let own = root.join(EXPERTS);
    let mirrors = Vec::from_iter((1..DRIVES).map(|drive| root.join(format!("drive-{drive}"))));
    for mirror in mirrors.iter().filter(|mirror| fs::create_dir(mirror).is_ok()) {
        for file in fs::read_dir(&own)?.flatten() {
            fs::hard_link(file.path(), mirror.join(file.file_name()))?;
        }
    }
    let limits = [own]
        .into_iter()
        .chain(mirrors.clone())
        .map(|path| (path, BYTES_PER_SECOND / DRIVES as u64));
    Ok(Locations {
        root: root.into(),
        paces: Paces::new(&Vec::from_iter(limits))?,
        drives: mirrors,
        ..Locations::default()
    })
}

struct Copier(mpsc::Sender<Request>);

impl Reader for Copier {
    fn submit(&mut self, request: Request) {
        self.0.send(request).unwrap();
    }

    fn name(&self) -> &'static str {
        "copies"
    }
}

pub fn reader(drive: &Drive) -> Box<dyn Reader> {
    static COPIES: OnceLock<mpsc::Sender<Request>> = OnceLock::new();
    let copier = Copier(COPIES.get_or_init(start_copying).clone());
    let pace = drive.pace.clone().unwrap();
    reader::delayed(Box::new(copier), move |request| pace.book(request.extent.wanted().len()))
        .unwrap()
}

/// A real drive makes no call to the card's driver, whose lock the engine needs. So few threads copy for all
/// drives, and each waits once for all the pieces that were due.
fn start_copying() -> mpsc::Sender<Request> {
    let (sender, requests) = mpsc::channel::<Request>();
    let requests = Arc::new(Mutex::new(requests));
    let checkers = ThreadPoolBuilder::new().num_threads(CHECKING_THREADS).build().unwrap();
    let checkers = Arc::new(checkers);
    for _ in 0..COPYING_THREADS {
        let requests = Arc::clone(&requests);
        let checkers = Arc::clone(&checkers);
        thread::spawn(move || {
            let engine = CopyEngine::new();
            loop {
                let mut due = take_due(&requests.lock().unwrap());
                engine.copy(&mut due);
                for Request { buffer, done, .. } in due {
                    checkers.spawn_fifo(|| done(buffer, Ok(())));
                }
            }
        });
    }
    sender
}

/// Waits for the first.
fn take_due(requests: &mpsc::Receiver<Request>) -> Vec<Request> {
    requests.recv().into_iter().chain(requests.try_iter()).take(MOST_AT_ONCE).collect()
}

/// The card for which buffers must be pinned, even if the engine uses none. The driver would else copy with the CPU.
pub fn copier(processor: &Processor) -> Result<Arc<dyn Accelerator>> {
    if let Some(card) = processor.shared_card() {
        return Ok(card);
    }
    let cpu = Arc::clone(processor.cpu());
    let opened = DeviceChoice::Card(None).open(cpu, Options::default().gpu_trials, |_| Ok(()))?;
    opened.0.shared_card().context("no card")
}

/// Makes `planned` read its experts from the modelled drives.
pub fn attach(planned: &mut Planned) -> Result<()> {
    let drives = planned.drives();
    let file = fs::read(&drives.locate(0, 0, 0).0.path)?;
    let checksum = |piece| {
        let start = drives.locate(0, 0, piece).0.start as usize;
        Checksums::of(&file[start..][..drives.pieces.list[piece].bytes()])
    };
    let sums = Vec::from_iter((0..drives.pieces.list.len()).map(checksum));
    SOURCE.get_or_init(|| Source::new(&file, drives));
    planned.set_readers(reader, &sums, copier(planned.processor())?);
    Ok(())
}

/// One thread's queue on the first card.
struct CopyEngine {
    stream: cu::CUstream,
    event: cu::CUevent,
}

impl CopyEngine {
    fn new() -> Self {
        let mut engine = Self { stream: new_stream(), event: null_mut() };
        let sleeps = cu::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes one handle.
        check(unsafe { cu::cuEventCreate(&mut engine.event, sleeps) });
        engine
    }

    fn upload(&self, bytes: &[u8]) -> u64 {
        let mut address = 0;
        // SAFETY: the allocation is as large as `bytes`, which outlive the copy.
        unsafe {
            check(cu::cuMemAllocAsync(&mut address, bytes.len(), self.stream));
            check(cu::cuMemcpyHtoDAsync_v2(
                address,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.stream,
            ));
            check(cu::cuStreamSynchronize(self.stream));
        }
        address
    }

    /// The engine rests between two copies, and would then fall short of the drives' rate while the bus is busy.
    /// So neighbouring pieces share a copy, where the driver allows it.
    fn copy(&self, requests: &mut [Request]) {
        let source = SOURCE.get().expect("the drives are attached");
        requests.sort_by_key(|request| request.buffer.as_ptr());
        let are_neighbours = |a: &Request, b: &Request| {
            let distance = b.buffer.as_ptr().addr() - a.buffer.as_ptr().addr();
            distance == Pages::rounded(a.buffer.len())
                && source.of(a) + distance as u64 == source.of(b)
                && a.buffer.is_pinned()
        };
        let start = |run: &mut [Request]| {
            let to = run[0].buffer.as_mut_ptr();
            let last = &run[run.len() - 1];
            let bytes = last.buffer.as_ptr().addr() + last.extent.end - to.addr();
            // SAFETY: the run's buffers cover the range, and the wait below ends the copy before they are given back.
            unsafe { cu::cuMemcpyDtoHAsync_v2(to.cast(), source.of(&run[0]), bytes, self.stream) }
        };
        for run in requests.chunk_by_mut(are_neighbours) {
            if start(run) != cu::CUresult::CUDA_SUCCESS {
                for piece in run.chunks_mut(1) {
                    check(start(piece));
                }
            }
        }
        // SAFETY: both handles are alive.
        unsafe {
            check(cu::cuEventRecord(self.event, self.stream));
            check(cu::cuEventSynchronize(self.event));
        }
    }
}
