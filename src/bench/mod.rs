//! Measurements and forecasts.

pub mod campaign;
pub mod forecast;
mod judgement;
mod measure;
