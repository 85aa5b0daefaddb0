//! A rule's limit on the size of one body.

use outgate_policy::{Reason, Refusal, Rule, Size};

#[derive(Clone, Copy, Default)]
pub(crate) struct Cap {
    limit: Option<(Size, Kind)>,
    /// Bytes at the start that don't count.
    free: u64,
    seen: u64,
}

#[derive(Clone, Copy)]
enum Kind {
    Request,
    Response,
    Pack,
}

impl Cap {
    pub(crate) fn request(limit: Option<Size>) -> Self {
        Self { limit: limit.map(|limit| (limit, Kind::Request)), ..Self::default() }
    }

    pub(crate) fn response(rule: &Rule) -> Self {
        Self { limit: rule.max_response.map(|limit| (limit, Kind::Response)), ..Self::default() }
    }

    /// For a push whose commands take `commands` bytes. The tighter of the two limits holds.
    pub(crate) fn or_pack(self, limit: Size, commands: u64) -> Self {
        match self.limit {
            Some((request, _)) if request.0 < limit.0.saturating_add(commands) => self,
            _ => Self { limit: Some((limit, Kind::Pack)), free: commands, seen: 0 },
        }
    }

    /// Refuses a body that is known to have this much still to come.
    pub(crate) fn check(&self, bytes: u64) -> Result<(), Refusal> {
        let counted = self.seen.saturating_add(bytes).saturating_sub(self.free);
        let Some((limit, kind)) = self.limit.filter(|(limit, _)| counted > limit.0) else { return Ok(()) };
        Err(too_large(limit, kind))
    }

    pub(crate) fn request_too_large(limit: Size) -> Refusal {
        too_large(limit, Kind::Request)
    }

    /// Call this before the bytes are passed on.
    pub(crate) fn take(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.check(bytes as u64).map(|()| self.seen += bytes as u64)
    }
}

fn too_large(limit: Size, kind: Kind) -> Refusal {
    let (reason, what, key) = match kind {
        Kind::Request => (Reason::RequestTooLarge, "request's body", "max_request"),
        Kind::Response => (Reason::ResponseTooLarge, "response's body", "max_response"),
        Kind::Pack => (Reason::PackTooLarge, "pack", "git.max_pack"),
    };
    Refusal::new(reason, format!("the {what} is over {limit}"), format!("raise the rule's {key}"))
}
