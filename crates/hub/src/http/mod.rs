//! HTTP requests. [`Agents`] serves every client in hf2q, and the rest is for the Hub.

mod agents;
mod client;
mod redirect;
mod retry;

pub use agents::Agents;
pub(crate) use client::{HubClient, HubToken};
pub use redirect::redirect_target;
pub(crate) use retry::{Setback, asked_wait};
use ureq::http::HeaderMap;

/// How many requests are under way at once.
pub(crate) const CONNECTIONS: usize = 8;

pub(crate) fn header<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name)?.to_str().ok()
}
