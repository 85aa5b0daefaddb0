//! What is made of a sandbox's trace: its receipt, its summary, its signed decisions and their verification.

pub(crate) mod batch;
pub(crate) mod counts;
pub(crate) mod decisions;
pub(crate) mod feed;
pub(crate) mod receipt;
pub(crate) mod retention;
pub(crate) mod summary;
pub(crate) mod totals;
pub(crate) mod verification;
