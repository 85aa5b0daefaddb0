//! Orders Maven's versions, as its version order specification does.

use std::cmp::Ordering;

/// One number or qualifier of a version. The variants are in ascending order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    /// `alpha`, `beta`, `milestone`, `rc` or `snapshot`, by its place among those.
    Early(usize),
    /// The end of a version, or a word such as `final` that means the same.
    Release,
    ServicePack,
    Other(String),
    /// A number's length, and its digits without leading zeros.
    Number(usize, String),
}

const EARLY: [&[&str]; 5] =
    [&["alpha", "a"], &["beta", "b"], &["milestone", "m"], &["rc", "cr"], &["snapshot"]];

pub(super) fn compare(a: &str, b: &str) -> Ordering {
    let mut a = tokens(a);
    let mut b = tokens(b);
    let length = a.len().max(b.len());
    a.resize(length, Token::Release);
    b.resize(length, Token::Release);
    a.cmp(&b)
}

pub(super) fn is_final(version: &str) -> bool {
    !tokens(version).iter().any(|token| matches!(token, Token::Early(_)))
}

fn tokens(version: &str) -> Vec<Token> {
    let zero = Token::Number(0, String::new());
    let version = version.to_ascii_lowercase();
    let parts = version.split(['.', '-']);
    let words =
        parts.flat_map(|part| part.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()));
    let mut tokens = Vec::new();
    // Zeros count only before a later number, so that 1.0-rc1 is 1-rc1.
    let mut zeros = Vec::new();
    for word in words {
        match token(&String::from_utf8_lossy(word)) {
            number if number == zero => zeros.push(number),
            number @ Token::Number(..) => {
                tokens.append(&mut zeros);
                tokens.push(number);
            }
            qualifier => {
                zeros.clear();
                tokens.push(qualifier);
            }
        }
    }
    tokens
}

fn token(word: &str) -> Token {
    if word.starts_with(|c: char| c.is_ascii_digit()) {
        let digits = word.trim_start_matches('0');
        return Token::Number(digits.len(), digits.to_owned());
    }
    match word {
        "final" | "ga" | "release" => Token::Release,
        "sp" => Token::ServicePack,
        _ => EARLY
            .iter()
            .position(|spellings| spellings.contains(&word))
            .map_or_else(|| Token::Other(word.to_owned()), Token::Early),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_in_mavens_order() {
        let ascending = "1-alpha1 1.0-beta9 1.0-beta10 1.0-M1 1.0-rc1 1-SNAPSHOT 1.0 1-sp1 1.0-jre 1.0.1 1.9 1.10 2.0.0.RC1 2";
        let versions: Vec<_> = ascending.split(' ').collect();
        for pair in versions.windows(2) {
            assert_eq!(compare(pair[0], pair[1]), Ordering::Less, "{pair:?}");
        }
        assert_eq!(compare("5.3.0.Final", "5.3"), Ordering::Equal);
    }
}
