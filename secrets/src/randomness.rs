//! Tells generated values from words, names and placeholders.

/// Only the start of a long value is judged.
const JUDGED_BYTES: usize = 256;

/// How many bytes of each class a value has.
struct Classes {
    length: usize,
    upper: usize,
    lower: usize,
    digits: usize,
    distinct: u32,
}

impl Classes {
    fn of(value: &[u8]) -> Self {
        let value = &value[..value.len().min(JUDGED_BYTES)];
        let count = |is: fn(&u8) -> bool| value.iter().filter(|byte| is(byte)).count();
        Self {
            length: value.len(),
            upper: count(u8::is_ascii_uppercase),
            lower: count(u8::is_ascii_lowercase),
            digits: count(u8::is_ascii_digit),
            distinct: value.iter().fold(0u128, |seen, byte| seen | 1 << (byte % 128)).count_ones(),
        }
    }
}

/// Whether it has both cases in the shares that random base64 has. A camel-case name has too few capitals, and
/// hardly two in a row.
pub(crate) fn is_mixed_case(value: &[u8]) -> bool {
    let Classes { length, upper, lower, digits, distinct } = Classes::of(value);
    let pairs_of_capitals = value[..length].windows(2).filter(|pair| pair.iter().all(u8::is_ascii_uppercase));
    let has_shares = upper * 10 >= length && lower * 10 >= length && (upper + digits) * 4 >= length;
    distinct >= 10 && has_shares && digits + pairs_of_capitals.count() >= 2
}

/// Whether it looks generated, in any alphabet.
pub fn looks_random(value: &[u8]) -> bool {
    let Classes { upper, lower, digits, distinct, .. } = Classes::of(value);
    let has_letters_and_digits = distinct >= 7 && digits >= 2 && upper + lower >= 2;
    (has_letters_and_digits || is_mixed_case(value)) && !is_words(value)
}

/// Whether it is several words or numbers with punctuation between them, as a branch's or a variable's name is.
pub(crate) fn is_words(value: &[u8]) -> bool {
    const LONGEST_WORD: usize = 15;
    const LONGEST_ABBREVIATION: usize = 4;
    let is_word = |part: &[u8]| {
        let digits = part.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let letters = &part[..part.len() - digits];
        let has_one_case = letters.iter().skip(1).all(u8::is_ascii_lowercase)
            && letters.first().is_none_or(u8::is_ascii_alphabetic)
            || letters.iter().all(u8::is_ascii_uppercase);
        part.len() <= LONGEST_ABBREVIATION || (part.len() <= LONGEST_WORD && has_one_case)
    };
    let mut parts = value[..value.len().min(JUDGED_BYTES)].split(|byte| b"-_./:".contains(byte));
    parts.clone().nth(1).is_some() && parts.all(is_word)
}

/// Whether it is `xxxx`, `****` or `0000`, as manuals write in a secret's place.
pub(crate) fn is_filler(value: &[u8]) -> bool {
    value.iter().all(|byte| b"xX*0.-_#".contains(byte))
}

/// The same after a prefix, as in `sk-ant-api03-xxxxxxxxxxxxxxxx`.
pub(crate) fn is_mostly_filler(value: &[u8]) -> bool {
    is_filler(&value[value.len() / 2..])
}
