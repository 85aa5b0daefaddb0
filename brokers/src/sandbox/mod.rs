//! The state of one sandbox in a broker, and the permits that it gives.

pub(crate) mod approval;
pub(crate) mod budget;
pub(crate) mod grants;
pub(crate) mod ledger;
pub(crate) mod open_streams;
pub(crate) mod permit;
pub(crate) mod state;
pub(crate) mod unknown_clients;
pub(crate) mod view;
pub(crate) mod wildcard_names;
