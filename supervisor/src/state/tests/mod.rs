//! The supervisor's decisions in virtual time, with real pools and no process or database.

mod claims;
mod inbox;
mod outages;
mod reload;
mod shutdown;
mod simulation;
