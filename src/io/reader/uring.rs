//! The Linux reader: one thread that keeps an io_uring full.
//!
//! Submitting a direct read pins its pages, which takes long enough to keep off the compute threads.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread;

use anyhow::{Result, ensure};
use io_uring::{IoUring, Probe, opcode, squeue, types::Fd};

use super::{Completion, Queue, Request, complete};
use crate::io::direct::Progress;

/// Requests in flight; the rest wait their turn.
const DEPTH: usize = 64;
const DOORBELL: u64 = u64::MAX;

struct Uring {
    requests: Sender<Request>,
    /// Declared last: the thread must find the channel closed when the final ring wakes it.
    doorbell: Doorbell,
}

/// An eventfd that wakes the thread from its wait on the ring.
struct Doorbell(Arc<File>);

impl Doorbell {
    fn ring(&self) {
        (&*self.0).write_all(&1u64.to_ne_bytes()).expect("an eventfd takes 2^64 rings");
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        self.ring();
    }
}

pub fn start(completions: Sender<Completion>) -> Result<Box<dyn Queue>> {
    let ring = IoUring::new(2 * DEPTH as u32)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    ensure!(probe.is_supported(opcode::Read::CODE), "the kernel is older than 5.6");
    // SAFETY: `eventfd` takes no pointers.
    let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
    ensure!(descriptor >= 0, io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nothing else owns it.
    let bell = Arc::new(unsafe { File::from_raw_fd(descriptor) });

    let (sender, requests) = mpsc::channel();
    let doorbell = Doorbell(Arc::clone(&bell));
    let driver = Driver { ring, bell, requests, completions, active: HashMap::new(), next_key: 0 };
    thread::Builder::new().name("io_uring".into()).spawn(|| driver.run())?;
    Ok(Box::new(Uring { requests: sender, doorbell }))
}

impl Queue for Uring {
    fn push(&self, request: Request) {
        self.requests.send(request).expect("the ring's thread lives as long as its queue");
        self.doorbell.ring();
    }

    fn name(&self) -> &'static str {
        "io_uring"
    }
}

/// A request with one read in the ring. Its extents are read one after another.
struct Active {
    request: Request,
    extent: usize,
    /// Where that extent's span starts in the buffer.
    at: usize,
    progress: Progress,
}

struct Driver {
    ring: IoUring,
    bell: Arc<File>,
    requests: Receiver<Request>,
    completions: Sender<Completion>,
    active: HashMap<u64, Active>,
    next_key: u64,
}

impl Driver {
    fn run(mut self) {
        let mut finished = VecDeque::new();
        self.listen_to_doorbell();
        loop {
            let open = self.admit_requests();
            if !open && self.active.is_empty() {
                return;
            }
            self.enter(1);
            finished.extend(self.ring.completion().map(|done| (done.user_data(), done.result())));
            while let Some((key, result)) = finished.pop_front() {
                if key == DOORBELL {
                    let _ = (&*self.bell).read(&mut [0; 8]);
                    self.listen_to_doorbell();
                } else {
                    self.take_result(key, result);
                }
            }
        }
    }

    /// Returns whether more requests can come.
    fn admit_requests(&mut self) -> bool {
        while self.active.len() < DEPTH {
            match self.requests.try_recv() {
                Ok(request) => {
                    self.proceed(Active {
                        request,
                        extent: 0,
                        at: 0,
                        progress: Progress::default(),
                    });
                    // One by one, so the drive starts on the first while the next is being pinned.
                    self.enter(0);
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
        true
    }

    fn enter(&mut self, completions: usize) {
        if let Err(error) = self.ring.submit_and_wait(completions) {
            let passing = [libc::EINTR, libc::EAGAIN, libc::EBUSY, libc::ENOMEM];
            if !error.raw_os_error().is_some_and(|code| passing.contains(&code)) {
                // The kernel may still be writing to our buffers, so unwinding is not safe.
                eprintln!("millrace: io_uring failed: {error}.\nRun again with --reader threads.");
                std::process::exit(1);
            }
        }
    }

    fn take_result(&mut self, key: u64, result: i32) {
        let mut active = self.active.remove(&key).expect("each read completes once");
        let outcome = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        let (file, extent) = &active.request.extents[active.extent];
        if let Err(error) = file.advance(*extent, &mut active.progress, outcome) {
            return complete(&self.completions, active.request, Err(error));
        }
        if active.progress.done >= extent.end {
            active.at += extent.span_bytes();
            active.extent += 1;
            active.progress = Progress::default();
        }
        self.proceed(active);
    }

    /// Queues the request's next read, or completes it.
    fn proceed(&mut self, mut active: Active) {
        let Some((file, extent)) = active.request.extents.get(active.extent) else {
            return complete(&self.completions, active.request, Ok(()));
        };
        let done = active.progress.done;
        let rest = &mut active.request.buffer[active.at + done..active.at + extent.span_bytes()];
        let bytes = rest.len().min(1 << 30) as u32;
        let read = opcode::Read::new(Fd(file.as_raw_fd()), rest.as_mut_ptr(), bytes)
            .offset(extent.offset + done as u64);
        let key = self.next_key;
        self.next_key += 1;
        self.active.insert(key, active);
        // SAFETY: `active` keeps the file open and the buffer mapped and untouched until this read
        // completes, and the thread does not end before then.
        unsafe { self.push(read.build().user_data(key)) };
    }

    fn listen_to_doorbell(&mut self) {
        let poll = opcode::PollAdd::new(Fd(self.bell.as_raw_fd()), libc::POLLIN as u32);
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(poll.build().user_data(DOORBELL)) };
    }

    /// # Safety
    /// Whatever `entry` points to must stay valid until it completes.
    unsafe fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: the caller's promise.
        unsafe { self.ring.submission().push(&entry) }.expect("the ring has room beyond DEPTH");
    }
}
