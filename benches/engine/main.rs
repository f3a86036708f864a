//! The whole engine on a checkpoint from `millrace synth`. `cargo bench --bench engine --` takes
//! `(drafts | jobs | cpu | card | gpu) SLICE`, `wrong-drafts SLICE [batch]`,
//! `full FULL RIG CASE...` or `night FULL CARD_GB CASE`. `(tower | photo) DEVICE BLOCKS` needs no checkpoint.

mod card;
#[path = "../common/ceilings.rs"]
mod ceilings;
mod cpu;
mod cuda;
mod drafts;
mod drives;
mod dspark;
mod gpu;
mod jobs;
mod night;
#[expect(dead_code, reason = "only the replay reports the guesses' recall")]
#[path = "../replay/routes.rs"]
mod routes;
mod tower;

use anyhow::{Result, bail};
use millrace::internals::os::tune_heap;
use millrace::internals::store::Locations;

fn main() -> Result<()> {
    tune_heap();
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with("--")));
    let locations = |root: &str| Locations { root: root.into(), ..Default::default() };
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["drafts", root] => drafts::compare(&locations(root), &drafts::ARMS, drafts::ALONE, 3),
        // A small difference takes more rounds to see.
        ["wrong-drafts", root] => {
            drafts::compare(&locations(root), &drafts::ARMS[..2], drafts::ALONE, 7)
        }
        ["wrong-drafts", root, "batch"] => {
            drafts::compare(&locations(root), &drafts::ARMS[..2], drafts::BATCH, 3)
        }
        ["jobs", root] => jobs::run(locations(root)),
        ["cpu", root] => cpu::run(&locations(root)),
        ["card", root] => card::slice(&locations(root)),
        ["gpu", root] => gpu::run(&locations(root)),
        ["full", root, rig, ref cases @ ..] => card::full(root.as_ref(), rig, cases),
        ["night", root, card_gigabytes, case] => {
            night::run(root.as_ref(), card_gigabytes.parse()?, case)
        }
        ["tower", device, blocks] => tower::Bench::new(device, blocks.parse()?)?.papers(),
        ["photo", device, blocks] => tower::Bench::new(device, blocks.parse()?)?.photo(),
        [] => {
            println!("engine: skipped, since it needs a case and a checkpoint");
            Ok(())
        }
        _ => bail!("there is no such case.\nThe first lines of benches/engine/main.rs list them."),
    }
}
