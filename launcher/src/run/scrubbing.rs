//! Takes the secrets out of a setting's value, for the copies that the sandbox gets.

const SECRET_WORDS: [&str; 10] = [
    "token",
    "secret",
    "passw",
    "_auth",
    "authident",
    "apikey",
    "api_key",
    "api-key",
    "access_key",
    "credential",
];

/// The value with no secret in its URLs. `None` if its name or its shape says that it is a secret itself.
pub(crate) fn without_credentials(name: &str, value: &str) -> Option<String> {
    let name = name.to_ascii_lowercase();
    let value = without_url_secrets(value);
    let is_secret = SECRET_WORDS.iter().any(|word| name.contains(word))
        || name.ends_with("_key")
        || name.ends_with("_pass");
    (!is_secret && outgate_secrets::Detector::builtin().find(value.as_bytes()).is_empty()).then_some(value)
}

/// Removes the login, the query and conda's `/t/TOKEN/` from each URL in a text. An ssh URL keeps its user's name.
pub(crate) fn without_url_secrets(text: &str) -> String {
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("://") {
        let (url, tail) = after.split_at(
            after.find(|c: char| c.is_whitespace() || c == '"' || c == '\'').unwrap_or(after.len()),
        );
        // A password may have a slash in it that nobody escaped, and a path may have npm's `/@scope`.
        let login_end = url.rmatch_indices('@').map(|(at, _)| at).find(|at| {
            !url[..*at].contains('/')
                || (url[..*at].split('/').next().is_some_and(|start| start.contains(':'))
                    && !url[..*at].ends_with('/'))
        });
        let (login, place) = login_end.map_or(("", url), |at| (&url[..at], &url[at + 1..]));
        clean += before;
        clean += "://";
        if before.ends_with("ssh") && !login.is_empty() {
            clean += login.split(':').next().unwrap_or_default();
            clean.push('@');
        }
        let mut segments: Vec<_> = place.split('?').next().unwrap_or_default().split('/').collect();
        if segments.get(1) == Some(&"t") && segments.len() > 2 {
            segments.drain(1..3);
        }
        clean += &segments.join("/");
        rest = tail;
    }
    clean + rest
}

/// For a file of any format: blanks the values of secret-looking assignments, and cleans the URLs.
pub(super) fn without_secret_values(text: &str) -> String {
    let clean_line = |line: &str| {
        let Some((before, value)) = line.split_once('=') else { return without_url_secrets(line) };
        let name = before.split_whitespace().last().unwrap_or_default();
        let is_one_word =
            !value.trim().contains(char::is_whitespace) || before.trim_start().starts_with("export ");
        match without_credentials(name, value) {
            None if is_one_word => format!("{before}=\n"),
            _ => without_url_secrets(line),
        }
    };
    text.split_inclusive('\n').map(clean_line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_address_and_nothing_else() {
        for (given, clean) in [
            ("https://me:pw@npm.test/", "https://npm.test/"),
            (
                "a https://tok@a.test/x b http://u:p@ss/w@b.test/y?key=1",
                "a https://a.test/x b http://b.test/y",
            ),
            ("https://npm.test:8443/@scope/", "https://npm.test:8443/@scope/"),
            ("sparse+https://conda.test/t/abc/main", "sparse+https://conda.test/main"),
            ("ssh://git:pw@code.test/a", "ssh://git@code.test/a"),
        ] {
            assert_eq!(without_url_secrets(given), clean);
        }
        assert_eq!(
            without_secret_values("export VENDOR_TOKEN='a b'\nPATH=/bin\n"),
            "export VENDOR_TOKEN=\nPATH=/bin\n"
        );
    }
}
