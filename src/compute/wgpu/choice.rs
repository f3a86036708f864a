//! Which GPU is used, and for which products.

use anyhow::{Context, Result, bail};

use super::{Gpu, Identity, Kind, Rate, Verdict, trial, verdicts};
use crate::compute::Cpu;

/// A submission of fewer multiply-adds is not worth its round trip.
pub const LEAST_WORK: usize = 1 << 27;
/// The GPU must win by more than the noise of a short trial.
const LEAST_GAIN: f64 = 1.15;

/// Where trials run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trials {
    /// In a child process, once for each GPU. Only the `millrace` program can be such a child.
    InChild,
    /// In this process, and only for a GPU that is asked for by name.
    Here,
}

/// The products that go to a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    /// The fewest rows: of a tile of the trunk, and of an expert.
    pub trunk_rows: usize,
    pub expert_rows: usize,
    pub least_work: usize,
}

impl Reach {
    /// Decoding, with its drafts, is bound by memory and stays with the CPU.
    pub const NARROW_PASS: usize = 16;
    pub const EVERYTHING: Self = Self { trunk_rows: 1, expert_rows: 1, least_work: 0 };

    /// The widths at which a GPU has proved faster; `None` if there are none.
    pub fn proved(verdict: &Verdict) -> Option<Self> {
        let Verdict::Passed { trunk, experts, .. } = verdict else { return None };
        let fewest_rows = |rates: &[Rate]| {
            let wins = rates.iter().rev().take_while(|rate| rate.gpu > LEAST_GAIN * rate.cpu);
            wins.last().map_or(usize::MAX, |rate| rate.rows)
        };
        let trunk_rows = fewest_rows(trunk);
        let expert_rows = fewest_rows(experts);
        let reach = Self { trunk_rows, expert_rows, least_work: LEAST_WORK };
        (trunk_rows.min(expert_rows) < usize::MAX).then_some(reach)
    }
}

pub struct Candidate {
    pub ordinal: usize,
    pub identity: Identity,
    pub verdict: Option<Verdict>,
}

impl Candidate {
    /// Runs its trial, whatever is remembered.
    pub fn try_now(&mut self, trials: Trials, cpu: &Cpu) -> Result<()> {
        self.verdict = Some(match trials {
            Trials::InChild => verdicts::try_in_child(self.ordinal, &self.identity)?,
            Trials::Here => trial::run(self.ordinal, cpu),
        });
        Ok(())
    }

    fn verdict(&mut self, trials: Trials, cpu: &Cpu) -> Result<&Verdict> {
        if self.verdict.is_none() {
            tracing::warn!("trying the {} against the CPU; that is done once", self.identity.name);
            self.try_now(trials, cpu)?;
        }
        Ok(self.verdict.as_ref().expect("it has been tried"))
    }

    /// A software driver runs on the CPU itself, and so cannot be faster.
    pub fn is_worth_a_trial(&self) -> bool {
        self.identity.kind != Kind::Software
    }

    fn open(&self, reach: Reach) -> Result<Gpu> {
        let name = &self.identity.name;
        match self.verdict.as_ref().expect("it has been tried") {
            Verdict::Passed { kernel, .. } => Gpu::open(self.ordinal, *kernel, reach)
                .with_context(|| format!("cannot open the {name}")),
            Verdict::Refused(cause) => bail!("the {name} is refused: {cause}"),
        }
    }
}

/// All GPUs with what is remembered of them, the likeliest first.
pub fn candidates(trials: Trials) -> Result<Vec<Candidate>> {
    let identities = match trials {
        Trials::InChild => verdicts::list_in_child()?,
        Trials::Here => verdicts::identities(),
    };
    let mut all = Vec::from_iter(identities.into_iter().enumerate().map(|(ordinal, identity)| {
        let verdict = (trials == Trials::InChild).then(|| verdicts::recall(&identity)).flatten();
        Candidate { ordinal, identity, verdict }
    }));
    all.sort_by_key(|candidate| candidate.identity.kind);
    Ok(all)
}

/// The first GPU that has the CPU's bits and has proved faster, for the widths at which it did.
pub fn automatic(trials: Trials, cpu: &Cpu) -> Result<Option<Gpu>> {
    if trials == Trials::Here {
        return Ok(None);
    }
    for mut candidate in candidates(trials)? {
        if (candidate.is_worth_a_trial() || candidate.verdict.is_some())
            && let Some(reach) = Reach::proved(candidate.verdict(trials, cpu)?)
        {
            return candidate.open(reach).map(Some);
        }
    }
    Ok(None)
}

/// The GPU of that number, or else the first with the CPU's bits. It takes all that it can, however slowly.
pub fn named(ordinal: Option<usize>, trials: Trials, cpu: &Cpu) -> Result<Gpu> {
    let mut all = candidates(trials)?;
    let count = all.len();
    all.retain(|candidate| ordinal.is_none_or(|ordinal| ordinal == candidate.ordinal));
    let mut first_refusal = None;
    for mut candidate in all {
        candidate.verdict(trials, cpu)?;
        match candidate.open(Reach::EVERYTHING) {
            Ok(gpu) => return Ok(gpu),
            Err(refusal) => drop(first_refusal.get_or_insert(refusal)),
        }
    }
    match (first_refusal, ordinal) {
        (Some(refusal), _) => Err(refusal),
        (None, Some(ordinal)) if count > 0 => {
            bail!("there is no GPU {ordinal}; they are numbered 0 to {}", count - 1)
        }
        _ => bail!("no GPU with Metal or Vulkan was found"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Kernel;
    use super::*;

    #[test]
    fn a_gpu_gets_only_the_widths_from_which_on_it_clearly_wins() {
        let reach = |trunk: [f64; 4], experts: [f64; 4]| {
            let rates = |gains: [f64; 4]| {
                let rate = |(gpu, rows)| Rate { rows, gpu, cpu: 1.0 };
                gains.into_iter().zip([4, 16, 64, 128]).map(rate).collect()
            };
            let verdict = Verdict::Passed {
                kernel: Kernel::Floats,
                trunk: rates(trunk),
                experts: rates(experts),
            };
            Reach::proved(&verdict).map(|reach| [reach.trunk_rows, reach.expert_rows])
        };
        assert_eq!(reach([2.0, 0.9, 2.0, 3.0], [1.2; 4]), Some([64, 4]));
        assert_eq!(reach([0.5, 0.5, 1.1, 1.2], [0.9; 4]), Some([128, usize::MAX]));
        assert_eq!(reach([1.1; 4], [2.0, 2.0, 2.0, 1.0]), None);
        assert_eq!(Reach::proved(&Verdict::Refused(String::new())), None);
    }
}
