//! The client by which the commands and the API act on a running `control`.

pub(crate) mod lifecycle;
pub(crate) mod readiness;
pub(crate) mod reload;
pub(crate) mod rpc;
pub(crate) mod shards;
pub(crate) mod stop;
pub(crate) mod switching;
