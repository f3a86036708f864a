//! Ctrl-C and SIGTERM.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// The exit status after one.
pub const INTERRUPTED: u8 = 130;

/// The first signal sets the flag; one that finds it set ends the process at once.
pub fn catch_interrupts() -> Result<Arc<AtomicBool>> {
    catch(&[SIGINT, SIGTERM])
}

pub fn catch_ctrl_c() -> Result<Arc<AtomicBool>> {
    catch(&[SIGINT])
}

fn catch(signals: &[i32]) -> Result<Arc<AtomicBool>> {
    let interrupt = Arc::new(AtomicBool::new(false));
    for &signal in signals {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            INTERRUPTED.into(),
            Arc::clone(&interrupt),
        )?;
        signal_hook::flag::register(signal, Arc::clone(&interrupt))?;
    }
    Ok(interrupt)
}
