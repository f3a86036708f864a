//! The whole engine on a checkpoint from `millrace synth`. `cargo bench --bench engine --` takes
//! `(drafts | wrong-drafts | jobs | card) SLICE`, or `full FULL RIG CASE...`.

// The library keeps these private, since whatever is public must stay as it is.
#[allow(unused)]
#[path = "../../src"]
mod library {
    pub mod checkpoint;
    pub mod draft;
    pub mod engine;
    pub mod experts;
    pub mod install;
    pub mod io;
    pub mod kernels;
    pub mod model;
    pub mod openai;
    pub mod text;
}
mod card;
mod drafts;
mod drives;
mod jobs;
#[allow(unused)]
#[path = "../replay/routes.rs"]
mod routes;

use anyhow::{Result, bail};
use library::*;

fn main() -> Result<()> {
    io::system::tune_heap();
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with("--")));
    let locations = |root: &str| install::Locations { root: root.into(), ..Default::default() };
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["drafts", root] => drafts::compare(&locations(root), &drafts::ARMS, 3),
        // A small difference takes more rounds to see.
        ["wrong-drafts", root] => drafts::compare(&locations(root), &drafts::ARMS[..2], 7),
        ["jobs", root] => jobs::run(locations(root)),
        ["card", root] => card::slice(&locations(root)),
        ["full", root, rig, ref cases @ ..] => card::full(root.as_ref(), rig, cases),
        [] => {
            println!("engine: skipped, since it needs a case and a checkpoint");
            Ok(())
        }
        _ => bail!("give drafts, wrong-drafts, jobs, card or full, and the checkpoint's directory"),
    }
}
