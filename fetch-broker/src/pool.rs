//! The upstream connections of one client's connection. They are never shared with another client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use outgate_brokers::HttpConnection;
use outgate_policy::{Destination, Rule, Scheme};
use parking_lot::Mutex;

const MAX_KEPT: usize = 8;
/// A firewall may forget an older connection without telling either end.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// A connection is ready just after its last response, unless that request's body is still going out.
const READY_TIMEOUT: Duration = Duration::from_millis(100);

/// Where a connection leads, and the rule under which its address was vetted.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) scheme: Scheme,
    pub(crate) destination: Destination,
    pub(crate) rule: Arc<Rule>,
}

impl PartialEq for Place {
    fn eq(&self, other: &Self) -> bool {
        self.scheme == other.scheme
            && self.destination == other.destination
            && Arc::ptr_eq(&self.rule, &other.rule)
    }
}

#[derive(Default)]
pub(crate) struct Pool(Mutex<Vec<(Place, HttpConnection, Instant)>>);

/// A connection in use. Dropped before its response has ended, it is closed.
pub(crate) struct Lease {
    pub(crate) connection: HttpConnection,
    place: Place,
    pool: Arc<Pool>,
}

impl Pool {
    /// An HTTP/1.1 origin may close an idle connection just as it is used, so one is given only to a
    /// request that `may_reuse` it. HTTP/2 says beforehand that it is closing.
    pub(crate) async fn take(self: &Arc<Self>, place: &Place, may_reuse: bool) -> Option<Lease> {
        let mut connection = {
            let mut kept = self.0.lock();
            kept.retain(|(_, _, since)| since.elapsed() < MAX_IDLE);
            let fits = |(known, connection, _): &(Place, HttpConnection, _)| {
                known == place && (may_reuse || connection.is_shared())
            };
            let position = kept.iter().rposition(fits)?;
            kept[position].2 = Instant::now();
            kept[position].1.share().unwrap_or_else(|| kept.remove(position).1)
        };
        let is_ready = tokio::time::timeout(READY_TIMEOUT, connection.ready()).await == Ok(true);
        is_ready.then(|| Lease { connection, place: place.clone(), pool: self.clone() })
    }

    pub(crate) fn adopt(self: &Arc<Self>, place: &Place, connection: HttpConnection) -> Lease {
        if let Some(share) = connection.share() {
            self.keep(place.clone(), share);
        }
        Lease { connection, place: place.clone(), pool: self.clone() }
    }

    fn keep(&self, place: Place, connection: HttpConnection) {
        let mut kept = self.0.lock();
        kept.retain(|(known, old, _)| !(*known == place && old.is_shared()));
        if kept.len() == MAX_KEPT {
            kept.remove(0);
        }
        kept.push((place, connection, Instant::now()));
    }
}

impl Lease {
    pub(crate) fn give_back(self) {
        if !self.connection.is_shared() {
            self.pool.keep(self.place, self.connection);
        }
    }
}
