//! Checks a `[packages]` table, and joins it with what holds from the top level.

use std::sync::Arc;

use super::table::{ApprovalScope, FileTable, PackagesTable, RegistryTable, Selectors, Unpinned};
use super::{AgeLimit, FILES_MIRROR, Packages, PinnedFile, Registry, Restriction, Selector};
use crate::compile::{Compiler, check_name, size};
use crate::file::{Spanned, Text};
use crate::{Credential, Diagnostic, Ecosystem, Size};

/// `prefix` is what the table's keys start with, such as `profiles.grading.packages`.
pub(crate) fn compile(
    compiler: &mut Compiler,
    prefix: &str,
    table: PackagesTable,
    top: Option<&Packages>,
) -> Result<Packages, Diagnostic> {
    let mut registries = inherited(top, |top| &top.registries);
    for (name, table) in table.registries {
        if registries.iter().any(|registry| registry.name == *name.get_ref()) {
            let message = format!("the top level already has a registry named `{}`", name.get_ref());
            return Err(Diagnostic::error(name.span(), message, "remove this one, or rename it"));
        }
        registries.push(Arc::new(registry(compiler, prefix, name, table)?));
    }
    let weak_hashes = table.weak_hashes.unwrap_or(top.is_some_and(|top| top.weak_hashes));
    let files = files(compiler, prefix, table.files, &registries, weak_hashes)?;

    let mut denied = inherited(top, |top| &top.denied);
    for (position, Text(selector)) in table.deny.into_iter().enumerate() {
        let id = format!("{prefix}.deny[{position}] {selector}");
        denied.push((selector, id));
    }
    let mut repositories = inherited(top, |top| &top.repositories);
    for (key, Text(repository)) in table.repositories {
        let selector: Selector = key.get_ref().parse().map_err(|advice: String| {
            let (message, fix) = advice.split_once('\n').unwrap_or_default();
            Diagnostic::error(key.span(), message, fix)
        })?;
        if selector.ecosystem.is_some_and(|ecosystem| !ecosystem.has_provenance()) {
            return Err(Diagnostic::error(
                key.span(),
                "only npm and Python packages have provenance",
                "remove this line",
            ));
        }
        let id = format!("{prefix}.repositories {selector}");
        repositories.push((selector, repository.0, id));
    }

    // A profile's exceptions lift only its own limits, since the top level's hold in every profile.
    let own_limits = [
        table.published_before.map(|moment| ("published_before", AgeLimit::PublishedBefore(moment.0))),
        table.min_age.map(|age| ("min_age", AgeLimit::MinAge(age.0.0))),
    ];
    if let (Some(exceptions), [None, None]) = (&table.age_exceptions, &own_limits) {
        let message = "these exceptions have no effect: this table has no `published_before` or `min_age`";
        compiler.warnings.push(Diagnostic::warning(
            exceptions.span(),
            message,
            "put them beside the limit that they lift",
        ));
    }
    let mut age_limits = inherited(top, |top| &top.age_limits);
    let exceptions = selectors(table.age_exceptions);
    age_limits.extend(own_limits.into_iter().flatten().map(|(key, setting)| Restriction {
        id: format!("{prefix}.{key}"),
        setting,
        exceptions: exceptions.clone(),
    }));

    Ok(Packages {
        lockfiles: table.lockfiles,
        registries,
        files,
        records_unpinned: matches!(table.unpinned, Some(Unpinned::Record | Unpinned::Approve)),
        holds_unpinned: table.unpinned == Some(Unpinned::Approve),
        approves_installs: table.approve == Some(ApprovalScope::Install),
        offline: table.offline.unwrap_or(top.is_some_and(|top| top.offline)),
        weak_hashes,
        max_file: size(table.max_file, top.map_or(Size::mib(8 << 10), |top| top.max_file)),
        max_store: table.max_store.map(|size| size.0).or(top.and_then(|top| top.max_store)),
        max_bytes_out: size(table.max_bytes_out, top.map_or(Size::mib(64), |top| top.max_bytes_out)),
        max_names: table.max_names.unwrap_or(top.map_or(5000, |top| top.max_names)),
        advisories: [inherited(top, |top| &top.advisories), table.advisories].concat(),
        advisory_exceptions: [inherited(top, |top| &top.advisory_exceptions), table.advisory_exceptions]
            .concat(),
        trusted_root: table.trusted_root.or(top.and_then(|top| top.trusted_root.clone())),
        denied,
        age_limits,
        scripts: restriction(
            format!("{prefix}.install_scripts"),
            table.install_scripts,
            table.script_exceptions,
            top.map(|top| &top.scripts),
        ),
        provenance: restriction(
            format!("{prefix}.provenance"),
            table.provenance,
            table.provenance_exceptions,
            top.map(|top| &top.provenance),
        ),
        repositories,
    })
}

fn inherited<T: Clone>(top: Option<&Packages>, list: fn(&Packages) -> &Vec<T>) -> Vec<T> {
    top.map(list).cloned().unwrap_or_default()
}

fn selectors(list: Selectors) -> Vec<Selector> {
    list.into_iter().flat_map(Spanned::into_inner).map(|selector| selector.0).collect()
}

/// The top level's setting is the default, and its exceptions are added to.
fn restriction<T: Clone + Default>(
    id: String,
    setting: Option<T>,
    exceptions: Selectors,
    top: Option<&Restriction<T>>,
) -> Restriction<T> {
    let exceptions = top.iter().flat_map(|top| top.exceptions.clone()).chain(selectors(exceptions)).collect();
    match (setting, top) {
        (None, Some(top)) => Restriction { exceptions, ..top.clone() },
        (setting, _) => Restriction { id, setting: setting.unwrap_or_default(), exceptions },
    }
}

fn registry(
    compiler: &mut Compiler,
    prefix: &str,
    name: Spanned<String>,
    table: RegistryTable,
) -> Result<Registry, Diagnostic> {
    check_name(&name, "registry")?;
    let span = name.span();
    let name = name.into_inner();
    let is_it = |known: &Ecosystem| table.ecosystem.map_or(known.name() == name, |stated| stated == *known);
    let Some(ecosystem) = Ecosystem::with_registries().find(is_it) else {
        let fix = "add ecosystem = \"cargo\", \"pypi\", \"npm\", \"go\", \"apt\", \"conda\" or \"maven\"";
        return Err(Diagnostic::error(span, format!("the registry `{name}` has no ecosystem"), fix));
    };
    if let Some(checksums) = table.checksums.as_ref().filter(|_| !ecosystem.has_checksum_database()) {
        return Err(Diagnostic::error(
            checksums.span(),
            "only a go registry has a checksum database",
            "remove the key",
        ));
    }
    let (url, destination) = table.url.0.0;
    Ok(Registry {
        id: format!("{prefix}.registries.{name}"),
        redirects: table.redirects.map(|hosts| hosts.into_iter().map(|host| host.0).collect()),
        exclude: table.exclude.iter().map(name_pattern).collect::<Result<_, _>>()?,
        credential: credential(compiler, table.credential, &url)?,
        aliases: table.aliases.into_iter().map(|alias| alias.0).collect(),
        checksums: table.checksums.map(|checksums| checksums.into_inner().0.0.0),
        name,
        ecosystem,
        url,
        destination,
    })
}

fn name_pattern(text: &Spanned<String>) -> Result<String, Diagnostic> {
    let pattern = text.get_ref().trim().trim_end_matches('/');
    let is_segment = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "*@-_.+~".contains(c))
    };
    if !pattern.split('/').all(is_segment) {
        let fix =
            "write one name or its first segments in each string, such as \"code.test/corp\" or \"corp-*\"";
        return Err(Diagnostic::error(text.span(), "this is not a pattern of package names", fix));
    }
    Ok(pattern.to_owned())
}

fn files(
    compiler: &mut Compiler,
    prefix: &str,
    tables: Vec<FileTable>,
    registries: &[Arc<Registry>],
    weak_hashes: bool,
) -> Result<Vec<PinnedFile>, Diagnostic> {
    let mut files: Vec<PinnedFile> = Vec::new();
    for (position, table) in tables.into_iter().enumerate() {
        let (span, (url, destination)) = (table.url.span(), table.url.into_inner().0.0);
        if registries.iter().any(|registry| registry.name == FILES_MIRROR) {
            let message =
                format!("single files are served under /{FILES_MIRROR}/, and a registry has that name");
            return Err(Diagnostic::error(span, message, "rename the registry"));
        }
        let last_segment = url.path().rsplit('/').next().unwrap_or_default();
        let name = table.name.unwrap_or_else(|| Spanned::new(span, last_segment.to_owned()));
        let span = name.span();
        let name = name.into_inner();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+~".contains(c);
        let problem = if name.is_empty() || name.starts_with('.') || !name.chars().all(is_plain) {
            Some(format!("{name:?} can't be a file's name"))
        } else {
            files.iter().any(|file| file.origin.name == name).then(|| format!("two files are named {name:?}"))
        };
        if let Some(message) = problem {
            return Err(Diagnostic::error(
                span,
                message,
                "give it a `name` of letters, digits, `.`, `-` and `_`",
            ));
        }
        let span = table.hash.span();
        let hash = table.hash.into_inner().0.0;
        if !weak_hashes && (hash.starts_with("sha1:") || hash.starts_with("md5:")) {
            let fix = "give the file's SHA-256, or set weak_hashes = true";
            return Err(Diagnostic::error(span, "SHA-1 and MD5 are too weak to pin a file", fix));
        }
        let origin = Arc::new(Registry {
            id: format!("{prefix}.files[{position}] {name}"),
            ecosystem: Ecosystem::File,
            credential: credential(compiler, table.credential, &url)?,
            aliases: table.aliases.into_iter().map(|alias| alias.0).collect(),
            checksums: None,
            redirects: None,
            exclude: Vec::new(),
            name,
            url,
            destination,
        });
        files.push(PinnedFile { origin, hash, is_served_at_url: table.serve_at_url });
    }
    Ok(files)
}

fn credential(
    compiler: &mut Compiler,
    name: Option<Spanned<String>>,
    url: &url::Url,
) -> Result<Option<Credential>, Diagnostic> {
    let Some(name) = name else { return Ok(None) };
    if url.scheme() == "http" {
        let message = "this credential will be sent unencrypted";
        compiler.warnings.push(Diagnostic::warning(name.span(), message, "use an https URL"));
    }
    compiler.credential(&name).cloned().map(Some)
}
