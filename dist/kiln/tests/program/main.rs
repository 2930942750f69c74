//! Runs the `kiln` program from a temporary install, as a user would.

mod chat;
mod commands;
mod hub;
mod install;
mod pull;
mod serve;
mod stores;
mod user;
