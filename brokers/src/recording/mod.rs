//! Records a sandbox's exchanges, and answers its requests from another sandbox's recording.

mod player;
mod recorder;
mod replayed_body;
mod request;
mod response;

pub use self::player::{Player, Replayed};
pub use self::recorder::PendingExchange;
pub(crate) use self::recorder::Recorder;
pub use self::replayed_body::{ReplayedBody, recorded_refusal};
pub use self::request::{BodyCopy, body_as_recorded, request_as_recorded};
pub use self::response::RecordedBody;
