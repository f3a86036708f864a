//! Measurements and forecasts.

pub mod forecast;
mod measure;
