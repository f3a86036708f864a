//! One card, through NVIDIA's driver library, which is loaded only if it is there.
//!
//! Work is queued and fails later, so the first failure is kept: all work after it is skipped, and
//! whatever would bring a value back to the host reports it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute, CUresult};

/// Made from `source/` by `scripts/compile_kernels.py`.
const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
/// CUDA 12.4, whose PTX that is.
const OLDEST_DRIVER: i32 = 12_040;
/// Turing, the first with integer tensor cores.
const OLDEST_CARD: (i32, i32) = (7, 5);

/// WSL2 may allow as little as 0.5 GB of pinned memory, and the driver needs some of that itself.
const MOST_PINNED_BYTES_IN_WSL: usize = 256 << 20;

/// Queues of work, which run side by side.
#[derive(Clone, Copy)]
pub enum Queue {
    Compute,
    Routing,
    /// The queue for copies of experts.
    Copies,
}

pub struct Driver {
    pub name: String,
    pub drives_a_display: bool,
    /// Whether kernels find pinned memory at the host's own addresses.
    pub(super) shares_addresses: bool,
    /// Sequences' states go to the host's memory beyond `most_state_bytes`.
    pub(super) state_bytes: AtomicUsize,
    pub(super) most_state_bytes: AtomicUsize,
    /// The KDA states on the card, and those that have spilled.
    pub(super) delta_bytes: [AtomicUsize; 2],
    /// The memory that is allocated now, and its peak.
    pub(super) held_bytes: AtomicUsize,
    pub(super) peak_bytes: AtomicUsize,
    /// The host's memory that is pinned, and the most that may be.
    pub(super) pinned_bytes: AtomicUsize,
    pub(super) most_pinned_bytes: AtomicUsize,
    /// The end of each pinned range, by its start.
    pins: Mutex<BTreeMap<usize, usize>>,
    /// How many waits succeed before a made-up failure.
    #[cfg(test)]
    pub(super) waits_left: AtomicUsize,
    device: cu::CUdevice,
    context: cu::CUcontext,
    module: cu::CUmodule,
    kernels: HashMap<&'static str, cu::CUfunction>,
    streams: [cu::CUstream; 3],
    failure: OnceLock<String>,
    /// Each call holds this, since closing ends the life of all handles.
    is_open: RwLock<bool>,
}

// SAFETY: the driver's handles may be used from any thread that has made the context current.
unsafe impl Send for Driver {}
// SAFETY: as above; its calls lock for themselves.
unsafe impl Sync for Driver {}

fn explain(outcome: CUresult) -> Result<()> {
    if outcome == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the call writes one pointer, which is null or a static string.
    let text = unsafe {
        cu::cuGetErrorString(outcome, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    bail!("{}", text.unwrap_or_else(|| format!("error {}", outcome as u32).into()))
}

/// What a call writes to its first argument.
fn ask<T>(mut value: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    explain(call(&mut value)).map(|()| value)
}

fn most_pinned_bytes() -> usize {
    // WSL2, and a container in it, reach the card through this device.
    if Path::new("/dev/dxg").exists() { MOST_PINNED_BYTES_IN_WSL } else { usize::MAX }
}

/// How many cards there are. None without a driver.
pub fn card_count() -> Result<usize> {
    // SAFETY: this loads NVIDIA's library, whose calls write one integer each.
    unsafe {
        if !cu::is_culib_present() {
            return Ok(0);
        }
        match cu::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY => return Ok(0),
            outcome => explain(outcome).context("NVIDIA's driver does not start")?,
        }
        let version = ask(0, |version| cu::cuDriverGetVersion(version))?;
        ensure!(
            version >= OLDEST_DRIVER,
            "NVIDIA's driver has CUDA {}.{}, and 12.4 (driver 550) or later is needed",
            version / 1000,
            version % 1000 / 10
        );
        Ok(ask(0, |count| cu::cuDeviceGetCount(count))? as usize)
    }
}

/// The memory of a card that [`card_count`] has counted.
pub fn total_bytes(ordinal: usize) -> usize {
    // SAFETY: each call writes one integer.
    unsafe {
        ask(0, |device| cu::cuDeviceGet(device, ordinal as i32))
            .and_then(|device| ask(0, |bytes| cu::cuDeviceTotalMem_v2(bytes, device)))
            .unwrap_or(0)
    }
}

impl Driver {
    /// A card that [`card_count`] has counted.
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        // SAFETY: each call writes one integer or handle, or a name within its buffer.
        let mut driver = unsafe {
            let device = ask(0, |device| cu::cuDeviceGet(device, ordinal as i32))?;
            let name = ask([0u8; 256], |name| cu::cuDeviceGetName(name.cast(), 255, device))?;
            let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
            let has = |what| ask(0, |value| cu::cuDeviceGetAttribute(value, what, device));
            let generation = (
                has(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                has(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            );
            ensure!(generation >= OLDEST_CARD, "the {name} is older than Turing (RTX 20)");
            ensure!(
                has(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
                "the driver of the {name} has no memory pools"
            );
            Self {
                drives_a_display: has(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
                shares_addresses: has(
                    Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
                )? != 0,
                state_bytes: 0.into(),
                most_state_bytes: usize::MAX.into(),
                delta_bytes: Default::default(),
                held_bytes: 0.into(),
                peak_bytes: 0.into(),
                pinned_bytes: 0.into(),
                most_pinned_bytes: most_pinned_bytes().into(),
                pins: Mutex::default(),
                #[cfg(test)]
                waits_left: usize::MAX.into(),
                device,
                context: ask(null_mut(), |context| cu::cuDevicePrimaryCtxRetain(context, device))
                    .with_context(|| format!("cannot open the {name}"))?,
                module: null_mut(),
                kernels: HashMap::new(),
                streams: [null_mut(); 3],
                failure: OnceLock::new(),
                is_open: RwLock::new(true),
                name,
            }
        };
        driver.load().with_context(|| format!("cannot load the kernels on the {}", driver.name))?;
        Ok(Arc::new(driver))
    }

    fn load(&mut self) -> Result<()> {
        let entries = PTX.split(".entry ").skip(1).filter_map(|rest| rest.split('(').next());
        // SAFETY: the texts end in a zero, and each call writes one handle.
        unsafe {
            explain(cu::cuCtxSetCurrent(self.context))?;
            let apart = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            for stream in &mut self.streams {
                explain(cu::cuStreamCreate(stream, apart))?;
            }
            explain(cu::cuModuleLoadData(&mut self.module, PTX.as_ptr().cast()))?;
            for name in entries {
                let text = CString::new(name)?;
                let find = |kernel| cu::cuModuleGetFunction(kernel, self.module, text.as_ptr());
                self.kernels.insert(name, ask(null_mut(), find)?);
            }
        }
        Ok(())
    }

    /// A call whose failure leaves the card usable.
    pub(super) fn attempt(&self, call: impl FnOnce() -> CUresult) -> Result<()> {
        let is_open = self.is_open.read().expect("no holder panics");
        ensure!(*is_open, "the card is closed");
        // SAFETY: the context lives as long as we are open.
        explain(unsafe { cu::cuCtxSetCurrent(self.context) })?;
        explain(call())
    }

    /// Skipped after a failure. Returns whether it was made and has succeeded.
    pub(super) fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> bool {
        let fail = |error: &anyhow::Error| self.fail(format!("{error} (in {doing})"));
        self.failure.get().is_none() && self.attempt(call).inspect_err(fail).is_ok()
    }

    pub(super) fn fail(&self, cause: String) {
        let _ = self.failure.set(cause);
        // Later waits are skipped, so queued copies must not outlive the pages that they read.
        self.settle();
    }

    fn open_streams(&self) -> impl Iterator<Item = cu::CUstream> {
        self.streams.into_iter().filter(|stream| !stream.is_null())
    }

    /// Lets all queued work end, well or badly.
    fn settle(&self) {
        for stream in self.open_streams() {
            // SAFETY: the stream lives as long as we do.
            let _ = self.attempt(|| unsafe { cu::cuStreamSynchronize(stream) });
        }
    }

    pub(super) fn stream(&self, queue: Queue) -> cu::CUstream {
        self.streams[queue as usize]
    }

    /// Waits for all computing. An error means that none of its results can be trusted.
    pub fn finish(&self) -> Result<()> {
        self.drain(Queue::Compute)
    }

    pub fn drain(&self, queue: Queue) -> Result<()> {
        #[cfg(test)]
        if self.waits_left.fetch_sub(1, std::sync::atomic::Ordering::Relaxed) == 0 {
            self.fail("a test has asked for it".into());
        }
        // SAFETY: the stream lives as long as we do.
        self.call("a wait", || unsafe { cu::cuStreamSynchronize(self.stream(queue)) });
        self.failure.get().map_or(Ok(()), |cause| {
            Err(anyhow!(
                "the {} has failed: {cause}.\nStart millrace again. If other programs use the card, \
                 set a lower --gpu-memory; if it keeps failing, use --device cpu.",
                self.name
            ))
        })
    }

    /// # Safety
    /// The range must stay mapped until [`Driver::unpin`].
    pub(super) unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()> {
        let flags = cu::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        self.attempt(|| unsafe { cu::cuMemHostRegister_v2(start.cast(), bytes, flags) })?;
        let start = start.expose_provenance();
        self.pins.lock().expect("no holder panics").insert(start, start + bytes);
        Ok(())
    }

    /// Whether one pin covers all of these addresses.
    pub(super) fn is_pinned(&self, addresses: Range<usize>) -> bool {
        let pins = self.pins.lock().expect("no holder panics");
        pins.range(..=addresses.start).next_back().is_some_and(|(_, &end)| addresses.end <= end)
    }

    /// Does nothing if the pin has ended already.
    pub(super) fn unpin(&self, start: usize) {
        let mut pins = self.pins.lock().expect("no holder panics");
        if pins.remove(&start).is_some() {
            // A pin ends with the first of its pages, while the others may be on their way to the card.
            // SAFETY: the stream lives as long as we are open.
            let _ = self.attempt(|| unsafe { cu::cuStreamSynchronize(self.stream(Queue::Copies)) });
            let start = std::ptr::with_exposed_provenance_mut(start);
            // SAFETY: this range was registered by us, once.
            let _ = self.attempt(|| unsafe { cu::cuMemHostUnregister(start) });
        }
    }

    /// Ending the context frees the memory that a failure has left behind.
    pub fn close(&self) {
        self.settle();
        // If the context has another holder, a pin would outlive its pages and stand for the next ones there.
        let pins = self.pins.lock().expect("no holder panics").clone();
        for start in pins.into_keys() {
            self.unpin(start);
        }
        for stream in self.open_streams() {
            // SAFETY: nothing is queued, and the card has failed or has no other holder, so nothing will be.
            let _ = self.attempt(|| unsafe { cu::cuStreamDestroy_v2(stream) });
        }
        if !self.module.is_null() {
            // SAFETY: as above.
            let _ = self.attempt(|| unsafe { cu::cuModuleUnload(self.module) });
        }
        if std::mem::take(&mut *self.is_open.write().expect("no holder panics")) {
            // SAFETY: we retained it once, and no call can follow.
            unsafe { cu::cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the call writes two integers.
        self.attempt(|| unsafe { cu::cuMemGetInfo_v2(&mut free, &mut total) }).map(|()| free)
    }

    fn pool(&self) -> cu::CUmemoryPool {
        let mut pool = null_mut();
        // SAFETY: the call writes one handle.
        self.call("set-up", || unsafe { cu::cuDeviceGetDefaultMemPool(&mut pool, self.device) });
        pool
    }

    /// Up to so much freed memory stays ours, which makes the next allocations quick.
    pub fn retain(&self, mut bytes: u64) {
        let pool = self.pool();
        let threshold = cu::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: the call reads one u64.
        self.call("set-up", || unsafe {
            cu::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast())
        });
    }

    /// Gives all freed memory back, so that its scattered pieces can be had as one.
    pub fn release_retained(&self) {
        let _ = self.finish();
        let pool = self.pool();
        // SAFETY: the pool lives as long as we do, and memory in use is left alone.
        self.call("an allocation", || unsafe { cu::cuMemPoolTrimTo(pool, 0) });
    }

    /// `arguments` are those of the kernel in `source/`, in order.
    pub fn launch(&self, kernel: &str, grid: [usize; 3], threads: usize, arguments: &[Argument]) {
        self.launch_in(Queue::Compute, kernel, grid, threads, arguments);
    }

    pub fn launch_in(
        &self,
        queue: Queue,
        kernel: &str,
        grid: [usize; 3],
        threads: usize,
        arguments: &[Argument],
    ) {
        if grid.contains(&0) {
            return;
        }
        let address = |argument: &Argument| match argument {
            Argument::Word(word) => std::ptr::from_ref(word).cast::<c_void>().cast_mut(),
            Argument::Words(words) => words.as_ptr().cast::<c_void>().cast_mut(),
        };
        let mut addresses = Vec::from_iter(arguments.iter().map(address));
        let [x, y, z] = grid.map(|size| size as u32);
        let function = self.kernels[kernel];
        let stream = self.stream(queue);
        // SAFETY: the call copies the arguments, none of which is shorter than its parameter. Of the
        // host's memory, kernels write only spilled states and the mailbox, which no Rust code touches meanwhile.
        self.call(kernel, || unsafe {
            let threads = threads as u32;
            let arguments = addresses.as_mut_ptr();
            cu::cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, arguments, null_mut())
        });
    }

    /// A thread for each of `count` values.
    pub fn launch_over(&self, kernel: &str, count: usize, arguments: &[Argument]) {
        self.launch(kernel, [count.div_ceil(256), 1, 1], 256, arguments);
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}

/// A narrower parameter reads the low end of its word.
pub enum Argument<'a> {
    Word(u64),
    /// A struct.
    Words(&'a [u64]),
}

impl From<u64> for Argument<'_> {
    fn from(address: u64) -> Self {
        Self::Word(address)
    }
}

impl From<usize> for Argument<'_> {
    fn from(number: usize) -> Self {
        Self::Word(number as u64)
    }
}

impl From<f32> for Argument<'_> {
    fn from(number: f32) -> Self {
        Self::Word(number.to_bits().into())
    }
}

impl<'a, const N: usize> From<&'a [u64; N]> for Argument<'a> {
    fn from(words: &'a [u64; N]) -> Self {
        Self::Words(words)
    }
}

macro_rules! arguments {
    ($($argument:expr),*) => { &[$($crate::compute::cuda::driver::Argument::from($argument)),*] };
}
pub(super) use arguments;

/// A point in a queue.
pub struct Event {
    driver: Arc<Driver>,
    handle: cu::CUevent,
}

// SAFETY: as for the driver.
unsafe impl Send for Event {}

impl Event {
    pub fn new(driver: &Arc<Driver>) -> Self {
        let mut handle = null_mut();
        let untimed = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes one handle.
        driver.call("an event", || unsafe { cu::cuEventCreate(&mut handle, untimed) });
        Self { driver: Arc::clone(driver), handle }
    }

    /// Moves the event to the present end of `queue`.
    pub fn mark(&self, queue: Queue) {
        let stream = self.driver.stream(queue);
        // SAFETY: both handles are alive, unless the card has failed and the call is skipped.
        self.driver.call("an event", || unsafe { cu::cuEventRecord(self.handle, stream) });
    }

    /// Makes what is added to `queue` from now on wait for it.
    pub fn hold_back(&self, queue: Queue) {
        let stream = self.driver.stream(queue);
        // SAFETY: as in `mark`.
        self.driver.call("an event", || unsafe { cu::cuStreamWaitEvent(stream, self.handle, 0) });
    }

    /// Also true after a failure, when there is nothing to wait for.
    pub fn has_passed(&self) -> bool {
        let mut is_pending = false;
        // SAFETY: as in `mark`.
        self.driver.call("a copy", || match unsafe { cu::cuEventQuery(self.handle) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                is_pending = true;
                CUresult::CUDA_SUCCESS
            }
            outcome => outcome,
        });
        !is_pending
    }

    pub fn wait(&self) {
        // SAFETY: as in `mark`.
        self.driver.call("a copy", || unsafe { cu::cuEventSynchronize(self.handle) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is ours alone.
            let _ = self.driver.attempt(|| unsafe { cu::cuEventDestroy_v2(self.handle) });
        }
    }
}
