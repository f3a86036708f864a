//! Plain logic, with no weights, clock or I/O: memory, the scheduler and forecasts.

pub mod card_plan;
pub mod forecast;
pub mod layout;
pub mod load;
pub mod memory;
pub mod picture_pace;
pub mod reading;
pub mod scheduler;
