//! The crate from outside: against recordings, scripted answers and the simulator.
#![cfg(test)]

mod budget;
mod classification;
mod cli;
mod config;
mod credentials;
mod damage;
mod ids;
mod imds;
mod network;
mod operations;
mod reads;
mod recordings;
mod script;
mod simulated;
mod tokens;
