//! Getting a model onto this machine: the Hub, downloads, and the placement of experts on drives.

pub mod copier;
pub mod download;
pub mod hub;
pub mod placement;
pub mod probe;
pub mod targets;
