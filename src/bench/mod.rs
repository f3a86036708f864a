//! Measurements and forecasts.

pub mod forecast;
