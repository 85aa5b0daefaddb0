//! Which of a release's files an installer would take on Linux with this processor.

use crate::protocol::ListedFile;

/// With no `python`, for any Python 3. It is the minor version, so 12 for 3.12.
pub(crate) fn runs_here(wheel: &str, python: Option<u64>) -> bool {
    let tags: Vec<_> = wheel.strip_suffix(".whl").unwrap_or_default().rsplitn(4, '-').collect();
    let [platforms, abi, interpreters, _] = tags[..] else { return false };
    let is_for_python = |tag: &str| {
        let minor = |prefix| tag.strip_prefix(prefix).and_then(|digits| digits.parse::<u64>().ok());
        match python {
            None => tag.starts_with("py3") || tag.starts_with("cp3"),
            // A `t` marks the free-threaded build, which the ordinary one can't load.
            Some(_) if abi.ends_with('t') => false,
            Some(own) if abi == "abi3" => minor("cp3").is_some_and(|least| least <= own),
            Some(own) => {
                tag == "py3" || minor("py3").is_some_and(|least| least <= own) || minor("cp3") == Some(own)
            }
        }
    };
    let is_for_machine =
        platforms == "any" || (platforms.contains("linux") && platforms.contains(std::env::consts::ARCH));
    is_for_machine && interpreters.split('.').any(is_for_python)
}

/// The wheels that run here, or the source if there are none.
pub(crate) fn for_this_platform(files: &[ListedFile], python: Option<u64>) -> Vec<&ListedFile> {
    let wheels: Vec<_> = files.iter().filter(|file| runs_here(&file.name, python)).collect();
    if wheels.is_empty() {
        files.iter().filter(|file| !file.name.ends_with(".whl")).collect()
    } else {
        wheels
    }
}
