//! The fetch broker.

mod agreement;
mod bodies;
mod clients;
mod credentials;
mod differential;
mod echoes;
mod entrances;
mod git;
mod http2;
mod inspection;
mod parent;
mod passes;
mod redirects;
mod refuses;
mod secrets;
pub(crate) mod websocket;

pub(crate) use bodies::gzip;
