//! Which back end computes: what `--device` asks for, and what this machine allows.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};

use super::wgpu::{self, Gpu, Trials};
use super::{Accelerator, Cpu, Processor, cuda};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    /// The NVIDIA card of this number, or else the largest.
    Card(Option<usize>),
    /// The GPU of this number on Metal or Vulkan, or else the first that gives the CPU's bits.
    Gpu(Option<usize>),
}

impl FromStr for DeviceChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = || {
            anyhow!(
                "--device (or K3_DEV) is {text}, which millrace does not know.\n\
                 Use --device cpu, auto, cuda, cuda:N, gpu or gpu:N."
            )
        };
        let (kind, ordinal) = match text.split_once(':') {
            Some((kind, number)) => (kind, Some(number.parse().map_err(|_| unknown())?)),
            None => (text, None),
        };
        match (kind, ordinal) {
            ("auto", None) => Ok(Self::Auto),
            ("cpu", None) => Ok(Self::Cpu),
            ("cuda", _) => Ok(Self::Card(ordinal)),
            // The last two are deltafin's names.
            ("gpu" | "mps" | "metal", _) => Ok(Self::Gpu(ordinal)),
            _ => Err(unknown()),
        }
    }
}

impl DeviceChoice {
    /// Opens the chosen back end. `prepare` readies a card for the model, and may refuse it.
    ///
    /// An unusable card is an error if it was asked for by name. Otherwise the CPU computes, with a
    /// note.
    pub fn open<T>(
        self,
        cpu: Arc<Cpu>,
        trials: Trials,
        prepare: impl Fn(&dyn Accelerator) -> Result<T>,
    ) -> Result<(Processor, Option<T>)> {
        let prepared = |processor: Processor| -> Result<_> {
            let outcome = processor.card().map(&prepare).transpose()?;
            Ok((processor, outcome))
        };
        match self {
            Self::Cpu => Ok((Processor::Cpu(cpu), None)),
            Self::Gpu(ordinal) => match wgpu::named(ordinal, trials, &cpu) {
                Ok(gpu) => Ok((Processor::with_gpu(&cpu, gpu), None)),
                Err(error) => Err(anyhow!(
                    "--device gpu cannot be used: {error:#}.\n\
                     Use --device cpu, or update the driver and run `millrace doctor`."
                )),
            },
            Self::Auto => Processor::best(&cpu, trials).and_then(prepared).or_else(|error| {
                let cause = format!("{error:#}").replace('\n', " ");
                tracing::warn!("computing on the CPU, since the card cannot be used: {cause}");
                Ok((Processor::Cpu(cpu), None))
            }),
            Self::Card(ordinal) => open_cuda(ordinal, &cpu)
                .and_then(|card| card.context("no NVIDIA card with a driver was found"))
                .and_then(prepared)
                .map_err(|error| {
                    anyhow!(
                        "--device cuda cannot be used: {error:#}.\n\
                         Use --device cpu until that is put right."
                    )
                }),
        }
    }
}

impl Processor {
    /// The largest NVIDIA card, or else any GPU that has proved faster than the CPU, or else the CPU. An NVIDIA card
    /// that fails its trial is an error.
    pub fn best(cpu: &Arc<Cpu>, trials: Trials) -> Result<Self> {
        if let Some(card) = open_cuda(None, cpu)? {
            return Ok(card);
        }
        let gpu = wgpu::automatic(trials, cpu)?;
        Ok(gpu.map_or_else(|| Self::Cpu(Arc::clone(cpu)), |gpu| Self::with_gpu(cpu, gpu)))
    }

    fn with_gpu(cpu: &Cpu, gpu: Gpu) -> Self {
        Self::Cpu(Arc::new(cpu.with_gpu(Arc::new(gpu))))
    }
}

fn open_cuda(ordinal: Option<usize>, cpu: &Arc<Cpu>) -> Result<Option<Processor>> {
    Ok(cuda::Card::open(ordinal, cpu)?.map(|card| Processor::Card(Arc::new(card))))
}
