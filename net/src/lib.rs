//! The network code that the brokers, `control` and the workers share: the one dialler, the connection pool, the
//! certificate authority and the credentials. It knows nothing of sandboxes.

mod accept;
mod body;
mod certificate;
mod credentials;
mod dial;
mod pool;
mod socket;
mod tasks;
mod thread_pool;
mod whole_reads;

pub use accept::AcceptFailures;
pub use body::{Body, BoxError, HeaderSpelling, RawTarget, full};
pub use certificate::{Identity, Offer};
pub use credentials::{CommandFile, Renewal, Scrubber, Secrets, Vault, unavailable};
pub use dial::{
    AbortCondition, Dialler, Family, Found, HostNetworkConfig, HttpConnection, HttpVersion, Recorded, Route,
    Stream, bare_socket, out_of_descriptors, upstream_failed,
};
pub use pool::{ConnectionPool, PooledConnection};
pub use socket::poll_send;
pub use tasks::Tasks;
pub use thread_pool::ThreadPool;
pub use whole_reads::WholeReads;
