//! The reasons of allowed events that a reader acts on. Those of refusals are in `outgate_policy::Reason`.

/// In `dns.query`: the name was answered with a broker's address.
pub const STEERED: &str = "steered";
/// In `fetch.end`: the tunnel's TLS was intercepted, and each request in it has events of its own.
pub const INSPECTED: &str = "inspected";
/// In `upload.end`: the file is in the quarantine.
pub const STORED: &str = "stored";
/// In `upload.end`: one part of a multipart upload is in the quarantine.
pub const PART_STORED: &str = "part-stored";
/// In `upload.folder`: the marker was deleted.
pub const REMOVED: &str = "removed";
/// In `artifact.release`: the copy was made.
pub const RELEASED: &str = "released";
/// In `fetch.end`: the client was redirected to the package broker, for a file that is pinned.
pub const PINNED_FILE: &str = "pinned-file";
/// In a decision: the request is answered from a recording.
pub const REPLAYED: &str = "replayed";
