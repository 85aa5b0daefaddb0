//! go.sum and go.work.sum.

use outgate_policy::Ecosystem;

use super::protocol::parse_sum_line;
use crate::lockfile::syntax::Text;
use crate::lockfile::{Fault, Package};

pub(super) fn parse(text: &str) -> Result<Vec<Package>, Fault> {
    let advice = Text { text, writer: "go mod tidy" };
    let row = |(index, line): (usize, &str)| {
        let entry =
            parse_sum_line(line).ok_or("this is not a module, a version and a whole h1: hash".to_owned());
        entry
            .and_then(|(name, version, hash)| {
                Package::in_registry(Ecosystem::Go, name, Some(version), None, vec![hash]).checked()
            })
            .map_err(|what| advice.fault(Some(index + 1), &what))
    };
    text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()).map(row).collect()
}
